"""Your own problems: a file of questions, and a reward for each reply. An episode is one turn, or with tools a
conversation that ends at the first reply with no call.

    python train.py --task dataset --data train.parquet --eval-data test.parquet
    python train.py --task dataset --data train.parquet --task-option reward=my_reward.py:score
    python train.py --task dataset --data train.parquet --task-option tools=my_tools.py:add,search

docs/tasks.md lists the files and columns that it reads.
"""

import functools
from typing import Any

from .common.files import load_picture
from .common.task import Observation, Span, Step, Task, UserError
from .data.answers import final_answer
from .data.problems import Problems
from .data.rewards import Reward, functions_in
from .data.tables import Table, split_of
from .data.tools import RESULT_LENGTH, Tools

SYSTEM = "Work the problem out step by step, and end with your final answer in \\boxed{}."
SYSTEM_FOR_CHOICES = "Work the problem out step by step, and end with the letter of your choice in \\boxed{}."


@functools.cache
def load(data: str, split: str, needs_answers: bool, answer_is: str, **columns: str) -> Problems:
    """Once a process, however many envs there are."""
    return Problems(Table(data, split, ",".join(columns.values()).split(",")), columns, needs_answers, answer_is)


class Dataset(Task):
    recipe = {
        "algo": "grpo", "sft_steps": 0, "iterations": 100, "episodes": 256, "max_new_tokens": 512, "lora_rank": 32,
        "eval_episodes": 500, "eval_every": 10, "eval_temperature": 0.0, "opd": {"episodes": 64},
    }  # fmt: skip
    nano_recipe = {"lora_rank": 0}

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
        choices: str = "",
        context: str = "",
        answer_is: str = "",  # letter, index, number or text: how answers name their choices, if that is not plain
        tools: str = "",  # path/to/file.py:first,second
        turns: int = 8,  # with tools: the most replies, of which the last must be the answer
        result_length: int = RESULT_LENGTH,  # in characters
    ) -> None:
        if not data:
            raise UserError("the task dataset needs --data: a file, a folder or a name on the hub")
        if tools and turns < 2:
            raise UserError(f"the option turns={turns} must leave room for a call and an answer")
        self.reward = Reward(reward, success)
        self.system = ("" if reward else SYSTEM) if system is None else system
        columns = {"question": question, "answer": answer, "pictures": pictures, "choices": choices, "context": context}
        self.rows = load(data, split_of(data, split, train), not reward, answer_is, **columns)
        self.problems, self.unread, self.remark = len(self.rows), list(self.rows.unused), self.rows.reading.remark
        self.tools = Tools(self, list(functions_in("tools", tools).values()), result_length) if tools else None
        self.max_turns = turns if tools else 1

    def identities(self) -> list[str]:
        return self.rows.identities

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Observation, dict]:
        self.index = self.problem(seed, options)
        self.posed = self.rows[self.index]
        try:
            pictures = [load_picture(source) for source in self.posed.pictures]
        except UserError as error:  # one that is damaged past its header loses its episodes, and not the run
            raise OSError(f"{self.rows.table.place(self.index)}: {error}") from None
        system = self.posed.system or (SYSTEM_FOR_CHOICES if self.posed.choices and self.system == SYSTEM else "")
        return Observation.marked(self.posed.prompt, pictures, system), {}

    def parse(self, reply: str) -> tuple[str | None, Span]:
        """The action is the whole reply, which a reward function may read. The thought is all before the answer."""
        return (reply if reply.strip() else None), (0, final_answer(reply)[1])

    def judge(self, reply: str) -> dict[str, bool]:
        return {} if self.reward.functions else {"answer_marked": final_answer(reply)[1] < len(reply)}

    def step(self, action: str | None) -> Step:
        row, earlier = self.rows.table[self.index], self.tools.messages if self.tools else []
        reward, info = self.reward(action or "", row, self.posed.answers, self.posed.prompt, earlier)
        return Observation(""), reward, True, False, info

    def has_expert(self) -> bool:
        return bool(self.rows[0].answers)

    def demonstrate(self) -> str | None:
        """The bare answer. It lets play.py check a reward, but teaches no reasoning, so there is no warm start."""
        return f"\\boxed{{{self.posed.answers[0]}}}" if self.posed.answers else None
