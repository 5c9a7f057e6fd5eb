"""Your own problems: a file of questions, and a reward for each reply. An episode is one turn.

    python train.py --task dataset --data train.parquet --eval-data test.parquet
    python train.py --task dataset --data train.parquet --task-option reward=my_reward.py:score

docs/tasks.md lists the files and columns that it reads.
"""

import base64
import functools
import io
import numbers
from pathlib import Path
from typing import Any, NamedTuple

from .common.answers import final_answer
from .common.demos import messages_of
from .common.files import listed, load_picture, opened
from .common.rewards import Reward
from .common.tables import Record, Table, field, is_nan
from .common.task import MARK, Observation, Span, Step, Task, UserError

COLUMNS = {  # as EasyR1, verl, TRL, GSM8K and FlashRAG name them. The first that a file has is taken
    "question": ["problem", "prompt", "question"],
    "answer": ["answer", "reward_model.ground_truth", "golden_answers", "solution"],
    "pictures": ["images", "image", "picture", "pictures", "image_path", "image_paths", "img"],
}
SYSTEM = "Work the problem out step by step, and end with your final answer in \\boxed{}."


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
        reward: str = "",  # path/to/file.py:function, or file.py:first,second
        success: str = "",  # which of their scores means that the answer is right, if that is not plain
        system: str | None = None,  # for rows that have none. By default, the default reward asks for a boxed answer
        question: str = "",  # the names of columns
        answer: str = "",
        pictures: str = "",
    ) -> None:
        self.reward = Reward(reward, success)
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
        return {} if self.reward.functions else {"answer_marked": final_answer(reply)[1] < len(reply)}

    def step(self, action: str | None) -> Step:
        reward, info = self.reward(action or "", self.rows.table[self.index], self.posed.answers, self.posed.question)
        return Observation(""), reward, True, False, info

    def has_expert(self) -> bool:
        return bool(self.rows[0].answers)

    def demonstrate(self) -> str | None:
        """The bare answer. It lets play.py check a reward, but teaches no reasoning, so there is no warm start."""
        return f"\\boxed{{{self.posed.answers[0]}}}" if self.posed.answers else None
