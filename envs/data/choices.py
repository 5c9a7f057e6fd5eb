"""Multiple choice: the choices of a row, how they are shown, and which of them an answer names."""

import re
import string
from typing import Any

from ..common.task import UserError
from .answers import folded

LETTERS = string.ascii_uppercase
LOOSE = "letter or text"  # in any dress. It serves only where no exact reading fits
READINGS = ["letter", "index", "number", "text", LOOSE]  # an index counts from 0, a number from 1


def choices_in(values: list[Any]) -> tuple[list[str], list[str]]:
    """The texts of a row's choices, without letters, and any labels that the row gives them."""
    match values:
        case []:
            return [], []
        case [{"text": list(given), "label": list(labels)}]:  # ARC's form
            pass
        case [dict(by_label)]:
            labels = [label for label, text in by_label.items() if text is not None]
            given = [by_label[label] for label in labels]
        case _:  # a list, or a column for each
            given, labels = values[0] if isinstance(values[0], list) else values, []
    if not 2 <= len(given) <= len(LETTERS):
        advice = "see --task-option choices=COLUMN, or =none"
        raise UserError(f"its choices must be a list of 2 to 26, not {values[0]!r:.60}; {advice}")
    if not all(isinstance(choice, str | int | float) and str(choice).strip() for choice in given):
        raise UserError("one of its choices is empty, or not a text")
    texts = [str(choice).strip() for choice in given]
    own = [re.fullmatch(rf"(?s)\(?{LETTERS[i]}[.)] +(.+)", text) for i, text in enumerate(texts)]
    return [match[1] for match in own if match] if all(own) else texts, labels


def lettered(choices: list[str]) -> str:
    return "".join(f"\n{LETTERS[i]}. {choice}" for i, choice in enumerate(choices))


def unlettered(question: str, choices: list[str]) -> str:
    """A question without its choices, if it lists them itself."""
    if not (choices and all(choice in question for choice in choices)):
        return question
    listing = (rf"\s+\(?{LETTERS[i]}[.):] *{re.escape(text)}" for i, text in enumerate(choices))
    return re.sub("".join(listing) + r"(?!\S)", "", question)


def names_choice(answer: str, choices: list[str], index: int) -> bool:
    """The letter-aware match: a choice's letter, its whole text, or both, but never a part."""
    said, letter, text = folded(answer), LETTERS[index].lower(), folded(choices[index])
    if said in list(LETTERS[: len(choices)].lower()):  # a letter, even if it is also a text
        return said == letter
    both = re.fullmatch(rf"\(?{letter}(?:[).:]|[).: ](.+))", said)
    return said == text or bool(both and both[1] in (None, text))


def letter_of(answer: str, choices: list[str], reading: str) -> str:
    """The letter of the choice that a file's answer names under one of READINGS, if any."""
    for i, text in enumerate(choices):
        names = {"letter": LETTERS[i], "index": str(i), "number": str(i + 1), "text": text}
        if names_choice(answer, choices, i) if reading == LOOSE else answer == names[reading]:
            return LETTERS[i]
    return ""
