r"""Finding the answer in a reply, and whether it is the right one. RL finds whatever is paid, so in doubt it is not.

Dress does not count: case, spacing, bold, \text{}, $...$, a closing full stop, or a leading "x =".
Beyond that, the right answer's own kind decides what is the same:

    a number    the same value, written as one number. A unit may be added or left out, but not changed
    a letter    that letter, alone or before its option's text
    a list      the same items, in the same order and brackets
    a formula   whatever math-verify finds equal, unless it leaves a sine, a sum or the like undone
    a text      the same text

A number or formula that only repeats the question's own is no answer to it.
"""

import re
from collections import Counter
from dataclasses import replace
from fractions import Fraction

from .quantities import quantity, same_quantity, with_unit
from .task import require

DRESS = {  # each pattern, and what takes its place
    r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox|boldsymbol)\s*\{([^{}]*)\}": r" \1 ",  # fonts
    r"\\(?:left|right|displaystyle)(?![a-z])|\\!|\\[()\[\]]|`": "",  # sizes and delimiters
    r"(?<!\\)\\[,;: ]|\\q?quad|~": " ",  # TeX's spaces
    r"\\[dt]frac": r"\\frac",
    r"(?<![\\$])(\$\$?)([^$]*[^$\\])\1(?!\d)": r"\2",  # the dollars around a formula, but not those before a price
    r"(?<!\w)\*\*(.+?)\*\*(?!\w)": r"\1",  # Markdown's bold
    r"\\([$%])|\{(,)\}": r"\1\2",  # \$, \% and 1{,}000
    r"\^ ?(?:\\circ|\{\\circ\})|\\degree": "°",
    "\N{MINUS SIGN}": "-",
    "\N{MULTIPLICATION SIGN}": r"\\times ",
    "π": r"\\pi ",
    r"\s+": " ",
    r"\A | ?\.? ?\Z": "",  # outer spaces, and a full stop
    r"\A[(\"]([^(),\"]+)[)\"]\Z": r"\1",  # brackets or quotes around the whole
}
NAME = r"\\?[a-zA-Z]+(?:_\{?\w+\}?)?"  # x, \theta or a_1
ARITHMETIC = r"[\d.,()$ ]+(?:(?:[-+*/x^÷]|\\times|\\cdot|\\div)[($ -]*\d[\d.,()$ ]*)+"  # 12 + 34
FORMULA = r"[\\^=+(<>]|[a-z] ?[-*/]|\d[a-z]"  # what only mathematics has; a date, a time or a word does not
OPERATION = r"\\(?:(?:arc)?(?:sin|cos|tan)|log|ln|sum|prod|int|lim|max|min|d?binom|lfloor|lceil|det|gcd)(?![a-z])|!"
COMMA = r",? and |[,;](?![^()\[\]{}]*[)\]}])"  # between a list's items, and not inside their brackets

# In prose, a number comes with all the mathematics that touches it, and with words that hedge or deny it.
SYMBOL = r"\\[a-zA-Z]+|[-+*/^=<>(){}$÷€£±√\d]|[.:](?=\d)|\b[b-z]\b"
HEDGE = r"\b(?:not|or|and|than|least|most|over|under|plus|minus|times|negative)\b|(?<=\d),(?= ?-?\d)|(?<=\d )to\b"
STRETCH = rf"(?<![\w.^])(?=[^^])(?:(?:{SYMBOL}|{HEDGE}) ?)+"


# Where the answer is


def final_answer(text: str) -> tuple[str, int]:
    """The answer in a text, and where its marking starts. That is the last <answer>, \\boxed{} or GSM8K's ####.

    A text with none of them is its own answer, and its marking starts at its end.
    """
    if tagged := list(re.finditer(r"<answer>((?:(?!<answer>).)*?)</answer>", text, re.DOTALL)):
        return final_answer(tagged[-1][1])[0], tagged[-1].start()
    for box in list(re.finditer(r"\\(?:boxed|fbox)(?:\s*\{| +([^\s$]+))", text))[-1:]:
        if box[1]:  # TeX needs no braces around one character
            return box[1], box.start()
        after, depth = text[box.end() :], 1
        for end, character in enumerate(after):
            depth += {"{": 1, "}": -1}.get(character, 0)
            if depth == 0:
                return after[:end].strip(), box.start()
    if hashed := re.search(r"####(.+)\Z", text.rstrip()):
        return hashed[1].strip(), hashed.start()
    return text.strip(), len(text)


def readings(reply: str) -> list[str]:
    """What a reply may mean as its answer: the marked one, or what follows "the answer is".

    Prose with no marked answer may also mean its last number or formula, with any unit.
    """
    answer, start = final_answer(reply)
    answer = answer.rpartition("</think>")[2]
    found = [answer, re.split(r"(?i)\banswer\**(?: is\b:?|:)(?:\*\*(?=\s))?", answer)[-1]]
    if start == len(reply):
        prose = " ; ".join(undressed(line) for line in answer.splitlines()).replace("n't", " not")
        stretches = [stretch for stretch in re.finditer(STRETCH, prose) if re.search(r"\d", stretch[0])]
        found += [last[0] + re.split(r"[.,;] |!\Z", prose[last.end() :])[0] for last in stretches[-1:]]
    return found


def undressed(text: str) -> str:
    for pattern, replacement in DRESS.items():
        text = re.sub(pattern, replacement, text)
    return text


def folded(text: str) -> str:
    """In lower case, and with no spaces but those that part two words or two numbers."""
    return re.sub(r"(?<!\w) | (?!\w)|(?<=\d) (?!\d)", "", undressed(text).casefold())


# Whether it is the right one


def matches(reply: str, gold: str, question: str = "") -> bool:
    """Whether a reply gives the right answer."""
    return any(same_answer(said, gold, question) for said in readings(reply))


def same_answer(said: str, gold: str, question: str = "") -> bool:
    said, gold = undressed(said), undressed(gold)
    if "=" not in gold:  # "x = 46" and "12 + 34 = 46" say 46
        said = re.sub(rf"\A(?:{NAME} ?= ?)?(?:{ARITHMETIC}= ?)?(?=[^=]+\Z)", "", said)
    elif "=" not in said:
        gold = re.sub(rf"\A{NAME} ?= ?(?=[^=]+\Z)", "", gold)

    wanted = quantity(gold)
    if wanted and wanted.is_measure:
        given = quantity(said)
        return bool(given and same_quantity(given, wanted) and not repeats(given.written, wanted.written, question))
    if folded(said) == folded(gold):
        return bool(said) or not gold
    if re.fullmatch(r"[a-zA-Z]", gold):
        return same_letter(said, gold)
    if len(items(gold)[1]) > 1 and not re.search(r"=|\\\{", gold):  # solutions and sets have no order
        return same_list(said, gold)
    return same_formula(said, gold, question)


def same_letter(said: str, gold: str) -> bool:
    """The letter may have its option's text after it, unless that names another option."""
    chosen = re.fullmatch(r"(?i)(?:option |choice )?[(\[]? ?([a-z]) ?(?:[\]).:] ?(.*))?", said)
    another = r"\b[A-Z](?:[).:,]| or\b|\Z)|\Aor\b|\A[-+*/^(]"
    return bool(chosen and chosen[1].lower() == gold.lower() and not re.search(another, chosen[2] or ""))


def items(text: str) -> tuple[str, list[str]]:
    """A list's brackets, if it has any, and its items."""
    inside = re.fullmatch(r"([(\[])([^()\[\]]*)([)\]])", text)
    return (inside[1] + inside[3], re.split(COMMA, inside[2])) if inside else ("", re.split(COMMA, text))


def same_list(said: str, gold: str) -> bool:
    (brackets, given), (its_brackets, wanted) = items(said), items(gold)
    return brackets == its_brackets and len(given) == len(wanted) and all(map(same_answer, given, wanted))


def same_formula(said: str, gold: str, question: str) -> bool:
    """math-verify decides, once it is sure that both are mathematics, in the same unit."""
    (said, unit), (gold, its_unit) = with_unit(said), with_unit(gold)
    if is_worded(said) or is_worded(gold) or not re.search(FORMULA, gold):
        return False
    if (unit and its_unit and unit != its_unit) or repeats(said, gold, question):
        return False
    if re.search(OPERATION, said) and not re.search(OPERATION, gold):  # it is left undone
        return False
    verifier = require("math_verify", "dataset")
    latex = verifier.LatexExtractionConfig()  # its other reader would hand the reply to eval
    latex = replace(latex, normalization_config=replace(latex.normalization_config, units=False))  # or 2m would be 2
    right, given = (verifier.parse(f"\\boxed{{{x}}}", [latex], extraction_mode="first_match") for x in (gold, said))
    return verifier.verify(right, given)


def is_worded(text: str) -> bool:
    """math-verify would drop some words, and read others as products of letters, where "dog" equals "god"."""
    commands = r"\\(?:begin|end)\{\w+\}|\\[a-zA-Z]+|sqrt|\band\b"
    return bool(re.search(r"\b[^\W\d_]{3,}\b", re.sub(commands, " ", text)))


def repeats(said: str, gold: str, question: str) -> bool:
    """Whether an answer is made of the numbers and letters of a stretch of the question, and the right one is not."""

    def terms(text: str) -> list[Fraction | str]:
        found = re.findall(r"(\d{1,400}(?:\.\d{1,400})?)|([^\W\d]+)", re.sub(r"\\[a-zA-Z]+|,(?=\d{3})", "", text))
        return [word or Fraction(digits) for digits, word in found]

    asked, given = terms(undressed(question)), terms(said)
    stretches = (Counter(asked[i : i + len(given)]) for i in range(len(asked)))
    return Counter(given) != Counter(terms(gold)) and Counter(given) in stretches
