"""A user's reward functions: what they are given, and what their results mean.

A function's arguments are bound by their names. One that names an argument in BATCHED gets lists,
of one item, and returns a list.
"""

import copy
import functools
import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Any, NamedTuple

from ..common.files import listed, load_picture
from ..common.task import UserError
from .cells import is_picture, sources
from .problems import Problem, Problems
from .schema import cell
from .tables import Record
from .tools import awaited, functions_in

Scores = dict[str, float | None]  # None: it does not apply to this reply
TOTALS = ["score", "overall", "reward"]  # a dict's reward, as verl, EasyR1 and we name it
SUCCESSES = ["success", "accuracy", "acc"]  # and its success, as we, EasyR1 and verl do
ALWAYS = "the scores of --task-option success=NAME and total=NAME must be there for every reply"


class Attempt(NamedTuple):
    """An episode's answer to a problem."""

    reply: str  # the last one
    row: Record
    problem: Problem
    problems: Problems
    as_messages: bool  # TRL's `prompts` and `completions` are messages, and not texts
    messages: Sequence[Record] = ()  # the earlier turns: calls of tools, and their results
    turns: Sequence[str] = ()  # the same, as they were written

    @property
    def ground_truth(self) -> Any:
        """verl's column as it stands, and so any list or object. Otherwise the answer, as a text."""
        given = cell(self.row, self.problems.answer_column)
        is_raw = "." in self.problems.answer_column or isinstance(given, list | dict)
        return given if is_raw else next(iter(self.problem.answers), None)

    @property
    def prompt(self) -> Any:
        """As in TRL, messages that come with pictures hold them, in blocks."""
        given = self.row.get("prompt") or self.problem.prompt
        if not isinstance(given, list):
            return [{"role": "user", "content": given}] if self.as_messages else given
        pictures = [{"type": "image", "image": load_picture(source)} for source in self.problem.pictures]
        for message in given if pictures else []:
            if isinstance(message.get("content"), str):
                own = pictures if message["role"] == "user" else []
                message["content"] = [*own, {"type": "text", "text": message["content"]}]
        return given

    @property
    def completion(self) -> Any:
        last = {"role": "assistant", "content": self.reply}
        return [*copy.deepcopy(self.messages), last] if self.as_messages else self.reply

    @property
    def extra_info(self) -> Any:
        """verl counts the prompt, each reply, and each turn of results."""
        given = self.row.get("extra_info") or {}
        return given | {"num_turns": len(self.turns) + 2} if isinstance(given, dict) else given

    def column(self, name: str) -> Any:
        """A cell as `datasets` gives it to TRL, with its pictures decoded."""
        value = self.row.get("file_name" if name == "image" and name not in self.row else name)
        is_path = isinstance(next(iter(listed(value)), None), str)
        if not is_picture(value) or (is_path and name not in ("image", "images")):
            return value
        pictures = [load_picture(source) for source in sources(value, self.problems.table.folder)]
        return pictures if isinstance(value, list) else pictures[0]


Getter = Callable[[Attempt], Any]
SINGLE: dict[str, Getter] = {
    "reply": lambda a: a.reply,
    "row": lambda a: a.row,
    # verl's
    "solution_str": lambda a: "\n".join([*a.turns, a.reply]),
    "ground_truth": lambda a: a.ground_truth,
    "data_source": lambda a: a.row.get("data_source"),
    "extra_info": lambda a: a.extra_info,
    # EasyR1's, and those of verl's examples
    "response": lambda a: a.reply,
    "predict_str": lambda a: a.reply,
    "reward_input": lambda a: {"response": a.reply, "ground_truth": a.ground_truth},
}
BATCHED: dict[str, Getter] = {
    "reward_inputs": lambda a: [SINGLE["reward_input"](a)],  # EasyR1's
    # TRL's, which may also name any column
    "prompts": lambda a: [a.prompt],
    "completions": lambda a: [a.completion],
}
LOGGERS = ["log_metric", "log_extra"]  # TRL's. They do nothing here
VERLS = ["data_source", "solution_str", "ground_truth", "extra_info"]


def arguments_of(name: str, function: Callable[..., Any], problems: Problems) -> dict[str, Getter]:
    """How to get each argument that a function takes. One that we cannot give is refused."""
    signature = inspect.signature(function)
    offered, unnamed = SINGLE, VERLS  # the second are what **kwargs gets
    if BATCHED.keys() & signature.parameters.keys():
        columns = [*problems.table.columns, *problems.table[0]]
        columns += ["image"] * ("file_name" in columns)  # an ImageFolder's
        offered = {c: functools.partial(batched_column, c) for c in columns if c not in ("prompt", "completion")}
        offered |= BATCHED | dict.fromkeys(LOGGERS, lambda a: lambda *_, **__: None)
        unnamed = [key for key in offered if key != "reward_inputs"]

    named = [key for key in offered if key in signature.parameters]
    takes_any = any(p.kind == p.VAR_KEYWORD for p in signature.parameters.values())
    getters = {key: offered[key] for key in named + unnamed * takes_any}
    try:
        signature.bind(**getters)
        if not named:
            raise TypeError("naming no argument that we know")
    except TypeError as error:
        raise UserError(
            f"the reward function {name} is {error}. It may take {', '.join(SINGLE)}; or lists: "
            f"{', '.join(BATCHED)} and the columns {', '.join(problems.table.columns)}"
        ) from None

    has_answers = problems.answer_column or problems[0].answers or "answer" in problems.schema.named
    if {"ground_truth", "reward_input", "reward_inputs"} & set(named) and not has_answers:
        raise UserError(f"{name} takes the ground_truth, but {problems.schema.lacks('answer')}")
    return getters


def batched_column(name: str, attempt: Attempt) -> list[Any]:
    return [attempt.column(name)]


def call(name: str, function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """A function's result for one reply."""
    try:
        result = awaited(function(**arguments))
    except (TypeError, AttributeError) as error:
        if isinstance(arguments.get("completions", [None])[0], str):
            error.add_note("It was given texts; for messages, give --task-option completions=messages")
        raise
    if BATCHED.keys().isdisjoint(arguments):
        return result
    if isinstance(result, Mapping) or not isinstance(result, Sized) or len(result) != 1:
        raise UserError(f"the reward function {name} must return a list of one, not {result!r:.100}")
    return result[0]  # type: ignore[index]


def is_scalar(value: Any) -> bool:
    return hasattr(value, "__float__") and not isinstance(value, str) and not getattr(value, "ndim", 0)


def scores_in(name: str, result: Any, total: list[str]) -> tuple[float | None, Scores]:
    """A function's reward, and its scores by name. What is no number in a dict is left out."""
    given = result if isinstance(result, Mapping) else {name: result}
    numbers = {key: x for key, x in given.items() if x is None or is_scalar(x)}
    scores = {key: None if x is None or math.isnan(x) else float(x) for key, x in numbers.items()}

    paid = [key for key in total if key in given] or [key for key in TOTALS if key in given][:1]
    if not scores or not scores.keys() >= set(paid):
        raise UserError(f"the reward function {name} must return a number or a dict of numbers, not {result!r:.100}")
    if not paid and len(scores) > 1:
        raise UserError(
            f"the reward function {name} returns several scores, and names no total; return it as "
            f'"score", or list those to add, as in --task-option total={",".join(scores)}'
        )
    return summed([scores[key] for key in paid or scores]), scores


def summed(parts: list[float | None]) -> float | None:
    verdicts = [part for part in parts if part is not None]
    return sum(verdicts) if verdicts else None


class Reward:
    """The sum of the functions that an option names."""

    def __init__(self, option: str, problems: Problems, total: str, success: str, solved: float) -> None:
        self.functions = functions_in("reward", option)
        self.getters = {name: arguments_of(name, f, problems) for name, f in self.functions.items()}
        self.total, self.success, self.solved = re.findall(r"[^, ][^,]*", total), success, solved
        self.success_keys: set[str] = set()  # under which results have given it so far
        self.last: list[tuple[str, dict[str, Any], Any]] = []  # each function's arguments and result

    def __call__(self, attempt: Attempt) -> tuple[float, dict[str, Any]]:
        """The reward, and the info of the last step."""
        self.last, rewards, scores = [], [], Scores()
        for name, function in self.functions.items():
            mine = attempt._replace(row=copy.deepcopy(attempt.row))  # it may change what it is given
            arguments = {key: get(mine) for key, get in self.getters[name].items()}
            self.last.append((name, arguments, result := call(name, function, arguments)))
            reward, own = scores_in(name, result, self.total)
            rewards.append(reward)
            prefix = f"{name}." if len(self.functions) > 1 and isinstance(result, Mapping) else ""
            scores |= {f"{prefix}{key}": score for key, score in own.items()}

        if (reward := summed(rewards)) is None:
            return 0.0, {"success": None, "scores": scores, "unscored": True}
        if None not in rewards:
            self.check_names(scores)
        return reward, {"success": self.success_in(scores), "scores": scores}

    def success_key(self, scores: Scores) -> str:
        """The score that we were told is success, by the option or by its name."""
        for name in [] if self.success else SUCCESSES:
            if len(keys := [key for key in scores if key.rpartition(".")[2] == name]) == 1:
                return keys[0]
        return self.success

    def check_names(self, scores: Scores) -> None:
        """A success that only some replies had would be a mean over those."""
        self.success_keys.add(self.success_key(scores))
        there = {"", *scores, *(key.partition(".")[2] for key in scores if key.partition(".")[2] in self.total)}
        if missing := {*self.success_keys, *self.total} - there:
            raise UserError(f"a reply has no score {min(missing)!r}, only {', '.join(scores)}; {ALWAYS}")
        if len(self.success_keys) > 1:
            raise UserError(f"an earlier reply had no score {max(self.success_keys)!r}; {ALWAYS}")

    def success_in(self, scores: Scores) -> float | None:
        key = self.success_key(scores)
        if (score := scores.get(key)) is None:
            return None
        if not math.isnan(self.solved):
            return float(score >= self.solved)
        if score > 1:
            advice = "give the least that counts as success with --task-option solved=X"
            raise UserError(f"the score {key} is {score:g}, and a success is at most 1; {advice}")
        return max(score, 0.0) if key.rpartition(".")[2] in SUCCESSES else float(score == 1)

    def explain(self) -> list[str]:
        """What each function was last given and returned, and which score is success."""
        lines = []
        for name, arguments, result in self.last:
            lines += [f"{name} was given {key} = {x!r:.300}" for key, x in arguments.items() if key not in LOGGERS]
            lines += [f"{name} returned {result!r:.300}"]
        key = self.success or max(self.success_keys, default="")
        return [*lines, f"success is the score {key}" if key else "no score is success; see --task-option success=NAME"]


reward_of = functools.cache(Reward)  # all the envs of a process share one
