r"""Whether a reply has the right answer. RL finds whatever is paid, so in doubt it is not.

Dress does not count: case, spacing, bold, \text{}, $...$, a closing full stop, or a leading "x =".
Beyond that, the right answer's own kind decides what is the same:

    a number    the same value, written as one number. A unit may be left out, but not changed
    a letter    that letter, alone or before the text that the question gives it
    a list      the same items, in the same order and brackets
    a formula   one that math-verify finds equal, in the same form; or its exact value as one number
    a text      the same text
"""

import re
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction

from ..common.task import require
from .quantities import quantity, same_quantity, slashed, with_unit

DRESS = {  # each pattern, and what takes its place
    r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox|boldsymbol)\s*\{([^{}]*)\}": r" \1 ",  # fonts
    r"\\(?:left|right|displaystyle)(?![a-z])|\\!|\\[()\[\]]|`": "",  # sizes and delimiters
    r"(?<!\\)\\[,;: ]|\\q?quad|~": " ",  # TeX's spaces
    r"\\[dt]frac": r"\\frac",
    r"(?<![\\$])(\$\$?)([^$]*[^$\\])\1(?!\d)": r"\2",  # a formula's dollars, but not a price's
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
FORMULA = r"[\\^=+(<>]|[a-z] ?[-*/]|\d(?: ?[-*/] ?)?[a-z]|\A\d+/\d+\Z"  # mathematics, and no date, time or word
COMMA = r",? and |[,;](?![^()\[\]{}]*[)\]}])"  # between a list's items, outside their brackets
ANNOUNCED = r"(?i)\A(?:the )?(?:final |correct )?answer(?: is\b:?|:) ?"
NOTATION = {  # what does not change a formula's form
    rf"(?:\A|,|\bor\b|\band\b) ?{NAME} ?(?:=|\\in\b)|\bor\b|\band\b": " ",  # the names of solutions
    r"\\(?:begin|end)\{\w+\}|\\cdot|\\times": " ",
    r"\\frac ?(?:1|\{1\})|(?<![\d.])1 ?/": "/",  # half of x is x/2
    r"\\frac ?(\d?)": r"/\1 ",
    r"\\?sqrt": "√",
}


# Where the answer is


def final_answer(text: str) -> tuple[str, int]:
    """A text's answer, and where its marking starts: the last <answer>, \\boxed{} or ####.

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
    if hashed := list(re.finditer(r"(?m)####(.+?)(?:(?<=\d)\. .*)?$", text)):  # one sentence
        return hashed[-1][1].strip(), hashed[-1].start()
    return text.strip(), len(text)


def undressed(text: str) -> str:
    for pattern, replacement in DRESS.items():
        text = re.sub(pattern, replacement, text)
    return text


def folded(text: str) -> str:
    """In lower case, and with no spaces but those that part two words or two numbers."""
    return re.sub(r"(?<!\w) | (?!\w)|(?<=\d) (?!\d)", "", undressed(text).casefold())


# Whether it is the right one


def matches(reply: str, gold: str, question: str = "") -> bool:
    """Whether a reply marks the right answer, or is nothing but that answer."""
    said = final_answer(reply)[0].rpartition("</think>")[2]
    return same_answer(re.sub(ANNOUNCED, "", undressed(said)), gold, question)


def same_answer(said: str, gold: str, question: str = "") -> bool:
    said, gold = undressed(said), undressed(gold)
    if "=" not in gold:  # "x = 46" and "12 + 34 = 46" say 46
        said = re.sub(rf"\A(?:{NAME} ?= ?)?(?:{ARITHMETIC}= ?)?(?=[^=]+\Z)", "", said)
    elif "=" not in said:
        gold = re.sub(rf"\A{NAME} ?= ?(?=[^=]+\Z)", "", gold)

    given, wanted = quantity(said), quantity(gold)
    if given and is_copied(given.written, wanted.written if wanted else gold, question):
        return False
    if wanted and wanted.is_measure:
        return bool(given and same_quantity(given, wanted, question))
    if folded(said) == folded(gold):
        return bool(said) or not gold
    if re.fullmatch(r"[a-zA-Z]", gold):
        return same_letter(said, gold, question)
    if len(items(gold)[1]) > 1 and not re.search(r"=|\\\{", gold):  # these have no order
        return same_list(said, gold)
    return same_formula(said, gold)


def is_copied(number: str, gold: str, question: str) -> bool:
    """Whether a number is written as in the question and not the answer, as 0.75 may be for 3/4."""

    def spellings(text: str) -> list[list[Decimal]]:
        text = re.sub(r" ?(?:/|÷|\\div) ?", "/", slashed(re.sub(r",(?=\d{3})", "", text)))
        return [list(map(Decimal, found.split("/"))) for found in re.findall(r"\d*\.?\d+(?:/\d+)?", text)]

    said = spellings(number)
    return said != spellings(gold) and all(part in spellings(undressed(question)) for part in said)


def same_letter(said: str, gold: str, question: str) -> bool:
    """Any text after the letter must be its choice's, up to the line's end or the next letter."""
    chosen = re.fullmatch(rf"(?i)(?:option |choice )?[(\[]? ?{gold} ?(?:[\]).:] ?(.*))?", said)
    following = re.escape(chr(ord(gold) + 1))
    listed = rf"(?<!\S)\(?{gold}[.):] ?(.+?)(?=,? \(?{following}[.):] |\Z)"
    texts = [text for line in question.splitlines() for text in re.findall(listed, undressed(line))]
    return bool(chosen and (not chosen[1] or folded(chosen[1]) in map(folded, texts)))


def items(text: str) -> tuple[str, list[str]]:
    """A list's brackets, if it has any, and its items."""
    inside = re.fullmatch(r"([(\[])([^()\[\]]*)([)\]])", text)
    return (inside[1] + inside[3], re.split(COMMA, inside[2])) if inside else ("", re.split(COMMA, text))


def same_list(said: str, gold: str) -> bool:
    (brackets, given), (its_brackets, wanted) = items(said), items(gold)
    return brackets == its_brackets and len(given) == len(wanted) and all(map(same_answer, given, wanted))


def same_formula(said: str, gold: str) -> bool:
    """math-verify decides, once both are mathematics, in the same unit and the same form."""
    (said, unit), (gold, its_unit) = with_unit(said), with_unit(gold)
    if is_worded(said) or is_worded(gold) or not re.search(FORMULA, gold) or (unit and its_unit and unit != its_unit):
        return False
    if (number := quantity(said)) and not number.unit:
        said = str(number.value)  # math-verify would round a decimal
    elif form(said) != form(gold):
        return False
    verifier = require("math_verify", "dataset")
    latex = verifier.LatexExtractionConfig()  # its other reader would hand the reply to eval
    latex = replace(latex, normalization_config=replace(latex.normalization_config, units=False))  # or 2m would be 2
    right, given = (verifier.parse(f"\\boxed{{{x}}}", [latex], extraction_mode="first_match") for x in (gold, said))
    return verifier.verify(right, given)


def is_worded(text: str) -> bool:
    """math-verify would drop some words, and read others as products: "dog" equals "god"."""
    commands = r"\\(?:begin|end)\{\w+\}|\\[a-zA-Z]+|sqrt|\band\b"
    return bool(re.search(r"\b[^\W\d_]{3,}\b", re.sub(commands, " ", text)))


def form(formula: str) -> list[list[str]]:
    """The numbers, letters and operations on each side of a formula, in any order.

    A copy of the question equals its answer, but has another form; padding only adds to it.
    """
    formula = re.sub(r"\d{0,99}\.\d{1,99}", lambda decimal: str(Fraction(decimal[0])), formula.lower())
    for pattern, replacement in NOTATION.items():
        formula = re.sub(pattern, replacement, formula)
    sides = re.split(r"[=<>≤≥]+|\\[lgn]eq?(?![a-z])", formula)
    return sorted(sorted(re.findall(r"\\[a-z]+|\d+|[^\s+*,(){}\[\]\\]", side)) for side in sides)
