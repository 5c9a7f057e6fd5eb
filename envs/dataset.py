"""Your own problems: a file of questions, and a reward for each reply.

An episode is one turn, or with tools a conversation that ends at the first reply with no call.

    python train.py --task dataset --data train.parquet --eval-data test.parquet
    python train.py --task dataset --data train.parquet --task-option reward=my_reward.py:score
    python train.py --task dataset --data train.parquet --task-option tools=my_tools.py:add,search
"""

import math
import re

from .common.files import load_picture
from .common.task import Observation, Options, Span, Start, Step, Task, UserError
from .data.answers import final_answer, matches
from .data.problems import problems_of
from .data.rewards import reward_of
from .data.splits import open_split
from .data.tools import RESULT_LENGTH, Tools, functions_in

SYSTEM = "Work the problem out step by step, and end with your final answer in \\boxed{}."
SYSTEM_FOR_CHOICES = "Work the problem out step by step, and end with the letter of your choice in \\boxed{}."
# How the text of a chat template ends: by opening the assistant's turn.
TEMPLATED = r"(?s)(\|>assistant|<.assistant.>|<start_of_turn>model|\[/INST\]|\nassistant:).{0,80}\Z"


class Dataset(Task):
    recipe = {
        "algo": "grpo", "sft_steps": 0, "iterations": 100, "episodes": 256, "max_new_tokens": 512, "lora_rank": 32,
        "eval_episodes": 500, "eval_every": 10, "eval_temperature": 0.0, "opd": {"episodes": 64},
    }  # fmt: skip
    nano_recipe = {"lora_rank": 0}
    reading_options = (
        *("encoding", "ignore", "question", "answer", "pictures", "choices", "context", "answer_is"),
        *("retemplate", "completions", "total", "success", "solved"),
    )

    def __init__(
        self,
        train: bool = False,
        data: str = "",
        split: str = "",
        system: str | None = None,  # for rows that have none. By default it asks for a boxed answer
        # How the file is read
        encoding: str = "",  # a code page, if it is not Unicode
        ignore: str = "",  # columns and files to pass over
        question: str = "",  # these five name columns
        answer: str = "",
        pictures: str = "",
        choices: str = "",
        context: str = "",
        answer_is: str = "",  # letter, index, number or text: how answers name their choices
        retemplate: bool = False,  # take a prompt that a chat template wrote as any other text
        # The reward
        reward: str = "",  # path/to/file.py:function, or file.py:first,second
        completions: str = "",  # "messages" gives TRL's functions those, whatever the prompt is
        total: str = "",  # the keys of a dict of scores that add up to the reward
        success: str = "",  # the score that tells whether the answer is right
        solved: float = math.nan,  # and the least that it then is
        # Tools
        tools: str = "",  # path/to/file.py:first,second
        turns: int = 8,  # the most replies, of which the last must be the answer
        result_length: int = RESULT_LENGTH,  # in characters
    ) -> None:
        if not data:
            raise UserError("the task dataset needs --data: a file, a folder or a name on the hub")
        if tools and turns < 2:
            raise UserError(f"the option turns={turns} must leave room for a call and an answer")
        if completions not in ("", "messages"):
            raise UserError(f"the option completions={completions} can only be messages")

        named = {"question": question, "answer": answer, "pictures": pictures, "choices": choices, "context": context}
        table = open_split(data, split, train, encoding, ignore, ",".join(named.values()))
        self.rows = problems_of(table, not reward, answer_is, ignore, **named)
        if re.search(TEMPLATED, self.rows[0].question, re.IGNORECASE) and not retemplate:
            advice = "give the plain question, or --task-option retemplate=true to template it twice"
            raise UserError(f"{table.place(0)}: a chat template has already written its prompt; {advice}")
        self.problems, self.unread, self.remark = len(self.rows), self.rows.schema.unused, self.rows.remark

        self.system = ("" if reward else SYSTEM) if system is None else system
        told = total, success, solved, bool(completions)
        self.reward = reward_of(reward, self.rows, *told) if reward else None
        self.tools = Tools(self, list(functions_in("tools", tools).values()), result_length) if tools else None
        self.max_turns = turns if tools else 1

    def identities(self) -> list[str]:
        return self.rows.identities

    def reset(self, *, seed: int | None = None, options: Options = None) -> Start:
        self.index = self.problem(seed, options)
        self.posed = posed = self.rows[self.index]
        pictures = [load_picture(source, OSError) for source in posed.pictures]
        system = posed.system or (SYSTEM_FOR_CHOICES if posed.choices and self.system == SYSTEM else "")
        first = Observation.marked(posed.prompt, pictures, system)
        first.prefill = posed.prefill
        return first, {}

    def parse(self, reply: str) -> tuple[str | None, Span]:
        """The action is the whole reply. The thought is all before the answer."""
        return (reply if reply.strip() else None), (0, final_answer(reply)[1])

    def judge(self, reply: str) -> dict[str, bool]:
        return {} if self.reward else {"answer_marked": final_answer(reply)[1] < len(reply)}

    def step(self, action: str | None) -> Step:
        reply, posed = action or "", self.posed
        if self.reward:
            reward, info = self.reward(self.index, reply, self.tools)
            return Observation(""), reward, True, False, info
        is_first = not (self.tools and self.tools.messages)
        self.said = posed.prefill + reply if reply and is_first else reply
        right = any(matches(self.said, gold, posed.prompt) for gold in posed.answers)
        return Observation(""), float(right), True, False, {"success": right}

    def explain(self) -> list[str]:
        if self.reward:
            return self.reward.explain()
        answer = f"{final_answer(self.said)[0]!r:.100}"
        return [f"the reply's answer is {answer}, and success is one of {self.posed.answers}"]

    def has_expert(self) -> bool:
        return bool(self.rows[0].answers)

    def demonstrate(self) -> str | None:
        """The bare answer. It lets play.py check a reward, but teaches no reasoning."""
        return f"\\boxed{{{self.posed.answers[0]}}}" if self.posed.answers else None
