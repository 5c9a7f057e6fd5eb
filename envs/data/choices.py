"""Multiple choice: the choices of a row, how they are shown, and which of them an answer names."""

import re
import string
from collections.abc import Callable
from typing import Any

from ..common.task import UserError
from .answers import folded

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


def among(names: list[str], answer: str) -> int | None:
    return names.index(answer) if answer in names else None


def loosely(answer: str, choices: list[str]) -> int | None:
    return next((i for i in range(len(choices)) if names_choice(answer, choices, i)), None)


READINGS: dict[str, Callable[[str, list[str]], int | None]] = {
    "letter": lambda answer, choices: among(list(LETTERS[: len(choices)]), answer),
    "index": lambda answer, choices: among([str(i) for i in range(len(choices))], answer),
    "number": lambda answer, choices: among([str(i + 1) for i in range(len(choices))], answer),
    "text": lambda answer, choices: among(choices, answer),
    "loose": loosely,
}
MEANINGS = {
    "letter": "letter", "index": "index from 0", "number": "number from 1", "text": "text", "loose": "letter or text",
}  # fmt: skip


class Reading:
    """How a file's answers name their choices. All the READINGS that fit every row must agree.

    One row cannot tell: among the choices 1, 2, 3 and 4, the answer 2 may be any of three.
    """

    def __init__(self, answer_is: str = "") -> None:
        if answer_is and answer_is not in READINGS:
            raise UserError(f"answer_is={answer_is} is unknown; choose letter, index, number or text")
        self.picks = {name: bytearray() for name in ([answer_is] if answer_is else READINGS)}  # by each that fits

    def narrow(self, answers: list[str], choices: list[str], needed: bool) -> None:
        for answer in answers:
            found = {name: READINGS[name](answer, choices) for name in self.picks}
            if needed and all(index is None for index in found.values()):
                if len(found) == len(READINGS):
                    cause = f"its answer {answer!r} is neither a choice, nor a choice's letter or number"
                    raise UserError(f"{cause}; if {choices!r:.60} are no choices, give --task-option choices=none")
                meaning = MEANINGS[next(iter(found))]
                raise UserError(f"its answer {answer!r} is no choice's {meaning}, as the file's others are")
            for name, index in found.items():
                if index is None:
                    del self.picks[name]
                else:
                    self.picks[name].append(index)

    def settle(self, file: str) -> None:
        exact = {name: bytes(picks) for name, picks in self.picks.items() if name != "loose"}
        if len(set(exact.values())) > 1:
            cause = f"each answer in {file} may be a choice's {' or its '.join(MEANINGS[name] for name in exact)}"
            raise UserError(f"{cause}; give --task-option answer_is={' or ='.join(exact)}, or write them as letters")

    @property
    def remark(self) -> str:
        """Which reading was taken, if any answer has been read."""
        taken = [name for name, picks in self.picks.items() if picks]
        return f"each answer is read as a choice's {MEANINGS[taken[0]]}" if taken else ""

    def letters(self, answers: list[str], choices: list[str]) -> list[str]:
        found = [READINGS[name](answer, choices) for name in list(self.picks)[:1] for answer in answers]
        return [LETTERS[index] for index in found if index is not None]
