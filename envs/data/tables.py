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
from typing import Any

from ..common.task import UserError, require

Record = dict[str, Any]

# The columns that tell a header from a title, and those whose cells may spell out a list.
FAMILIAR = "problem prompt question instruction messages conversations answer text contents"
LISTS = "choices options images pictures golden_answers answers prompt messages conversations"
# A value in a list, and any space that NumPy has put after it in place of a comma.
LISTED = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[\d.}])(\s+(?=['"{\d-]))?""")


@dataclass(eq=False)
class Table:
    """Rows, each of which knows its place in its file. Their columns are named in lower case."""

    name: str
    folder: Path  # where its pictures' paths start
    rows: Sequence[Any]  # as they are kept
    parse: Callable[[Any], Any] = lambda row: row  # makes a record of one
    unit: str = "row"  # what `numbers` count
    numbers: Sequence[Any] = ()  # by default, from 1
    delimiter: str = ""
    features: Record = field(default_factory=dict)  # the columns' types, by `datasets`

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, i: int) -> Record:
        if not isinstance(record := self.parse(self.rows[i]), dict):
            raise UserError("it is not one JSON object")
        return uncased(record)

    def place(self, i: int) -> str:
        return f"{self.name}, {self.unit} {self.numbers[i] if self.numbers else i + 1}"

    @functools.cached_property
    def columns(self) -> list[str]:
        """All that any row has."""
        names = self.features or itertools.chain.from_iterable(self.each(tuple))
        return list(dict.fromkeys(names))

    def each(self, function: Callable[[Record], Any]) -> Iterator[Any]:
        """A function's result for every row. An error says which row it is about."""
        for i in range(len(self)):
            try:
                yield function(self[i])
            except (json.JSONDecodeError, RecursionError) as error:
                raise UserError(f"{self.place(i)}: it is not one JSON object ({error})") from None
            except (UserError, ValueError, TypeError, AttributeError, LookupError) as error:
                cause = f"it has no {error}" if isinstance(error, KeyError) else error
                raise UserError(f"{self.place(i)}: {cause}") from None


def uncased(row: Record) -> Record:
    return dict(zip(uncased_names(tuple(row)), row.values(), strict=True))


@functools.lru_cache(maxsize=64)
def uncased_names(names: tuple[str, ...]) -> list[str]:
    """Two that would clash stay as they are."""
    lower = [str(name).strip().lower() for name in names]
    return [new if lower.count(new) == 1 else old for old, new in zip(names, lower, strict=True)]


def read_table(*paths: Path, encoding: str = "", named: Sequence[str] = ()) -> Table:
    """One file, or the shards of a Parquet table. A header may have the `named` columns."""
    path = paths[0]
    if path.suffix.lower() == ".parquet":
        return read_parquet(paths)
    content = path.read_bytes()
    try:  # Unicode names its own form in its first bytes. A code page cannot, so the user must
        lines = list(io.TextIOWrapper(io.BytesIO(content), encoding or json.detect_encoding(content)))
    except (UnicodeError, LookupError):
        raise UserError(
            f"{path} is not text in {encoding or 'Unicode'}; save it as UTF-8, or name its code "
            "page, as --task-option encoding=cp1252 does for Windows-1252"
        ) from None
    del content  # it may be large
    if lines and lines[0].startswith("```"):  # it was copied with its code fence
        lines = ["\n" if line.strip() == "```" else line for line in ["\n", *lines[1:]]]
    read = read_sheet if path.suffix.lower() in (".csv", ".tsv", ".txt") else read_json
    return read(path, lines, {*FAMILIAR.split(), *named})


def read_json(path: Path, lines: list[str], familiar: set[str]) -> Table:
    """JSON Lines, or a list. The contents tell which, and not the file's name."""
    numbers = [number for number, line in enumerate(lines, start=1) if line.strip()]
    rows = [lines[number - 1] for number in numbers]
    if not rows or (len(rows) > 1 and re.fullmatch(r"\s*\{.*\},?\s*", rows[0])):
        return Table(str(path), path.parent, rows, json.loads, "line", numbers)
    try:
        document = json.loads("".join(lines))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None
    match document:
        case dict() if any(k in familiar and type(x) is not dict for k, x in uncased(document).items()):
            return Table(str(path), path.parent, [document], unit="line")  # JSON Lines of one row
        case list(items) | {"data": [dict(), *_] as items}:
            return Table(str(path), path.parent, items, unit="item")
    raise UserError(f'{path} must be JSON Lines or a list of rows; in pandas, use orient="records"')


def read_sheet(path: Path, lines: list[str], familiar: set[str]) -> Table:
    """What a spreadsheet saves. Its header is the first top line with the most familiar names."""

    def cells_of(lines: list[str], delimiter: str, strict: bool = False) -> Any:
        return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)

    def merit(above: int, delimiter: str) -> tuple[int, ...]:
        names = [name.strip().lower() for name in next(cells_of([lines[above]], delimiter))]
        return any(names), len(familiar.intersection(names)), -above, len(names)

    csv.field_size_limit(2**30)
    lines = lines or ["\n"]
    candidates = itertools.product(range(len(lines[:50])), ",;\t")
    above, delimiter = max(candidates, key=lambda candidate: merit(*candidate))
    header = [name.strip() for name in next(cells_of([lines[above]], delimiter))]
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise UserError(f"{path} has two columns named {twice[0]!r}")

    reader, number = cells_of(lines[above + 1 :], delimiter, strict=True), above + 2
    rows, numbers = [], []
    try:
        for cells in reader:
            if "".join(cells[len(header) :]).strip():
                cause = f"it has more cells than the header {header}; quote any {delimiter!r}"
                raise UserError(f"{path}, line {number}: {cause}")
            if "".join(cells).strip():
                rows.append(tuple(cells))
                numbers.append(number)
            number = above + 2 + reader.line_num
    except csv.Error:
        raise UserError(f"{path}, line {number}: a cell opens a quote, and is not closed") from None

    def record(cells: tuple[str, ...]) -> Record:
        pairs = zip(header, cells, strict=False)
        return {name: cell_of(name, text.strip()) for name, text in pairs if name}

    return Table(str(path), path.parent, rows, record, "line", numbers, delimiter)


def cell_of(column: str, text: str) -> Any:
    """A cell is a text, but for a list that JSON, pandas or NumPy has spelt out."""
    if not (text.startswith("[") and column.lower() in LISTS.split()):
        return text
    spelt = LISTED.sub(lambda value: value[1] + "," * bool(value[2]), text)
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            items = parse(spelt)
            if column.lower() != "prompt" or all(isinstance(item, dict) for item in items):
                return items
    return text


@contextlib.contextmanager
def library(name: object) -> Iterator[Any]:
    datasets = require("datasets", "dataset")
    datasets.disable_progress_bars()
    try:
        yield datasets
    except Exception as error:  # its errors have no common class
        cause = str(error.__cause__ or error) or "it is empty"
        raise UserError(f"cannot read {name}: {cause}") from None


def read_parquet(paths: Sequence[Path]) -> Table:
    """The library knows a cached file by its `mtime`, which a copy can keep. None keeps `ctime`."""
    with library(paths[0]) as datasets:
        version = hashlib.sha256(repr([path.stat().st_ctime_ns for path in paths]).encode())
        cache = Path(datasets.config.HF_DATASETS_CACHE, f"gtr-turbo-{version.hexdigest()[:16]}")
        files = [glob.escape(str(path.absolute())) for path in paths]
        dataset = datasets.load_dataset("parquet", data_files=files, cache_dir=str(cache))["train"]
    return from_dataset(dataset, str(paths[0]), paths[0].parent)


def from_dataset(dataset: Any, name: str, folder: Path) -> Table:
    """Rows are taken straight from Arrow, which is quick, and leaves pictures as bytes."""
    kinds, columns = dataset.features, {c: dataset.data.column(c) for c in dataset.column_names}
    encoded = [column for column in columns if "Json(" in repr(kinds[column])]

    def record(i: int) -> Record:
        row = {column: values[i].as_py() for column, values in columns.items()}
        return row | {column: kinds.decode_column([row[column]], column)[0] for column in encoded}

    return Table(name, folder, range(len(dataset)), record, features=uncased(kinds))
