"""The one reader of a user's rows: problems, passages, products and demonstrations.

A text file is read here, value for value, since `datasets` would turn "007" into 7.
Parquet, saved data sets and the hub are read by `datasets`, and stay on disk.
"""

import ast
import contextlib
import csv
import functools
import glob
import hashlib
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from ..common.task import UserError, require

Record = dict[str, Any]
Result = TypeVar("Result")

# Columns that tell a header from a title, and one row from an object that wraps many.
FAMILIAR = frozenset(
    ["problem", "prompt", "question", "instruction", "messages", "conversations", "answer", "text", "contents"]
)
# Columns whose cells, in a spreadsheet, may spell out a list.
LISTS = ["choices", "options", "images", "pictures", "golden_answers", "answers", "prompt", "messages", "conversations"]
# A value in a list, and any space that NumPy has put after it in place of a comma.
LISTED = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[\d.}])(\s+(?=['"{\d-]))?""")


@dataclass(eq=False)
class Table:
    """Rows, each of which knows its place in its file."""

    name: str
    folder: Path  # where its pictures' paths start
    rows: Any  # as they are kept
    parse: Callable[[Any], Any] = lambda row: row  # makes a record of one
    unit: str = "row"  # what `numbers` count
    numbers: Sequence[Any] = ()  # by default, from 1
    delimiter: str = ""
    features: dict[str, Any] = field(default_factory=dict)  # the columns' types, by `datasets`

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, i: int) -> Record:
        return self.parse(self.rows[i])

    def place(self, i: int) -> str:
        return f"{self.name}, {self.unit} {self.numbers[i] if self.numbers else i + 1}"

    @functools.cached_property
    def columns(self) -> list[str]:
        """All that any row has, in lower case."""
        rows_keys = [tuple(self.features)] if self.features else dict.fromkeys(self.each(tuple))
        return list(dict.fromkeys(name for keys in rows_keys for name in uncased_names(keys)))

    def each(self, function: Callable[[Record], Result]) -> Iterator[Result]:
        """A function's result for every row. An error says which row it is about."""
        for i, row in enumerate(self.rows):
            try:
                if not isinstance(record := self.parse(row), dict):
                    raise UserError("it is not one JSON object")
                yield function(record)
            except (json.JSONDecodeError, RecursionError) as error:
                raise UserError(
                    f"{self.place(i)}: it is not one JSON object ({getattr(error, 'msg', error)})"
                ) from None
            except KeyError as error:
                raise UserError(f"{self.place(i)}: it has no {error}") from None
            except (UserError, ValueError, TypeError, AttributeError, IndexError) as error:
                raise UserError(f"{self.place(i)}: {error}") from None


def uncased(row: Record) -> Record:
    """A row whose columns are named in lower case. Two that would clash keep their names."""
    return dict(zip(uncased_names(tuple(row)), row.values(), strict=True))


@functools.lru_cache(maxsize=64)
def uncased_names(names: tuple[str, ...]) -> list[str]:
    lower = [str(name).strip().lower() for name in names]
    return [new if lower.count(new) == 1 else old for old, new in zip(names, lower, strict=True)]


def read_table(*paths: Path, encoding: str = "", familiar: frozenset[str] = FAMILIAR) -> Table:
    """One file, or the shards of one Parquet table."""
    path = paths[0]
    if path.suffix.lower() == ".parquet":
        return from_dataset(read_parquet(paths), str(path), path.parent)
    lines = lines_of(path, encoding)
    if lines and lines[0].startswith("```"):  # it was copied with its code fence
        lines = ["\n" if line.strip() == "```" else line for line in ["\n", *lines[1:]]]
    read = read_sheet if path.suffix.lower() in (".csv", ".tsv", ".txt") else read_json
    return read(path, lines, familiar)


# Text files


def lines_of(path: Path, encoding: str) -> list[str]:
    """Unicode names its own form in its first bytes. A code page cannot, so the user must."""
    content = path.read_bytes()
    try:
        return list(io.TextIOWrapper(io.BytesIO(content), encoding or json.detect_encoding(content)))
    except (UnicodeError, LookupError):
        raise UserError(
            f"{path} is not text in {encoding or 'Unicode'}; save it as UTF-8, or name its code page, "
            "as --task-option encoding=cp1252 does for Windows-1252"
        ) from None


def read_json(path: Path, lines: list[str], familiar: frozenset[str]) -> Table:
    """JSON Lines, or one document. The contents tell which, and not the file's name."""
    numbers = [number for number, line in enumerate(lines, start=1) if line.strip()]
    rows = [lines[number - 1] for number in numbers]
    opens_with_row = bool(rows and re.fullmatch(r"\s*\{.*\},?\s*", rows[0]))
    if opens_with_row and len(rows) > 1:
        return Table(str(path), path.parent, rows, json.loads, "line", numbers)
    try:
        rows = rows_in(json.loads("".join(lines)), familiar) if rows else []
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None
    return Table(str(path), path.parent, rows, unit="line" if opens_with_row and len(rows) == 1 else "item")


def rows_in(document: Any, familiar: frozenset[str]) -> list[Any]:
    """The rows of a list, of what pandas' `to_json` writes, or of an object around a list."""
    match document:
        case list():
            return document
        case {"columns": list(columns), "data": list(rows)} if all(isinstance(row, list) for row in rows):
            return [dict(zip(columns, row, strict=True)) for row in rows]
        case dict() if document and all(isinstance(value, dict) for value in document.values()):
            if familiar.isdisjoint(uncased(document)):
                return list(document.values())
            labels = dict.fromkeys(itertools.chain(*document.values()))
            return [{name: column.get(label) for name, column in document.items()} for label in labels]
        case dict() if familiar.isdisjoint(uncased(document)):
            lists = [value for value in document.values() if isinstance(value, list) and value]
            wrapped = [value for value in lists if isinstance(value[0], dict)]
            return wrapped[0] if len(wrapped) == 1 else [document]
    return [document]


def read_sheet(path: Path, lines: list[str], familiar: frozenset[str]) -> Table:
    """What a spreadsheet saves. Empty rows, and all above the header, are no data."""
    csv.field_size_limit(2**30)
    delimiter, above, header = header_of(lines, familiar)
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise UserError(f"{path} has two columns named {twice[0]!r}")

    reader = csv.reader(lines[above + 1 :], delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, numbers, number = [], [], above + 2
    try:
        for cells in reader:
            if "".join(cells[len(header) :]).strip():
                cause = f"it has more cells than the header {header}"
                raise UserError(f"{path}, line {number}: {cause}; quote a cell that holds {delimiter!r}")
            if "".join(cells).strip():
                rows.append(tuple(cells))
                numbers.append(number)
            number = above + 2 + reader.line_num
    except csv.Error as error:
        cause = f"a cell opens a quote, and does not end by closing it ({error})"
        raise UserError(f"{path}, line {number}: {cause}") from None

    def record(cells: tuple[str, ...]) -> Record:
        return {name: cell_of(name, text) for name, text in zip(header, cells, strict=False) if name}

    return Table(str(path), path.parent, rows, record, "line", numbers, delimiter)


def header_of(lines: list[str], familiar: frozenset[str]) -> tuple[str, int, list[str]]:
    """A sheet's delimiter, the count of lines above its header, and the header's names.

    The header is the first of the top lines to have the most familiar names.
    """
    best, merit = (",", 0, list[str]()), (-1, 0, 0)
    for (above, line), delimiter in itertools.product(enumerate(lines[:50]), ",;\t"):
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        names = [name.strip() for name in cells]
        its_merit = (len(familiar & {name.lower() for name in names}), -above, len(names))
        if any(names) and its_merit > merit:
            best, merit = (delimiter, above, names), its_merit
    return best


def cell_of(column: str, text: str) -> Any:
    """A cell is a text, but for a list that JSON, pandas or NumPy has spelt out."""
    text = text.strip()
    if text.startswith("[") and column.lower() in LISTS:
        spelt = LISTED.sub(lambda value: value[1] + "," * bool(value[2]), text)
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
                items = parse(spelt)
                if column.lower() != "prompt" or all(isinstance(item, dict) for item in items):
                    return items
    return text


# What `datasets` reads


@contextlib.contextmanager
def library(name: object) -> Iterator[Any]:
    datasets = require("datasets", "dataset")
    datasets.disable_progress_bars()
    try:
        yield datasets
    except Exception as error:  # its errors have no common class
        raise UserError(f"cannot read {name}: {str(error.__cause__ or error) or 'it is empty'}") from None


def read_parquet(paths: Sequence[Path]) -> Any:
    """The library knows a cached file by its `mtime`, which a copy can keep. None keeps `ctime`."""
    with library(paths[0]) as datasets:
        version = hashlib.sha256(repr([path.stat().st_ctime_ns for path in paths]).encode())
        cache = Path(datasets.config.HF_DATASETS_CACHE, f"gtr-turbo-{version.hexdigest()[:16]}")
        files = [glob.escape(str(path.absolute())) for path in paths]
        return datasets.load_dataset("parquet", data_files=files, cache_dir=str(cache))["train"]


def from_dataset(dataset: Any, name: str, folder: Path) -> Table:
    return Table(name, folder, OnDisk(dataset.with_format(None)), features=dict(dataset.features))


class OnDisk:
    """The rows of a data set, with its embedded pictures left as bytes."""

    def __init__(self, dataset: Any) -> None:
        embedded = [name for name, kind in dataset.features.items() if "Image(" in repr(kind)]
        self.pictures = {name: dataset.data.column(name) for name in embedded}
        self.rest = dataset.remove_columns(embedded)

    def __len__(self) -> int:
        return len(self.rest)

    def __getitem__(self, i: int) -> Record:
        return self.rest[i] | self.pictures_at(i)

    def __iter__(self) -> Iterator[Record]:
        names = self.rest.column_names
        batches = (zip(*batch.values(), strict=True) for batch in self.rest.iter(batch_size=256))
        for i, values in enumerate(itertools.chain.from_iterable(batches)):
            yield dict(zip(names, values, strict=True)) | self.pictures_at(i)

    def pictures_at(self, i: int) -> Record:
        return {name: column[i].as_py() for name, column in self.pictures.items()}
