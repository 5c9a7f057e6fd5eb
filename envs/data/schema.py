"""Which columns of a table hold each part of a problem. It is settled before the first row."""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from ..common.task import UserError
from .cells import is_blank, is_picture, names_in, texts_in, unshown
from .tables import Record, Table, uncased

USUAL = {  # as EasyR1, verl, TRL, GSM8K, MMLU, FlashRAG and others name them
    "question": ["problem", "prompt", "question", "messages", "conversations", "instruction"],
    "context": ["context", "passage", "article", "paragraph", "story", "table", "input"],
    "choices": ["choices", "options"],
    "pictures": ["images", "image", "picture", "pictures", "image_path", "image_paths", "img",
                 "file_name", "file_names"],
    "answer": ["answer", "golden_answers", "reward_model.ground_truth", "solution", "answers",
               "answerkey", "ground_truth"],
}  # fmt: skip
ASKING = {*USUAL["question"], *USUAL["context"], *USUAL["choices"]}
WHOLE = {"prompt", "messages", "conversations"}  # these hold their context themselves
NEVER_SHOWN = {*USUAL["answer"], "reward_model", "extra_info", "metadata"}
NEVER_SHOWN |= {"explanation", "rationale", "reasoning"}
CHOICE_COLUMN = re.compile(r"(?:option|choice)?[_ ]?[a-j]|(?:option|choice)[_ ]?\d+")
# Six words, or two and a full stop, or their like in a script without spaces.
SENTENCE = re.compile(r"\S(?:\s+\S+){5}|\s\S+[.?!]\Z|[\u3002\uff1f]|[\u0e00-\u0e7f\u3040-\u9fff]{12}")


def usual_columns(columns: Collection[str], part: str) -> list[str]:
    """Those that hold a part if no option names any."""
    found = [name for name in USUAL[part] if name.partition(".")[0] in columns]
    if part == "choices" and not found:  # a and b alone are more often a sum's terms
        spread = [name for name in columns if CHOICE_COLUMN.fullmatch(name)]
        if {"a", "b", "c", "d"} <= set(spread) or sum(len(name) > 2 for name in spread) > 1:
            return sorted(spread, key=lambda name: (len(name), name))
    return found if part in ("context", "pictures") else found[:1]


def cell(row: Record, column: str) -> Any:
    """A dot leads into a nested object."""
    outer, _, inner = column.partition(".")
    if column in row or not isinstance(row.get(outer), dict):
        return row.get(column)
    return cell(uncased(row[outer]), inner)


def lost(row: Record, unused: Iterable[str], shown: str) -> Iterator[str]:
    """The unused columns that could be part of the question: pictures, and sentences not shown."""
    for column in unused:
        if column in NEVER_SHOWN or is_blank(value := row.get(column)):
            continue
        texts = [text for text in texts_in(value) if column in ASKING or SENTENCE.search(text)]
        if is_picture(value) or unshown(texts, shown):
            yield column


class Schema:
    def __init__(self, table: Table, named: dict[str, str], ignore: str) -> None:
        """`named` has the options that name a part's columns, with commas between, or `none`."""
        self.columns = columns = table.columns
        self.named = [part for part in named if named[part]]
        self.has_no_pictures = named.get("pictures") == "none"
        self.usual = {part: usual_columns(columns, part) for part in USUAL}
        ignored = names_in(ignore)
        self.parts = {part: usual_columns([c for c in columns if c not in ignored], part) for part in USUAL}
        for part in self.named:
            given = [name.strip() for name in named[part].split(",") if name != "none"]
            self.parts[part] = [name if name in columns else name.lower() for name in given]
            ignored += USUAL[part] + self.usual[part]  # its usual columns are then set aside
        for part in ["question", *self.named]:
            absent = [n for n in self.parts[part] if {n, n.partition(".")[0]}.isdisjoint(columns)]
            if absent or not self.parts["question"]:
                raise UserError(f"{table.name}: {self.lacks(part)}")

        taken = self.parts["question"] + self.parts["answer"]
        if "context" not in self.named:
            is_whole = not WHOLE.isdisjoint(self.parts["question"])
            self.parts["context"] = [name for name in self.parts["context"] if not (is_whole or name in taken)]
        self.parts["system"] = ["system"] if "system" in columns and "system" not in ignored else []
        used = {name.partition(".")[0] for names in self.parts.values() for name in names}
        self.unused = [name for name in columns if name not in used]
        self.undecided = [name for name in self.unused if name not in ignored]
        self.others = [name for name in columns if name not in taken]

    def __str__(self) -> str:
        return ", ".join(f"{part}={'+'.join(names)}" for part, names in self.parts.items() if names)

    def lacks(self, part: str) -> str:
        return (
            f"it has no {part} under {' or '.join(self.parts[part] or USUAL[part])}. Its columns are: "
            f"{', '.join(map(repr, self.columns))}. Name one with --task-option {part}=COLUMN"
        )

    def values(self, row: Record, part: str) -> list[Any]:
        """What a row has under a part's columns, but for what is blank."""
        values = [cell(row, column) for column in self.parts[part]]
        while values and is_blank(values[-1]):
            values.pop()
        # A gap among the choices stays, to be refused: closing it would shift the letters.
        return [value for value in values if part == "choices" or not is_blank(value)]

    def check_unused(self, row: Record, shown: str) -> None:
        """Refuse a row that could lose a part of its question."""
        for column in lost(row, self.undecided, shown):
            part = "pictures" if is_picture(row[column]) else "context"
            if part == "context" or not self.has_no_pictures:
                raise UserError(
                    f"its column {column!r} could be part of the question; show it with "
                    f"--task-option {part}={','.join([*self.parts[part], column])}, "
                    f"or leave it out with --task-option ignore={column}"
                )
