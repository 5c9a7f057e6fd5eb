"""The reward of a one-turn task: by the answer, or by the user's own function."""

import functools
from collections.abc import Callable
from typing import Any

from .. import imported
from .answers import matches
from .tables import Record
from .task import UserError

TOTALS = ["reward", "overall", "score"]  # the names under which a dict of scores may give the reward itself


@functools.cache
def reward_function(name: str) -> Callable[[str, Record], Any]:
    source, _, attribute = name.rpartition(":")
    if not source.endswith(".py"):
        raise UserError(f"the option reward={name} must be path/to/file.py:function")
    if not callable(function := imported(source).get(attribute)):
        raise UserError(f"{source} has no function named {attribute}")
    return function


class Reward:
    def __init__(self, name: str) -> None:
        self.function = reward_function(name) if name else None

    def __call__(self, reply: str, row: Record, answers: list[str]) -> tuple[float, dict[str, Any]]:
        """A reply's reward, and the info of its step."""
        result = self.function(reply, row) if self.function else any(matches(reply, gold) for gold in answers)
        scores = result if isinstance(result, dict) else {"reward": result}
        if not scores or not all(hasattr(score, "__float__") for score in scores.values()):
            raise UserError(f"the reward function must return a number or a dict of numbers, not {result!r:.100}")
        reward = float(next((scores[name] for name in TOTALS if name in scores), sum(map(float, scores.values()))))
        success = scores.get("success", scores.get("accuracy", reward >= 1))
        info = {"success": success, "scores": result if isinstance(result, dict) else {}}
        return reward, info
