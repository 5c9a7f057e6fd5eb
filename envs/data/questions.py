"""The questions of visual search: V*Bench in both its forms, or any table with one picture a row."""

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
    """On Hugging Face, a row has a `text` that lists the choices with their letters, and a `label`."""
    text, rest = str(row["text"]), {name: x for name, x in row.items() if name not in ("text", "label")}
    choices = dict(re.findall(r"^\(([A-Z])\) *(.+)", text, flags=re.MULTILINE))
    return rest | {"question": text.partition("\n(A)")[0], "options": choices, "answer": row["label"]}


@functools.cache
def from_folders(root: Path) -> Table | None:
    """Each JSON file and the picture beside it. Unless it names an answer, its first option is right."""
    folders = [root / name for name in OFFICIAL] if all((root / n).is_dir() for n in OFFICIAL) else [root]
    files = sorted(path.relative_to(root) for folder in folders for path in folder.rglob("*"))
    files = [path for path in files if not any(part[0] == "." for part in path.parts)]
    pictures = {path.with_suffix(""): path for path in files if path.suffix.lower() in SUFFIXES}
    items = [path for path in files if path.suffix.lower() == ".json"]

    def row_of(path: Path) -> Record:
        row = load_json(root / path)
        if not (isinstance(row, dict) and isinstance(row.get("options"), list) and row["options"]):
            raise UserError('it must be an object with a "question" and a list of "options"')
        if not (picture := pictures.get(path.with_suffix(""))):
            raise UserError("it has no picture of the same name beside it")
        category = (root / path).resolve().parent.name
        return {"answer": "A"} | row | {"images": str(picture), "category": category}

    is_bench = any(path.with_suffix("") in pictures for path in items)
    return Table(str(root), root, items, row_of, "file", items) if is_bench else None


def load(data: str, split: str, train: bool, encoding: str, ignore: str) -> Problems:
    folders = from_folders(Path(data)) if Path(data).is_dir() else None
    if folders and split:
        raise UserError(f"{data} has no split {split!r}; its splits are: none")
    return checked(folders or open_split(data, split, train, encoding, ignore), ignore)


@functools.cache
def checked(table: Table, ignore: str) -> Problems:
    if {"image", "text", "label"} <= set(table.columns) and "question" not in table.columns:
        parse = table.parse
        table = dataclasses.replace(table, parse=lambda row: from_hub(parse(row)), features={})
    problems = Problems(table, True, "", f"{ignore},category,target_object")
    has_choices = bool(problems[0].choices)
    for i in range(len(problems)):
        problem = problems[i]
        if len(problem.pictures) != 1:
            raise UserError(f"{table.place(i)}: it has {len(problem.pictures)} pictures, and vstar needs one")
        if bool(problem.choices) != has_choices:
            raise UserError(f"{table.place(i)}: vstar needs choices in all rows, or in none")
        if problem.prefill:
            raise UserError(f"{table.place(i)}: vstar takes no prompt that ends with an assistant's message")
    return problems
