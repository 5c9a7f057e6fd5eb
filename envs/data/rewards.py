"""The reward for an answer to a problem: by the right one, or by the user's own functions, which are summed.

A function is known by the names of its arguments:

    ours      f(reply, row)
    TRL's     f(prompts, completions, **columns), where each is a list; here they hold one item
    verl's    f(data_source, solution_str, ground_truth, extra_info)
"""

import functools
import inspect
import os
import re
import signal
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .. import imported
from ..common.task import UserError
from .answers import matches
from .tables import Record
from .tools import awaited

Function = Callable[..., Any]
TOTALS = ["reward", "overall", "score"]  # the names under which a dict of scores may give the reward itself
SUCCESSES = ["success", "accuracy", "acc", "correct", "correctness"]  # the words that plainly name success
FILLERS = ["is", "answer", "reward", "score", "compute", "func", "fn"]  # the words that may stand beside them


@functools.cache
def functions_in(key: str, option: str) -> dict[str, Function]:
    """The functions that an option names, as "a.py:first,second,b.py:third", by name."""
    if not re.fullmatch(r"(.+?\.py:\w+(,\w+)*,?)+", option):
        raise UserError(f"the option {key}={option} must be path/to/file.py:function, or file.py:first,second")
    found = {}
    for source, names in re.findall(r"(.+?\.py):(\w+(?:,\w+)*)(?:,|\Z)", option):
        defined = imported(source)
        for name in names.split(","):
            if not callable(defined.get(name)):
                raise UserError(f"{source} has no function named {name}")
            found[f"{source}:{name}" if name in found else name] = defined[name]
    # A process pool ends its children with SIGTERM, so they must not inherit our handler, which puts that off.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    return found


def call(name: str, function: Function, said: list[Record], row: Record, question: str, answers: list[str]) -> Any:
    """Call a function as the trainer that it was written for would. `said` is all the messages after the question."""
    takes, reply = inspect.signature(function).parameters, said[-1]["content"]
    if "solution_str" in takes:
        truth = (row.get("reward_model") or {}).get("ground_truth", answers[0] if answers else None)
        about = {"data_source": row.get("data_source"), "extra_info": row.get("extra_info") or {}}
        return with_keywords(name, function, about | {"solution_str": reply, "ground_truth": truth})
    if takes.keys() & {"prompts", "completions", "completion_ids"}:
        return call_as_trl(name, function, said, row, row.get("prompt", question))
    return awaited(function(reply, row))


def call_as_trl(name: str, function: Function, said: list[Record], row: Record, prompt: str | list[Record]) -> Any:
    """The completion is a list of messages where the prompt is one, or where the function cannot read a text."""
    completion = said if isinstance(prompt, list) else said[-1]["content"]
    lists = {key: [value] for key, value in (row | {"prompts": prompt, "completions": completion}).items()}
    loggers = dict.fromkeys(["log_extra", "log_metric"], lambda *_, **__: None)
    try:
        (result,) = with_keywords(name, function, lists | loggers)
    except (TypeError, AttributeError, IndexError):  # what completion[0]["content"] and the like raise on a text
        if isinstance(prompt, list):
            raise
        return call_as_trl(name, function, said, row, [{"role": "user", "content": prompt}])
    return result


def with_keywords(name: str, function: Function, offered: dict[str, Any]) -> Any:
    signature = inspect.signature(function)
    if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        offered = {key: value for key, value in offered.items() if key in signature.parameters}
    try:
        signature.bind(**offered)
    except TypeError as error:
        raise UserError(f"the reward function {name} is {error}, which is no column of the data") from None
    return awaited(function(**offered))


def scored(name: str, result: Any) -> tuple[float, dict[str, float]]:
    """A function's reward, and its scores by name. None pays nothing, and what is no number in a dict is left out."""
    if result is None:
        return 0.0, {name: 0.0}
    given = result if isinstance(result, Mapping) else {name: result}
    scores = {key: float(x or 0) for key, x in given.items() if x is None or is_scalar(x)}
    if not scores or any(key in given and key not in scores for key in TOTALS):
        raise UserError(f"the reward function {name} must return a number or a dict of numbers, not {result!r:.100}")
    return next((scores[key] for key in TOTALS if key in scores), sum(scores.values())), scores


def is_scalar(value: Any) -> bool:
    return hasattr(value, "__float__") and not isinstance(value, str) and not getattr(value, "ndim", 0)


def names_success(name: str) -> bool:
    """True for is_correct and accuracy_reward. Any other word may change the meaning, as in correct_format."""
    words = set(re.split(r"[\W_]", name.lower())) - set(FILLERS)
    return bool(words) and words <= set(SUCCESSES)


def success_of(scores: dict[str, float], chosen: str) -> float:
    """The score that says whether the problem was solved. A total of several never does, as a format could fill it."""
    named = [name for name in SUCCESSES if name in scores][:1] or [name for name in scores if names_success(name)]
    alone = [name for name in scores if len(scores) == 1 and "format" not in name.lower()]
    plain = [chosen] if chosen else named or alone
    if len(plain) != 1 or plain[0] not in scores:
        asked = f"which score means that the answer is right: {' or '.join(scores)}?"
        raise UserError(f'{asked} Name it with --task-option success=NAME, or return it as "success"')
    score = scores[plain[0]]
    return score if plain[0] in SUCCESSES and 0 <= score <= 1 else float(score >= 1)


class Reward:
    def __init__(self, option: str, success: str = "") -> None:
        self.functions, self.success = functions_in("reward", option) if option else {}, success

    def __call__(
        self, reply: str, row: Record, answers: list[str], question: str, earlier: Sequence[Record] = ()
    ) -> tuple[float, dict[str, Any]]:
        """A last reply's reward, and the info of its step. The calls and results of any tools came `earlier`."""
        if not self.functions:
            right = any(matches(reply, gold, question) for gold in answers)
            return float(right), {"success": right}

        reward, scores = 0.0, dict[str, float]()
        said = [*earlier, {"role": "assistant", "content": reply}]
        for name, function in self.functions.items():
            part, its_scores = scored(name, call(name, function, said, row, question, answers))
            reward += part
            shared = len(self.functions) > 1  # then a total is only this function's, and other names may clash
            scores |= {f"{name}.{k}" if shared and k != name else k: x for k, x in its_scores.items()}
        return reward, {"success": success_of(scores, self.success), "scores": scores}
