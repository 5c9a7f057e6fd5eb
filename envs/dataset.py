"""Your own problems: a file of questions, and a reward for each reply. An episode is one turn.

    python train.py --task dataset --data train.parquet --eval-data test.parquet
    python train.py --task dataset --data train.parquet --task-option reward=my_reward.py:score

docs/tasks.md lists the files and columns that it reads.
"""

import base64
import contextlib
import functools
import glob
import io
import json
import math
import numbers
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from . import imported
from .common.answers import final_answer, matches
from .common.demos import messages_of
from .common.files import listed, load_csv, load_picture, load_records, opened
from .common.task import MARK, Observation, Span, Step, Task, UserError, require

Record = dict[str, Any]
COLUMNS = {  # as EasyR1, verl, TRL, GSM8K and FlashRAG name them. The first that a file has is taken
    "question": ["problem", "prompt", "question"],
    "answer": ["answer", "reward_model.ground_truth", "golden_answers", "solution"],
    "pictures": ["images", "image", "picture", "pictures", "image_path", "image_paths", "img"],
}
TEXTS = (".jsonl", ".json", ".csv")
SYSTEM = "Work the problem out step by step, and end with your final answer in \\boxed{}."
TOTALS = ["reward", "overall", "score"]  # the names under which a dict of scores may give the reward itself


# Reading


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


class Problem(NamedTuple):
    system: str
    question: str  # with a MARK where each picture goes
    pictures: list[Path | io.BytesIO]
    answers: list[str]  # any of them is right


class Problems:
    """A table, read as problems. All its rows are checked here, so that a bad one shows before any long work."""

    def __init__(self, table: Table, question: str, answer: str, pictures: str, needs_answers: bool) -> None:
        self.table, self.named = table, {"question": question, "answer": answer, "pictures": pictures}
        self.needed = ["question", "answer"] if needs_answers else ["question"]
        if not len(table):
            raise UserError(f"{table.name} holds no problems")
        for i in range(len(table)):
            with table.naming(i):
                for picture in self[i].pictures:
                    with opened(picture):  # it reads only the header
                        pass

    def value(self, row: Record, what: str) -> Any:
        columns = [self.named[what]] if self.named[what] else COLUMNS[what]
        values = [value for column in columns for value in field(row, column)]
        if not values and (what in self.needed or self.named[what]):
            raise UserError(
                f"it has no {what} under {' or '.join(columns)}. Its columns are: {', '.join(map(repr, row))}. "
                f"Name one with --task-option {what}=COLUMN"
            )
        return next(filter(None, values), None) if what == "pictures" else next(iter(values), None)

    def source(self, picture: Any) -> Path | io.BytesIO:
        """Where a picture is: at a path, relative to the data, or embedded as bytes or in base64."""
        if isinstance(picture, dict):
            content = picture.get("bytes")
            picture = (base64.b64decode(content) if isinstance(content, str) else content) or picture.get("path")
        if not isinstance(picture, str | bytes):
            raise UserError(f"{picture!r:.60} is neither a picture's path nor its bytes")
        return self.table.folder / picture if isinstance(picture, str) else io.BytesIO(picture)

    def __getitem__(self, i: int) -> Problem:
        row = self.table[i]
        system, question = "", self.value(row, "question")
        if isinstance(question, list):
            system, texts = messages_of(question)
            if len(texts) != 1:
                raise UserError("its prompt must be one user message, after any system message")
            question = texts[0]
        if not (isinstance(question, str) and question.strip()):
            raise UserError(f"its question must be a text or a list of messages, not {question!r:.60}")

        pictures = [self.source(picture) for picture in listed(self.value(row, "pictures"))]
        if question.count(MARK) not in (0, len(pictures)):
            raise UserError(f"it has {question.count(MARK)} {MARK}, but {len(pictures)} pictures")

        given = self.value(row, "answer")
        answers = [
            final_answer(str(a))[0] for a in listed(given) if isinstance(a, str | numbers.Number) and not is_nan(a)
        ]
        if "answer" in self.needed and not (answers and all(answers) and len(answers) == len(listed(given))):
            raise UserError(f"its answer must be a text, a number or a list of those, not {given!r:.60}")
        return Problem(system, question, pictures, answers)


@functools.cache
def load(data: str, split: str, train: bool, columns: tuple[str, str, str], needs_answers: bool) -> Problems:
    """Once a process, however many envs there are."""
    if not data:
        raise UserError("the task dataset needs --data: a file, a folder or a name on the hub")
    return Problems(Table(data, split, train), *columns, needs_answers)


# The task


@functools.cache
def reward_function(name: str) -> Callable[[str, Record], Any]:
    source, _, attribute = name.rpartition(":")
    if not source.endswith(".py"):
        raise UserError(f"the option reward={name} must be path/to/file.py:function")
    if not callable(function := imported(source).get(attribute)):
        raise UserError(f"{source} has no function named {attribute}")
    return function


class Dataset(Task):
    max_turns = 1
    recipe = {
        "algo": "grpo", "sft_steps": 0, "iterations": 100, "episodes": 256, "max_new_tokens": 512, "lora_rank": 32,
        "eval_episodes": 500, "eval_every": 10, "eval_temperature": 0.0, "opd": {"episodes": 64},
    }  # fmt: skip

    def __init__(
        self,
        train: bool = False,
        data: str = "",
        split: str = "",
        reward: str = "",  # path/to/file.py:function, of the reply and the row
        system: str | None = None,  # for rows that have none. By default, the default reward asks for a boxed answer
        question: str = "",  # the names of columns
        answer: str = "",
        pictures: str = "",
    ) -> None:
        self.reward = reward_function(reward) if reward else None
        self.system = ("" if reward else SYSTEM) if system is None else system
        self.rows = load(data, split, train, (question, answer, pictures), not reward)
        self.problems, self.split = len(self.rows.table), self.rows.table.split

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Observation, dict]:
        self.index = self.problem(seed, options)
        self.posed = self.rows[self.index]
        try:
            pictures = [load_picture(source) for source in self.posed.pictures]
        except UserError as error:  # one that is damaged past its header loses its episodes, and not the run
            raise OSError(f"row {self.index + 1}: {error}") from None
        return Observation.marked(self.posed.question, pictures, self.posed.system), {}

    def parse(self, reply: str) -> tuple[str | None, Span]:
        """The action is the whole reply, which a reward function may read. The thought is all before the answer."""
        return (reply if reply.strip() else None), (0, final_answer(reply)[1])

    def judge(self, reply: str) -> dict[str, bool]:
        return {} if self.reward else {"answer_marked": final_answer(reply)[1] < len(reply)}

    def step(self, action: str | None) -> Step:
        if self.reward:
            result = self.reward(action or "", self.rows.table[self.index])
        else:
            result = any(matches(action or "", gold) for gold in self.posed.answers)

        scores = result if isinstance(result, dict) else {"reward": result}
        if not scores or not all(hasattr(score, "__float__") for score in scores.values()):
            raise UserError(f"the reward function must return a number or a dict of numbers, not {result!r:.100}")
        reward = float(next((scores[name] for name in TOTALS if name in scores), sum(map(float, scores.values()))))
        success = scores.get("success", scores.get("accuracy", reward >= 1))
        info = {"success": success, "scores": result if isinstance(result, dict) else {}}
        return Observation(""), reward, True, False, info

    def has_expert(self) -> bool:
        return bool(self.rows[0].answers)

    def demonstrate(self) -> str | None:
        """The bare answer. It lets play.py check a reward, but teaches no reasoning, so there is no warm start."""
        return f"\\boxed{{{self.posed.answers[0]}}}" if self.posed.answers else None
