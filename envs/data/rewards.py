"""A user's reward functions: what they are given, by name, and what their results mean."""

import copy
import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sized
from typing import Any

from ..common.files import listed, load_picture
from ..common.task import UserError
from .cells import is_picture, sources
from .problems import Problems
from .schema import cell
from .tables import Record
from .tools import Tools, awaited, functions_in

Scores = dict[str, float | None]  # None: it does not apply to this reply
TOTALS = ["score", "overall", "reward"]  # a dict's reward, as verl, EasyR1 and we name it
SUCCESSES = ["success", "accuracy", "acc"]  # and its success, as we, EasyR1 and verl do
BATCHED = {"prompts", "completions", "reward_inputs"}  # who takes one gets lists, and returns one
VERLS = ["data_source", "solution_str", "ground_truth", "extra_info"]  # what its **kwargs gets


def single_arguments(problems: Problems, index: int, reply: str, tools: Tools | None) -> Record:
    """All that a function of one reply may take: in our form, verl's and EasyR1's."""
    table, turns = problems.table, tools.transcript if tools else []
    row = copy.deepcopy(table[index] | table.parse(table.rows[index]))  # also as the file names it
    truth = cell(row, problems.answer_column)
    if "." not in problems.answer_column and not isinstance(truth, list | dict):
        truth = next(iter(problems[index].answers), None)
    if isinstance(extra := row.get("extra_info") or {}, dict):
        extra = extra | {"num_turns": len(turns) + 2}  # verl counts the prompt and the last reply
    return {
        "reply": reply,
        "row": row,
        "solution_str": "\n".join([*turns, reply]),
        "ground_truth": truth,
        "data_source": row.get("data_source"),
        "extra_info": extra,
        "response": reply,
        "predict_str": reply,
        "reward_input": {"response": reply, "ground_truth": truth},
    }


def batched_arguments(problems: Problems, index: int, reply: str, tools: Tools | None, as_messages: bool) -> Record:
    """All that a function of lists may take: in TRL's form, with every column, and EasyR1's."""
    single, problem = single_arguments(problems, index, reply, tools), problems[index]
    row = dict.fromkeys(problems.table.columns) | single["row"]
    if "file_name" in row:  # an ImageFolder's
        row.setdefault("image", row["file_name"])
    for name, value in row.items():  # `datasets` decodes embedded pictures, and those under these
        if is_picture(value) and (name in ("image", "images") or type(listed(value)[0]) is not str):
            pictures = list(map(load_picture, sources(value, problems.table.folder)))
            row[name] = pictures if isinstance(value, list) else pictures[0]

    prompt = row.pop("prompt", None) or problem.prompt
    if isinstance(prompt, list) and problem.pictures:  # TRL puts them into the messages, in blocks
        blocks = [{"type": "image", "image": load_picture(source)} for source in problem.pictures]
        for message in prompt:
            if isinstance(text := message.get("content"), str):
                own = blocks if message["role"] == "user" else []
                message["content"] = [*own, {"type": "text", "text": text}]
    elif as_messages and not isinstance(prompt, list):
        prompt = [{"role": "user", "content": prompt}]
    row |= {"prompts": prompt, "completions": reply, "reward_inputs": single["reward_input"]}
    if isinstance(prompt, list):  # TRL's rule
        earlier = copy.deepcopy(tools.messages) if tools else []
        row["completions"] = [*earlier, {"role": "assistant", "content": reply}]
    loggers = dict.fromkeys(["log_metric", "log_extra"], lambda *_, **__: None)
    return {name: [value] for name, value in row.items() if name != "completion"} | loggers


def call(name: str, function: Callable[..., Any], arguments: Record, is_batched: bool) -> Any:
    """A function's result for one reply."""
    try:
        result = awaited(function(**arguments))
    except (TypeError, AttributeError) as error:
        if isinstance(arguments.get("completions", [None])[0], str):
            error.add_note("It got texts; for messages, give --task-option completions=messages")
        raise
    if is_batched and (isinstance(result, Mapping) or not isinstance(result, Sized) or len(result) != 1):
        raise UserError(f"the reward {name} must return a list of one, not {result!r:.100}")
    return result[0] if is_batched else result


def scores_in(name: str, result: Any, total: list[str]) -> tuple[float | None, Scores]:
    """A function's reward, and its scores by name. What is no number in a dict is left out."""
    given, scores = result if isinstance(result, Mapping) else {name: result}, Scores()
    for key, x in given.items():
        if x is None or (hasattr(x, "__float__") and not isinstance(x, str) and not getattr(x, "ndim", 0)):
            scores[key] = None if x is None or math.isnan(x) else float(x)
    paid = [key for key in total if key in given] or [key for key in TOTALS if key in given][:1]
    if not scores or not scores.keys() >= set(paid):
        raise UserError(f"the reward {name} must return a number or a dict of them, not {result!r:.100}")
    if not paid and len(scores) > 1:
        raise UserError(
            f'the reward {name} returns several scores, and names no total; return it as "score", '
            f"or list those to add, as in --task-option total={','.join(scores)}"
        )
    return summed([scores[key] for key in paid or scores]), scores


def summed(parts: list[float | None]) -> float | None:
    verdicts = [part for part in parts if part is not None]
    return sum(verdicts) if verdicts else None


class Reward:
    """The sum of the functions that an option names."""

    def __init__(
        self, option: str, problems: Problems, total: str, success: str, solved: float, as_messages: bool
    ) -> None:
        self.functions, self.problems = functions_in("reward", option), problems
        self.total = [key.strip() for key in total.split(",") if key.strip()]
        self.success, self.solved, self.as_messages = success, solved, as_messages
        self.success_keys: set[str] = set()  # under which results have given it so far
        self.last: list[tuple[str, Record, Any]] = []  # each function's arguments and result
        for name in self.functions:
            self.arguments(name, 0, "", None)

    def arguments(self, name: str, index: int, reply: str, tools: Tools | None) -> Record:
        """What a function takes, in copies of its own. One that we cannot give is refused."""
        signature, problems = inspect.signature(self.functions[name]), self.problems
        if BATCHED.isdisjoint(signature.parameters):
            offered, unnamed = single_arguments(problems, index, reply, tools), VERLS
        else:
            offered = batched_arguments(problems, index, reply, tools, self.as_messages)
            unnamed = [key for key in offered if key != "reward_inputs"]
        named = [key for key in offered if key in signature.parameters]
        takes_any = any(p.kind == p.VAR_KEYWORD for p in signature.parameters.values())
        arguments = {key: offered[key] for key in named + unnamed * takes_any}
        try:
            signature.bind(**arguments)
            if not named:
                raise TypeError("naming no argument that we know")
        except TypeError as error:
            raise UserError(
                f"the reward {name} is {error}. It may take "
                f"{', '.join(single_arguments(problems, 0, '', None))}; or lists: "
                f"{', '.join(sorted(BATCHED))} and the columns {', '.join(problems.table.columns)}"
            ) from None
        is_settled = problems.answer_column or "answer" in problems.schema.named or problems[0].answers
        if {"ground_truth", "reward_input", "reward_inputs"} & set(named) and not is_settled:
            raise UserError(f"{name} takes the ground_truth, but {problems.schema.lacks('answer')}")
        return arguments

    def __call__(self, index: int, reply: str, tools: Tools | None) -> tuple[float, Record]:
        """The reward of the last reply to a problem, and the info of that step."""
        self.last, rewards, scores = [], [], Scores()
        for name, function in self.functions.items():
            arguments = self.arguments(name, index, reply, tools)
            result = call(name, function, arguments, not BATCHED.isdisjoint(arguments))
            self.last.append((name, arguments, result))
            reward, own = scores_in(name, result, self.total)
            rewards.append(reward)
            prefix = f"{name}." if len(self.functions) > 1 and isinstance(result, Mapping) else ""
            scores |= {f"{prefix}{key}": score for key, score in own.items()}

        if (reward := summed(rewards)) is None:
            return 0.0, {"success": None, "scores": scores, "unscored": True}
        usual = ([key for key in scores if key.rpartition(".")[2] == name] for name in SUCCESSES)
        key = self.success or next((keys[0] for keys in usual if len(keys) == 1), "")
        if None not in rewards:
            self.check_names(key, scores)
        return reward, {"success": self.success_of(key, scores.get(key)), "scores": scores}

    def check_names(self, success: str, scores: Scores) -> None:
        """A success that only some replies had would be a mean over those."""
        self.success_keys.add(success)
        advice = "those of --task-option success=NAME and total=NAME must be there for every reply"
        missing = set(self.total) - {*scores, *(key.partition(".")[2] for key in scores)}
        if missing := missing | (self.success_keys - {"", *scores}):
            raise UserError(f"a reply has no score {min(missing)!r}, only {', '.join(scores)}; {advice}")
        if len(self.success_keys) > 1:
            raise UserError(f"an earlier reply had no score {success!r}; {advice}")

    def success_of(self, key: str, score: float | None) -> float | None:
        if score is None:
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
        for name, given, result in self.last:
            lines += [f"{name} was given {k} = {x!r:.300}" for k, x in given.items() if not callable(x)]
            lines += [f"{name} returned {result!r:.300}"]
        if key := self.success or max(self.success_keys, default=""):
            return [*lines, f"success is the score {key}"]
        return [*lines, "no score is success; see --task-option success=NAME"]


reward_of = functools.cache(Reward)  # all the envs of a process share one
