"""Many envs of one task, stepped together. An env that raises or stalls gives a Fault, and is made anew."""

import math
import signal
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from . import make
from .task import Observation, Span, Task, UserError

Call = tuple[int, Callable[..., Any], tuple]  # a slot, a function of its env, and that function's other arguments


@dataclass
class Fault:
    message: str


@dataclass
class Played:
    action: str | None
    thought: Span
    checks: dict[str, bool]
    observation: Observation
    reward: float
    terminated: bool
    truncated: bool
    info: dict[str, Any]


def start(env: Task, seed: int) -> Observation:
    return env.reset(seed=seed)[0]


def play(env: Task, reply: str) -> Played:
    action, thought = env.parse(reply)
    played = Played(action, thought, env.judge(reply), *env.step(action))
    if not math.isfinite(played.reward):
        raise ValueError(f"step returned the reward {played.reward}")
    return played


def stalled(*_: object) -> None:
    raise TimeoutError("no answer within --env-timeout")


class Pool:
    def __init__(self, task: str, options: dict[str, Any], timeout: float) -> None:
        self.task, self.options, self.timeout = task, options, timeout
        self.rules = make(task, **options)  # never stepped: it answers what is true of every env
        self.envs: dict[int, Task] = {}

    def run(self, calls: list[Call]) -> list[Any]:
        signal.signal(signal.SIGALRM, stalled)
        return [self.guarded(*call) for call in calls]

    def guarded(self, slot: int, function: Callable[..., Any], arguments: tuple) -> Any:
        try:
            signal.setitimer(signal.ITIMER_REAL, self.timeout)
            if slot not in self.envs:
                self.envs[slot] = make(self.task, **self.options)
            return function(self.envs[slot], *arguments)
        except UserError:
            raise
        except Exception as error:
            self.envs.pop(slot, None)
            return Fault(f"{type(error).__name__}: {error}")
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
