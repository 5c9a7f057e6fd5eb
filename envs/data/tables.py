"""The one reader of a user's rows: problems, passages, products and demonstrations.

A text file is read here, value for value, since the libraries' readers turn "007" into 7 and a date into a time.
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
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ..common.task import UserError, require

Record = dict[str, Any]
Result = TypeVar("Result")

SHEETS = (".csv", ".tsv")
SUFFIXES = (".jsonl", ".json", *SHEETS, ".parquet")
EVALUATION_SPLITS = ["test", "validation", "dev", "val", "valid", "eval"]

# Columns that tell a header from a title, and one row from an object that wraps many.
FAMILIAR = {"problem", "prompt", "question", "instruction", "messages", "conversations", "answer", "text", "contents"}
# Columns whose cells, in a spreadsheet, may spell out a list.
LISTS = {"choices", "options", "images", "pictures", "golden_answers", "answers", "prompt", "messages", "conversations"}
# A value in a list, and any space that NumPy has put after it in place of a comma.
LISTED = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[\d.}])(\s+(?=['"{\d-]))?""")


class Table:
    """Rows, each of which knows its place in its file."""

    class_labels: frozenset[str] = frozenset()  # the columns whose type says that they are indices from 0

    def __init__(self, data: str, split: str = "", columns: Iterable[str] = ()) -> None:
        """Read one of the data's `splits`. `columns` are names that the user has given, beside the familiar ones."""
        source, familiar = splits(data)[split], FAMILIAR | {name.lower() for name in columns}
        self.name = str(source) if isinstance(source, Path) else data
        self.folder = source.parent if isinstance(source, Path) else Path(data)  # where its pictures' paths start
        self.delimiter, self.unit = "", "row"
        self.rows: Any  # as they are kept. `parse` makes a record of one
        self.parse: Callable[[Any], Any] = lambda row: row
        self.numbers: Sequence[int] = ()  # of their lines, if they are lines

        if not isinstance(source, Path):
            self.rows = OnDisk(source)
        elif source.suffix.lower() == ".parquet":
            self.rows = OnDisk(by_library(source, "parquet", data_files=glob.escape(str(source.absolute())))["train"])
        elif source.suffix.lower() in (*SHEETS, ".txt"):
            self.read_sheet(lines_of(source), familiar)
        else:
            self.read_json(lines_of(source), familiar)
        if isinstance(self.rows, OnDisk):
            kinds = self.rows.rest.features
            self.class_labels = frozenset(name.lower() for name in kinds if repr(kinds[name]).startswith("ClassLabel("))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, i: int) -> Record:
        return self.parse(self.rows[i])

    def place(self, i: int) -> str:
        return f"{self.name}, line {self.numbers[i]}" if self.numbers else f"{self.name}, {self.unit} {i + 1}"

    def each(self, function: Callable[[Record], Result]) -> Iterator[Result]:
        """A function's result for every row. An error says which row it is about."""
        for i, row in enumerate(self.rows):
            try:
                if not isinstance(record := self.parse(row), dict):
                    raise UserError("it is not one JSON object")
                yield function(record)
            except (json.JSONDecodeError, RecursionError) as error:
                cause = getattr(error, "msg", error)
                raise UserError(f"{self.place(i)}: it is not one JSON object ({cause})") from None
            except KeyError as error:
                raise UserError(f"{self.place(i)}: it has no {error}") from None
            except (UserError, ValueError, TypeError, AttributeError, IndexError) as error:
                raise UserError(f"{self.place(i)}: {error}") from None

    def read_json(self, lines: list[str], familiar: set[str]) -> None:
        """JSON Lines, or one document. The contents tell which, and not the file's name."""
        numbers = [number for number, line in enumerate(lines, start=1) if line.strip()]
        first = lines[numbers[0] - 1].strip() if numbers else ""
        if first.startswith("{") and first.rstrip(",").endswith("}") and len(numbers) > 1:
            self.rows, self.numbers, self.parse = [lines[number - 1] for number in numbers], numbers, json.loads
            return
        try:
            self.rows, self.unit = rows_in(json.loads("".join(lines)) if first else [], familiar), "item"
        except (ValueError, RecursionError) as error:
            raise UserError(f"{self.name} is not valid JSON: {error}") from None
        if len(self.rows) == len(numbers) == 1 and first.startswith("{"):
            self.numbers = numbers

    def read_sheet(self, lines: list[str], familiar: set[str]) -> None:
        """What a spreadsheet saves. Empty rows, and all above the header, are no data."""
        csv.field_size_limit(2**30)
        self.delimiter, above, header = header_of(lines, familiar)
        if twice := [name for name in header if name and header.count(name) > 1]:
            raise UserError(f"{self.name} has two columns named {twice[0]!r}")

        reader = csv.reader(lines[above + 1 :], delimiter=self.delimiter, skipinitialspace=True, strict=True)
        rows, numbers, number = [], [], above + 2
        try:
            for cells in reader:
                if "".join(cells[len(header) :]).strip():
                    advice = f"put quotes around a cell that holds {self.delimiter!r}"
                    raise UserError(f"{self.name}, line {number}: it has more cells than the header {header}; {advice}")
                if "".join(cells).strip():
                    rows.append(tuple(cells))
                    numbers.append(number)
                number = above + 2 + reader.line_num
        except csv.Error as error:
            cause = f"a cell opens a quote, and does not end by closing it ({error})"
            raise UserError(f"{self.name}, line {number}: {cause}") from None
        self.rows, self.numbers = rows, numbers
        self.parse = functools.partial(record_of, header)


# Text files


def lines_of(path: Path) -> list[str]:
    import chardet  # it is slow to import, and most commands read no table

    content, era = path.read_bytes(), chardet.EncodingEra.MODERN_WEB
    found = chardet.detect(content, encoding_era=era, prefer_superset=True, max_bytes=len(content) + 1)
    try:
        lines = list(io.TextIOWrapper(io.BytesIO(content), found["encoding"] or "utf-8"))
    except UnicodeError:
        raise UserError(f"{path} is not text; save it as UTF-8, in one of the forms {', '.join(SUFFIXES)}") from None
    if lines and lines[0].startswith("```"):  # it was copied with its code fence
        lines = ["\n", *io.StringIO("".join(lines[1:]).rstrip().removesuffix("```"))]
    return lines


def header_of(lines: list[str], familiar: set[str]) -> tuple[str, int, list[str]]:
    """A sheet's delimiter, how many lines stand above its header, and the header's names.

    The header is the first of the top lines to have the most familiar names.
    """
    best, merit = (",", 0, list[str]()), (-1, 0, 0)
    for (above, line), delimiter in itertools.product(enumerate(lines[:50]), ",;\t"):
        names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
        its_merit = (len(familiar & {name.lower() for name in names}), -above, len(names))
        if any(names) and its_merit > merit:
            best, merit = (delimiter, above, names), its_merit
    return best


def record_of(header: list[str], cells: tuple[str, ...]) -> Record:
    return {name: cell_of(name, text) for name, text in zip(header, cells, strict=False) if name}


def cell_of(column: str, text: str) -> Any:
    """A cell is a text, but for a list that JSON, pandas or NumPy has spelt out in a column of lists."""
    text = text.strip()
    if text.startswith("[") and column.lower() in LISTS:
        spelt = LISTED.sub(lambda value: value[1] + "," * bool(value[2]), text)
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
                items = parse(spelt)
                if column.lower() != "prompt" or all(isinstance(item, dict) for item in items):
                    return items
    return text


def rows_in(document: Any, familiar: set[str]) -> list[Any]:
    """The rows of a JSON document: a list, what pandas' `to_json` writes, an object around a list, or one row."""
    match document:
        case list():
            return document
        case {"columns": list(columns), "data": list(rows)} if all(isinstance(row, list) for row in rows):
            return [dict(zip(columns, row, strict=True)) for row in rows]
        case dict() if document and all(isinstance(value, dict) for value in document.values()):
            if not (familiar & uncased(document).keys()):
                return list(document.values())
            labels = dict.fromkeys(itertools.chain(*document.values()))
            return [{name: column.get(label) for name, column in document.items()} for label in labels]
        case dict() if not (familiar & uncased(document).keys()):
            lists = [value for value in document.values() if isinstance(value, list) and value]
            wrapped = [value for value in lists if isinstance(value[0], dict)]
            return wrapped[0] if len(wrapped) == 1 else [document]
    return [document]


# Splits


@functools.cache
def splits(data: str) -> dict[str, Any]:
    """The files or data sets that --data stands for, by split. What has no splits is under the empty name."""
    path = Path(data)
    if path.is_file():
        return {"": path}
    name, _, subset = data.partition(":")  # such as openai/gsm8k:main
    if (path.suffix.lower() in SUFFIXES or path.is_absolute()) and not (path.is_dir() or Path(name).is_dir()):
        raise UserError(f"the file {path} does not exist")
    files = [file for file in sorted(path.glob("[!.]*")) if file.suffix.lower() in SUFFIXES]

    if any(file.name in ("state.json", "dataset_dict.json") for file in files):
        with library(path) as datasets:
            saved = datasets.load_from_disk(path)
        return dict(saved) if isinstance(saved, dict) else {"": saved}

    # Each file is a split, and so is each subfolder in the form of Hugging Face's ImageFolder.
    named = {file.stem.lower(): file for file in files}
    named |= {file.parent.name: file for file in sorted(path.glob("*/metadata.*")) if file.suffix.lower() in SUFFIXES}
    if named and all(file.stem == "metadata" for file in path.rglob("*.parquet")):
        return named if len(named) > 1 else {"": named.popitem()[1]}
    return dict(by_library(Path(name), name, name=subset or None))


def split_of(data: str, asked: str, train: bool) -> str:
    """The split to play: the one asked for, or else `train`. Evaluation prefers one that is meant for it."""
    names = list(splits(data))
    wanted = [asked] if asked else ["train", ""] if train else [*EVALUATION_SPLITS, "train", ""]
    for name, choice in itertools.product(wanted, names):
        if name.lower() == choice.lower():
            return choice
    raise UserError(f"{data} has no split {wanted[0]!r}; its splits are: {', '.join(names) or 'none'}")


# What `datasets` reads


@contextlib.contextmanager
def library(path: Path) -> Iterator[Any]:
    datasets = require("datasets", "dataset")
    datasets.disable_progress_bars()
    try:
        yield datasets
    except Exception as error:  # its errors have no common class
        raise UserError(f"cannot read {path}: {str(error.__cause__ or error) or 'it is empty'}") from None


def by_library(path: Path, source: str, **options: Any) -> Any:
    """The library knows a cached file by the time of its last write, which a copy can keep. No copy keeps `ctime`."""
    with library(path) as datasets:
        if path.exists():
            stamps = [
                file.stat().st_ctime_ns for file in ([path] if path.is_file() else sorted(path.rglob("*.parquet")))
            ]
            version = hashlib.sha256(repr(stamps).encode()).hexdigest()[:16]
            options["cache_dir"] = str(Path(datasets.config.HF_DATASETS_CACHE, f"gtr-turbo-{version}"))
        return datasets.load_dataset(source, **options)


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
        batches = (zip(*batch.values(), strict=True) for batch in self.rest.iter(batch_size=256))
        for i, values in enumerate(itertools.chain.from_iterable(batches)):
            yield dict(zip(self.rest.column_names, values, strict=True)) | self.pictures_at(i)

    def pictures_at(self, i: int) -> Record:
        return {name: column[i].as_py() for name, column in self.pictures.items()}


# Columns


def uncased(row: Record) -> Record:
    """A row whose columns are named in lower case, without spaces around. Two that would clash keep their names."""
    return dict(zip(uncased_names(tuple(row)), row.values(), strict=True))


@functools.lru_cache(maxsize=64)
def uncased_names(names: tuple[str, ...]) -> list[str]:
    lower = [str(name).strip().lower() for name in names]
    return [new if lower.count(new) == 1 else old for old, new in zip(names, lower, strict=True)]
