"""Finding the answer in a reply, and whether it is the right one."""

import re
from fractions import Fraction

from .task import require

NUMBER = r"[+-]?(?:\d{1,3}(?:,\d{3})+|\d{1,400})?(?:\.\d{1,400})?(?:e[+-]?\d{1,3})?"
FORMULA = r"[\\^=+(]|\A-?\d+/\d+\Z|[a-z] ?[-*/]"  # what only mathematics has; a date, a list or a code does not
WORKING = r"[\d)}] *(?:[-+*x^\u00d7\u00f7]|\\times|\\cdot|\\div) *[-\d({]"


def final_answer(text: str) -> tuple[str, int]:
    """The answer in a text, and where its marking starts. That is the last <answer>, \\boxed{} or GSM8K's ####.

    A text with none of them is its own answer, and its marking starts at its end.
    """
    if tagged := list(re.finditer(r"<answer>((?:(?!<answer>).)*?)</answer>", text, re.DOTALL)):
        return final_answer(tagged[-1][1])[0], tagged[-1].start()
    before, box, after = text.rpartition("\\boxed{")
    depth = 1
    for end, character in enumerate(after if box else ""):
        depth += {"{": 1, "}": -1}.get(character, 0)
        if depth == 0:
            return after[:end].strip(), len(before)
    if hashed := re.search(r"####(.+)\Z", text.rstrip()):
        return hashed[1].strip(), hashed.start()
    return text.strip(), len(text)


def normalised(text: str) -> str:
    text = re.sub(r"\A\\text\{(.*)\}\Z", r"\1", text.strip())
    return " ".join(text.casefold().split()).removesuffix(".")


def number(text: str) -> Fraction | None:
    text = normalised(text).strip("\\$ ")
    return Fraction(text.replace(",", "")) if re.match(r"[+-]?\.?\d", text) and re.fullmatch(NUMBER, text) else None


def matches(reply: str, gold: str) -> bool:
    """Whether a reply's answer is the gold one: as a text in any case, as a number, or as a formula."""
    (said, start), wanted = final_answer(reply), number(gold)
    if normalised(said) == normalised(gold):
        return True
    if start == len(reply) and " " in said:  # prose, whose last number counts
        said = "".join(re.findall(r"(?:(?<!\w)-)?\d+(?:[.,/]\d+)*", said)[-1:])

    if wanted is None:
        has_words = re.search(r"[^\W\d_]{3}", re.sub(r"\\[a-zA-Z]+(\{[a-z ]+\})?", "", gold))
        if has_words or not re.search(FORMULA, gold):  # as products of letters, "dog" and "god" would be equal
            return False
    elif number(said) is not None:
        return number(said) == wanted
    elif re.search(WORKING, said) or (wanted.denominator == 1 and re.search(r"/|frac", said)):
        return False  # the question's own sum is no answer to it

    verifier = require("math_verify", "dataset")
    latex = [verifier.LatexExtractionConfig()]  # its other reader would hand the reply to eval
    return verifier.verify(*(verifier.parse(f"\\boxed{{{text}}}", latex) for text in (gold, said)))
