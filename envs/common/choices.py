"""Multiple choice: the choices of a row, how they are shown, and which of them an answer names."""

import re
import string
from collections.abc import Callable
from typing import Any

from .answers import folded
from .task import UserError

LETTERS = string.ascii_uppercase


def choices_in(values: list[Any]) -> tuple[list[str], list[str]]:
    """The texts of a row's choices, without any letters of their own, and any labels that the row gives them."""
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
        raise UserError(f"its choices must be a list of 2 to {len(LETTERS)}, not {values[0]!r:.60}; {advice}")
    if not all(isinstance(choice, str | int | float) and str(choice).strip() for choice in given):
        raise UserError("one of its choices is empty, or not a text")
    texts = [str(choice).strip() for choice in given]
    own = [re.fullmatch(rf"\(?{LETTERS[i]}[.)] +(.+)", text, re.DOTALL) for i, text in enumerate(texts)]
    return [match[1] for match in own if match] if all(own) else texts, labels


def lettered(choices: list[str]) -> str:
    return "".join(f"\n{LETTERS[i]}. {choice}" for i, choice in enumerate(choices))


def unlettered(question: str, choices: list[str]) -> str:
    """A question without its choices, if it lists them itself."""
    if not (choices and all(choice in question for choice in choices)):
        return question
    listing = "".join(rf"\s+\(?{LETTERS[i]}[.):] *{re.escape(choice)}" for i, choice in enumerate(choices))
    return re.sub(rf"{listing}(?!\S)", "", question)


def names_choice(answer: str, choices: list[str], index: int) -> bool:
    """The letter-aware match: a choice's letter, its whole text, or both. A part of the text never counts."""
    said, letter, text = folded(answer), LETTERS[index].lower(), folded(choices[index])
    if said in list(LETTERS[: len(choices)].lower()):  # a letter, even if it is also a choice's text
        return said == letter
    both = re.fullmatch(rf"\(?{letter}(?:[).:]|[).: ](.+))", said)
    return said == text or bool(both and both[1] in (None, text))


def among(names: list[str], answer: Any) -> int | None:
    return names.index(str(answer)) if str(answer) in names else None


def loosely(answer: Any, choices: list[str]) -> int | None:
    return next((i for i in range(len(choices)) if names_choice(str(answer), choices, i)), None)


READINGS: dict[str, Callable[[Any, list[str]], int | None]] = {
    "a letter": lambda answer, choices: among(list(LETTERS[: len(choices)]), answer),
    "an index from 0": lambda answer, choices: among([str(i) for i in range(len(choices))], answer),
    "a choice's text": lambda answer, choices: among(choices, answer),
    "a number from 1": lambda answer, choices: among([str(i + 1) for i in range(len(choices))], answer),
    "a letter or a text": loosely,
}


class Reading:
    """How a file's answers name their choices. It is the first of READINGS that fits every row.

    One row cannot tell: among the choices 1, 2, 3 and 4, the answer 2 may be any of three.
    """

    def __init__(self) -> None:
        self.fitting = list(READINGS)
        self.in_doubt = False  # whether some digits name one choice as an index, and another as a text

    def narrow(self, answers: list[Any], choices: list[str], needed: bool) -> None:
        for answer in answers:
            found = {name: READINGS[name](answer, choices) for name in self.fitting}
            if needed and all(index is None for index in found.values()):
                if len(found) == len(READINGS):
                    cause = f"its answer {answer!r} is neither a choice, nor a choice's letter or number"
                    raise UserError(f"{cause}; if {choices!r:.60} are no choices, give --task-option choices=none")
                raise UserError(f"its answer {answer!r} names no choice as {self.fitting[0]}, as those above it do")
            self.fitting = [name for name, index in found.items() if index is not None]
            self.in_doubt |= isinstance(answer, str) and found.get("an index from 0") != found.get("a choice's text")

    def settle(self, name: str) -> None:
        if self.in_doubt and {"an index from 0", "a choice's text"} <= set(self.fitting):
            raise UserError(f"the answers in {name} may be indices of choices, or their texts; write them as letters")

    def letters(self, answers: list[Any], choices: list[str]) -> list[str]:
        found = [READINGS[name](answer, choices) for name in self.fitting[:1] for answer in answers]
        return [LETTERS[index] for index in found if index is not None]
