"""From --data, which is a file, a folder or a name on the hub, to the table of one split."""

import dataclasses
import functools
import itertools
import re
from pathlib import Path
from typing import Any

from ..common.task import UserError
from .cells import is_blank, names_in
from .tables import FAMILIAR, Table, from_dataset, library, read_table, uncased

SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet")
EVALUATION = ["test", "validation", "dev", "val", "valid", "eval"]  # in the order of preference
USUAL = ["train", *EVALUATION]
SHARD = r"[-_]?\d+(-of-\d+.*)?\Z"  # as in train-00000-of-00002
TOP = 100  # the rows by which a table is judged


@functools.cache
def open_split(
    data: str, split: str = "", train: bool = True, encoding: str = "", ignore: str = "", named: str = ""
) -> Table:
    """The split that was asked for, or else `train`. Evaluation prefers one that is meant for it.

    `ignore` lists files and columns to pass over, and `named` the columns that the user has named.
    """
    ignored, familiar = names_in(ignore), FAMILIAR | set(names_in(named))
    found = sources(data, tuple(ignored))
    unusual = [name for name in found if name not in USUAL]
    if unusual and len(found) > 1 and not split:
        advice = f"choose among {', '.join(found)} with both --split and --eval-split"
        if isinstance(files := found[unusual[0]], list):
            advice += f", or give --task-option ignore={files[0].name}"
            raise UserError(f"{files[0]} would not be used; {advice}")
        if not train and found.keys().isdisjoint(EVALUATION):
            raise UserError(f"the split {unusual[0]} of {data} would not be used; {advice}")

    wanted = [split.lower()] if split else ["train"] if train else [*EVALUATION, "train"]
    names = [name for name in wanted if name in found]
    if not names and not (len(found) == 1 and unusual):
        raise UserError(f"{data} has no split {wanted[0]!r}; its splits are: {', '.join(found) or 'none'}")
    table = opened(data, tuple(ignored), (names or unusual)[0], encoding, familiar)

    if len(names) > 1 and names[1] in EVALUATION:  # a `test` split often keeps its answers back
        other = opened(data, tuple(ignored), names[1], encoding, familiar)
        if lacking := filled(other) - filled(table):
            advice = f"give --eval-split {names[1]}, or --eval-split {names[0]}"
            raise UserError(f"the split {names[0]} of {data} has nothing under {min(lacking)!r}; {advice}")

    if column := split_column(table, ignored):
        return rows_of_split(table, column, split.lower())
    if split and not names:
        raise UserError(f"{data} has no split {split!r}; its splits are: none")
    return table


@functools.cache
def sources(data: str, ignored: tuple[str, ...]) -> dict[str, Any]:
    """The files or the data set of each split, by its name in lower case."""
    name, _, subset = data.partition(":")  # such as openai/gsm8k:main
    path = Path(data) if Path(data).exists() else Path(name, subset)
    if path.is_file():
        return {"": [path]}
    if not path.is_dir() and (path.suffix.lower() in SUFFIXES or path.is_absolute()):
        raise UserError(f"the file {data} does not exist")
    if path.is_dir() and not ((path / "state.json").exists() or (path / "dataset_dict.json").exists()):
        return files_by_split(path, ignored)
    with library(data) as datasets:
        found = datasets.load_from_disk(path) if path.is_dir() else datasets.load_dataset(name, name=subset or None)
    found = found if isinstance(found, dict) else {"": found}
    return {split.lower(): rows for split, rows in found.items()}


def files_by_split(folder: Path, ignored: tuple[str, ...]) -> dict[str, Any]:
    """A file belongs to the split that its own name gives, or else the name of its subfolder."""
    found: dict[str, list[Path]] = {}
    for file in sorted([*folder.glob("*"), *folder.glob("*/**/*")]):  # `**` alone follows no link
        parts = [part.lower() for part in file.relative_to(folder).parts]
        if file.suffix.lower() not in SUFFIXES or any(p[0] == "." or p in ignored for p in parts):
            continue
        stem = file.stem.lower()
        stem = re.sub(SHARD, "", stem) if file.suffix.lower() == ".parquet" else stem
        own = parts[0] if stem == "metadata" and len(parts) > 1 else stem  # as in an ImageFolder
        found.setdefault(next((name for name in [stem, *parts] if name in USUAL), own), []).append(file)
    return found


@functools.cache  # so training and evaluation share the table of one file
def opened(data: str, ignored: tuple[str, ...], split: str, encoding: str, familiar: frozenset[str]) -> Table:
    source = sources(data, ignored)[split]
    if not isinstance(source, list):
        return from_dataset(source, f"{data} ({split})" if split else data, Path(data))
    first, last = source[0], source[-1]
    if len(source) > 1 and {(file.parent, file.suffix) for file in source} != {(first.parent, ".parquet")}:
        advice = f"join them, name one with --data, or give --task-option ignore={first.name}"
        raise UserError(f"{first} and {last} are both the split {split!r}; {advice}")
    return read_table(*source, encoding=encoding, familiar=familiar)


def filled(table: Table) -> set[str]:
    """The columns in which its top rows have a value. A label that is kept back is often -1."""
    cells = (cell for row in itertools.islice(table.each(uncased), TOP) for cell in row.items())
    return {column for column, value in cells if not (is_blank(value) or value in (-1, "-1"))}


# Splits within one table


def values_under(table: Table, column: str) -> list[str]:
    return list(table.each(lambda row: str(uncased(row).get(column)).strip().lower()))


def split_column(table: Table, ignored: list[str]) -> str:
    """The column that divides a table, if any: it is named `split`, or holds only splits' names."""
    for column, value in next(table.each(uncased), {}).items():
        if column not in ignored and (column == "split" or str(value)[:20].lower() in USUAL):
            values = set(values_under(table, column))
            if len(values) > 1 and (column == "split" or values <= set(USUAL)):
                return column
    return ""


def rows_of_split(table: Table, column: str, split: str) -> Table:
    values = values_under(table, column)
    if split not in values or not split:
        cause = f"the column {column!r} of {table.name} has the splits {', '.join(sorted(set(values))):.80}"
        advice = f"choose with both --split and --eval-split, or give --task-option ignore={column}"
        raise UserError(f"{cause}; {advice}")
    kept = [i for i, value in enumerate(values) if value == split]
    numbers = [table.numbers[i] if table.numbers else i + 1 for i in kept]
    return dataclasses.replace(table, rows=kept, parse=table.__getitem__, numbers=numbers)
