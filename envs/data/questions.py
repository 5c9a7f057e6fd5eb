"""The questions of visual search: V*Bench in both its forms, or any table with a picture a row."""

import dataclasses
import functools
import re
from pathlib import Path

from ..common.files import load_json
from ..common.task import UserError
from .problems import Problems
from .splits import open_split
from .tables import Record, Table

OFFICIAL = ["direct_attributes", "relative_position"]  # V*Bench's 191 items; its download has more
SUFFIXES = (".jpg", ".jpeg", ".png", ".webp")


def from_hub(row: Record) -> Record:
    """On Hugging Face, a row has a `text` that lists the choices with letters, and a `label`."""
    text, answer = str(row.pop("text")), row.pop("label")
    choices = dict(re.findall(r"(?m)^\(([A-Z])\) *(.+)", text))
    return row | {"question": text.partition("\n(A)")[0], "options": choices, "answer": answer}


@functools.cache
def from_folders(root: Path) -> Table | None:
    """Each JSON file and the picture beside it. Its first option is right, unless it says."""
    folders = [root / name for name in OFFICIAL]
    folders = folders if all(map(Path.is_dir, folders)) else [root]
    files = sorted(path.relative_to(root) for folder in folders for path in folder.rglob("*"))
    files = [path for path in files if not any(part[0] == "." for part in path.parts)]
    pictures = {path.with_suffix(""): path for path in files if path.suffix.lower() in SUFFIXES}
    items = [path for path in files if path.suffix.lower() == ".json"]

    def row_of(path: Path) -> Record:
        row, picture = load_json(root / path), pictures.get(path.with_suffix(""))
        if not (picture and isinstance(row, dict) and row.get("options")):
            raise UserError('it must have "options", and a picture of the same name beside it')
        category = (root / path).resolve().parent.name
        return {"answer": "A"} | row | {"images": str(picture), "category": category}

    is_bench = any(path.with_suffix("") in pictures for path in items)
    return Table(str(root), root, items, row_of, "file", items) if is_bench else None


def load(data: str, split: str, train: bool, encoding: str, ignore: str) -> Problems:
    folders = from_folders(Path(data)) if Path(data).is_dir() and not split else None
    return checked(folders or open_split(data, split, train, encoding, ignore), ignore)


@functools.cache
def checked(given: Table, ignore: str) -> Problems:
    table = given
    if {"image", "text", "label"} <= set(given.columns) and "question" not in given.columns:
        rows = range(len(given))
        table = dataclasses.replace(given, rows=rows, parse=lambda i: from_hub(given[i]), features={})
    problems = Problems(table, True, "", f"{ignore},category,target_object")
    for i in range(len(problems)):
        if len((problem := problems[i]).pictures) != 1 or problem.prefill:
            raise UserError(f"{table.place(i)}: vstar needs one picture, and no assistant's message")
        if problems.with_choices and not problem.choices:
            raise UserError(f"{table.place(i)}: vstar needs choices in all rows, or in none")
    return problems
