"""From --data, which is a file, a folder or a name on the hub, to the table of one split."""

import functools
import itertools
import re
from pathlib import Path
from typing import Any

from ..common.task import UserError
from .cells import is_blank, names_in
from .tables import Table, from_dataset, library, read_table

SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet")
EVALUATION = ["test", "validation", "dev", "val", "valid", "eval"]  # in the order of preference
USUAL = ["train", *EVALUATION]
SHARD = r"[-_]?\d+(-of-\d+.*)?(?=\.parquet\Z)"  # as in train-00000-of-00002.parquet


@functools.cache
def open_split(data: str, split: str, train: bool, encoding: str, ignore: str, named: str = "") -> Table:
    """The split that was asked for, or else `train`. Evaluation prefers one that is meant for it.

    `ignore` lists files and columns to pass over, and `named` the columns that the user has named.
    """
    found = sources(data, ignore)
    unusual = [name for name in found if name not in USUAL]
    if unusual and len(found) > 1 and not split:
        advice = f"choose among {', '.join(found)} with both --split and --eval-split"
        if isinstance(files := found[unusual[0]], list):
            advice += f", or give --task-option ignore={files[0].name}"
            raise UserError(f"{files[0]} would not be used; {advice}")
        if not train and found.keys().isdisjoint(EVALUATION):
            raise UserError(f"the split {unusual[0]} of {data} would not be used; {advice}")

    wanted = [split.lower()] if split else ["train"] if train else [*EVALUATION, "train"]
    names = [name for name in wanted if name in found] or (unusual if len(found) == 1 else [])
    table = opened(data, ignore, names[0], encoding, named) if names else None
    if table is None or (split and names[0] != split.lower()):
        there = ", ".join(found) or "none"
        raise UserError(f"{data} has no split {wanted[0]!r}; its splits are: {there}")

    for other in [name for name in names[1:2] if name != "train"]:  # `test` may keep answers back
        if lacking := filled(opened(data, ignore, other, encoding, named)) - filled(table):
            advice = f"give --eval-split {other}, or --eval-split {names[0]}"
            raise UserError(f"{table.name} has nothing under {min(lacking)!r}; {advice}")
    return table


@functools.cache
def sources(data: str, ignore: str) -> dict[str, Any]:
    """The files or the data set of each split, by its name in lower case."""
    name, _, subset = data.partition(":")  # such as openai/gsm8k:main
    path = Path(data) if Path(data).exists() else Path(name, subset)
    if path.is_file():
        return {"": [path]}
    if not path.is_dir() and (path.suffix.lower() in SUFFIXES or path.is_absolute()):
        raise UserError(f"the file {data} does not exist")
    is_saved = (path / "state.json").exists() or (path / "dataset_dict.json").exists()
    if path.is_dir() and not is_saved:
        return files_by_split(path, names_in(ignore))
    with library(data) as datasets:
        found = datasets.load_from_disk(path) if is_saved else datasets.load_dataset(name, subset or None)
    found = found if isinstance(found, dict) else {"": found}
    return {split.lower(): rows for split, rows in found.items()}


def files_by_split(folder: Path, ignored: list[str]) -> dict[str, Any]:
    """A file belongs to the split that its own name gives, or else the name of its subfolder."""
    found: dict[str, list[Path]] = {}
    for file in sorted([*folder.glob("*"), *folder.glob("*/**/*")]):  # `**` alone follows no link
        parts = [part.lower() for part in file.relative_to(folder).parts]
        if file.suffix.lower() in SUFFIXES and not any(p[0] == "." or p in ignored for p in parts):
            stem = Path(re.sub(SHARD, "", parts[-1])).stem
            own = parts[0] if stem == "metadata" and len(parts) > 1 else stem  # an ImageFolder's
            found.setdefault(next((n for n in [stem, *parts] if n in USUAL), own), []).append(file)
    return found


@functools.cache  # so training and evaluation share the table of one file
def opened(data: str, ignore: str, split: str, encoding: str, named: str) -> Table:
    source = sources(data, ignore)[split]
    if not isinstance(source, list):
        table = from_dataset(source, f"{data} ({split})" if split else data, Path(data))
    elif source[1:] and {(f.parent, f.suffix) for f in source} != {(source[0].parent, ".parquet")}:
        advice = f"join them, name one with --data, or give --task-option ignore={source[0].name}"
        raise UserError(f"{source[0]} and {source[-1]} are both the split {split!r}; {advice}")
    else:
        table = read_table(*source, encoding=encoding, named=names_in(named))
    check_one_split(table, names_in(ignore))
    return table


def check_one_split(table: Table, ignored: list[str]) -> None:
    """Refuse a column that divides a table: it is named `split`, or holds only splits' names."""
    for column, value in next(table.each(dict), {}).items():
        if column not in ignored and (column == "split" or str(value)[:20].lower() in USUAL):
            values = {str(row.get(column)).strip().lower() for row in table.each(dict)}
            if len(values) > 1 and (column == "split" or values <= set(USUAL)):
                raise UserError(
                    f"the column {column!r} of {table.name} has the splits "
                    f"{', '.join(sorted(values)):.80}; save each in a file of its own, for --data "
                    f"and --eval-data, or give --task-option ignore={column}"
                )


def filled(table: Table) -> set[str]:
    """The columns in which its top rows have a value. A label that is kept back is often -1."""
    cells = (cell for row in itertools.islice(table.each(dict), 100) for cell in row.items())
    return {column for column, value in cells if not (is_blank(value) or value in (-1, "-1"))}
