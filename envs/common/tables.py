"""The rows of a file, a folder or a data set on the hub."""

import contextlib
import glob
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .files import load_csv, load_records
from .task import UserError, require

Record = dict[str, Any]
TEXTS = (".jsonl", ".json", ".csv")


class Table:
    """The rows of a file, a folder or a data set on the hub. But for CSV and JSON lists, they stay on disk."""

    def __init__(self, data: str, split: str = "", train: bool = True) -> None:
        path = Path(data)
        self.name, self.folder, self.split = data, path if path.is_dir() else path.parent, ""
        source = find(path)
        if isinstance(source, dict):
            choices = [split] if split else ["train"] if train else ["test", "validation", "dev", "train"]
            self.split = next((name for name in choices if name in source), "")
            if not self.split:
                raise UserError(f"{data} has no split {choices[0]!r}; its splits are: {', '.join(source)}")
            source = source[self.split]
        elif split:
            raise UserError(f"{data} has no splits, so it cannot give the split {split!r}")

        self.lines = isinstance(source, Path) and source.suffix.lower() == ".jsonl"
        self.rows = read(source) if isinstance(source, Path) else source
        self.undecoded: dict[str, Any] = {}  # the columns of embedded pictures
        if not isinstance(self.rows, list):
            embedded = [name for name, kind in self.rows.features.items() if "Image(" in repr(kind)]
            self.undecoded = {name: self.rows.data.column(name) for name in embedded}
            self.rows = self.rows.remove_columns(embedded)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, i: int) -> Record:
        row = json.loads(self.rows[i]["text"]) if self.lines else self.rows[i]
        if not isinstance(row, dict):
            raise UserError("it is not a JSON object")
        return row | {name: column[i].as_py() for name, column in self.undecoded.items()}

    @contextlib.contextmanager
    def naming(self, i: int) -> Iterator[None]:
        """Say which row an error in the block is about, counting from 1."""
        try:
            yield
        except (UserError, ValueError) as error:
            raise UserError(f"{self.name}, row {i + 1}: {error}") from None


@contextlib.contextmanager
def library(path: Path) -> Iterator[Any]:
    datasets = require("datasets", "dataset")
    datasets.disable_progress_bars()
    try:
        yield datasets
    except Exception as error:  # its errors have no common class
        raise UserError(f"cannot read --data {path}: {str(error.__cause__ or error) or 'it is empty'}") from None


def find(path: Path) -> Any:
    """What a path stands for: a file, a Dataset, or a dict of either by split."""
    if path.suffix.lower() in (*TEXTS, ".parquet") and not path.is_dir():
        if not path.is_file():
            raise UserError(f"the file {path} does not exist")
        return path
    if path.is_file():
        raise UserError(f"the name of --data {path} must end in .parquet, {', '.join(TEXTS)}")
    texts = [file for file in sorted(path.glob("[!.]*")) if file.suffix.lower() in TEXTS]
    with library(path) as datasets:
        if any(file.name in ("state.json", "dataset_dict.json") for file in texts):
            return datasets.load_from_disk(path)
        if texts and not any(path.rglob("*.parquet")):
            return texts[0] if len(texts) == 1 else {file.stem: file for file in texts}
        name, _, subset = str(path).partition(":")  # such as openai/gsm8k:main
        return datasets.load_dataset(name, subset or None)


def read(file: Path) -> Any:
    """A file's rows. The library's own readers of JSON and CSV would turn "007" into 7, or a date into a time."""
    suffix, options = file.suffix.lower(), {"data_files": glob.escape(str(file.absolute())), "split": "train"}
    if suffix in (".json", ".csv"):
        return list(load_records(file).values()) if suffix == ".json" else load_csv(file)
    with library(file) as datasets:
        if suffix == ".parquet":
            return datasets.load_dataset("parquet", **options)
        lines = datasets.load_dataset("text", encoding="utf-8-sig", **options)
        return lines.filter(str.strip, input_columns="text", keep_in_memory=True)


def is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)


def field(row: Record, column: str) -> list[Any]:
    """A row's value as a list of one, or of none if it has no such column. A dot leads into a nested object."""
    found = [value for name, value in row.items() if name.strip().lower() == column.lower()]
    outer, _, inner = column.partition(".")
    nested = (
        [value for one in field(row, outer) if isinstance(one, dict) for value in field(one, inner)] if inner else []
    )
    return [row[column]] if column in row else (found + nested)[:1]
