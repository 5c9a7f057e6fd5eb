"""V*Bench in both its forms, as rows that problems.py reads."""

import functools
import re
from pathlib import Path

from ..common.files import load_json
from ..common.task import UserError
from .problems import Problems
from .tables import Record, Table, split_of

OFFICIAL = ["direct_attributes", "relative_position"]  # V*Bench's 191 items; its download has two more folders
SUFFIXES = (".jpg", ".jpeg", ".png", ".webp")


def from_hub(row: Record) -> Record:
    """On Hugging Face, a row has a `text` that lists the choices with their letters, and a `label`."""
    if not (isinstance(row, dict) and "question" not in row and {"image", "text", "label"} <= row.keys()):
        return row
    text, rest = str(row["text"]), {name: value for name, value in row.items() if name not in ("text", "label")}
    choices = dict(re.findall(r"^\(([A-Z])\) *(.+)", text, flags=re.MULTILINE))
    return rest | {"question": text.partition("\n(A)")[0], "options": choices, "answer": row["label"]}


class Folders(Table):
    """Each JSON file and the picture beside it. Unless it names an answer, its first option is the right one."""

    def __init__(self, root: Path) -> None:
        folders = [root / name for name in OFFICIAL] if all((root / name).is_dir() for name in OFFICIAL) else [root]
        files = sorted(path for folder in folders for path in folder.rglob("[!.]*"))
        files = [path for path in files if not any(part[0] == "." for part in path.relative_to(root).parts)]
        self.pictures = {path.with_suffix(""): path for path in files if path.suffix.lower() in SUFFIXES}
        self.rows = [path for path in files if path.suffix.lower() == ".json"]
        self.name, self.folder, self.delimiter, self.parse = str(root), root, "", self.row_of

    def place(self, i: int) -> str:
        return str(self.rows[i])

    def row_of(self, path: Path) -> Record:
        row, picture = load_json(path), self.pictures.get(path.with_suffix(""))
        if not (isinstance(row, dict) and isinstance(row.get("options"), list) and row["options"]):
            raise UserError('it must be an object with a "question" and a list of "options"')
        if not picture:
            raise UserError("it has no picture of the same name beside it")
        place = {"images": str(picture.relative_to(self.folder)), "category": path.resolve().parent.name}
        return {"answer": "A"} | row | place


@functools.cache
def load(data: str, split: str, train: bool) -> Problems:
    """A folder in which a JSON file lies beside its picture is V*Bench's. Any other data is a table."""
    folders = Folders(Path(data)) if Path(data).is_dir() else None
    if not (folders and any(path.with_suffix("") in folders.pictures for path in folders.rows)):
        return from_table(data, split_of(data, split, train))
    if split:
        raise UserError(f"{data} has no split {split!r}; its splits are: none")
    return checked(folders)


@functools.cache
def from_table(data: str, split: str) -> Problems:
    table = Table(data, split)
    parse = table.parse
    table.parse = lambda row: from_hub(parse(row))
    return checked(table)


def checked(table: Table) -> Problems:
    problems = Problems(table, {})
    has_choices = bool(problems[0].choices)
    for i in range(len(problems)):
        problem = problems[i]
        if len(problem.pictures) != 1:
            raise UserError(f"{table.place(i)}: it has {len(problem.pictures)} pictures, and vstar needs one")
        if bool(problem.choices) != has_choices:
            raise UserError(f"{table.place(i)}: vstar needs choices in all rows, or in none")
    problems.unused.pop("category", None)
    return problems
