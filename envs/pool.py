"""Many envs of one task, stepped together: in this process or, for slow envs, in worker processes.

An env that raises or stalls gives a Fault, and is made anew. One that breaks the interface is a UserError.
"""

import contextlib
import math
import multiprocessing
import numbers
import os
import signal
import subprocess
import sys
import traceback
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from PIL import Image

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


def shaped(env: Task, method: str, result: Any, form: str, *kinds: Any) -> Any:
    """A method's result, if it is a tuple of these kinds."""
    if not (isinstance(result, tuple) and len(result) == len(kinds) and all(map(isinstance, result, kinds))):
        got = tuple(type(part).__name__ for part in result) if isinstance(result, tuple) else type(result).__name__
        raise UserError(f"{type(env).__name__}.{method} must return {form}, not {got}")
    if isinstance(seen := result[0], Observation):
        pictures = isinstance(seen.pictures, list) and all(isinstance(p, Image.Image) for p in seen.pictures)
        if not (pictures and isinstance(seen.text, str)):
            raise UserError(f"{type(env).__name__}.{method}: an Observation holds a string and a list of PIL images")
    return result


def start(env: Task, seed: int, options: dict[str, Any]) -> Observation:
    promised: dict[str, Any] = {"problem": env.problem(seed, {})} if env.problems else {}
    options = promised | ({"grid": {}} if env.points else {}) | options
    return shaped(env, "reset", env.reset(seed=seed, options=options), "(Observation, dict)", Observation, dict)[0]


def play(env: Task, reply: str) -> Played:
    action, thought = shaped(env, "parse", env.parse(reply), "(action or None, (start, end))", str | None, tuple)
    checks, form = env.judge(reply), "(Observation, reward, terminated, truncated, dict)"
    outcome = shaped(env, "step", env.step(action), form, Observation, numbers.Real, object, object, dict)
    played = Played(action, thought, checks, *outcome)
    if not (isinstance(checks, dict) and isinstance(played.info.get("scores", {}), dict)):
        raise UserError(f'{type(env).__name__}.judge must return a dict, and the "scores" of an info must be one')
    if not math.isfinite(played.reward):
        raise ValueError(f"step returned the reward {played.reward}")
    if (played.terminated or played.truncated) and "success" not in played.info:
        raise UserError(f'{type(env).__name__}.step must put "success" in the info of an episode\'s last step')
    return played


def demonstrate(env: Task, seed: int, options: dict[str, Any]) -> list[tuple[Observation, str]]:
    """An episode of the expert's; empty if the task has none."""
    observation, turns = start(env, seed, options), list[tuple[Observation, str]]()
    while len(turns) < env.max_turns and (reply := env.demonstrate()) is not None:
        turns.append((replace(observation, pictures=[picture.copy() for picture in observation.pictures]), reply))
        action = env.parse(reply)[0]
        if action is None:
            raise UserError(f"{type(env).__name__}.demonstrate gave a reply that its parse rejects: {reply[:200]!r}")
        observation, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            break
    return turns


def tolerate(errors: list[str], total: int, what: str) -> str:
    """A warning about the episodes that an env lost, if any. Over half of them is an error."""
    message = f"the env failed in {len(errors)} of {total} {what}, last with {errors[-1]}" if errors else ""
    if len(errors) > total / 2:
        raise UserError(message)
    return message


def stalled(*_: object) -> None:
    raise TimeoutError("no answer within --env-timeout")


class Pool:
    """Envs by slot. They are kept from one episode to the next, since making one may be slow or leak."""

    def __init__(self, task: str, options: dict[str, Any], timeout: float, workers: int = 0) -> None:
        self.task, self.options, self.timeout = task, options, timeout
        self.rules = make(task, **options)  # never stepped: it answers what is true of every env
        self.envs: dict[int, Task] = {}
        self.workers = [Worker(self) for _ in range(workers)]

    def run(self, calls: list[Call]) -> list[Any]:
        if not self.workers:
            signal.signal(signal.SIGALRM, stalled)
            return [self.guarded(*call) for call in calls]
        count = len(self.workers)
        for i, worker in enumerate(self.workers):
            worker.send([call for call in calls if call[0] % count == i])
        results = [iter(worker.receive()) for worker in self.workers]
        return [next(results[slot % count]) for slot, _, _ in calls]

    def guarded(self, slot: int, function: Callable[..., Any], arguments: tuple) -> Any:
        try:
            signal.setitimer(signal.ITIMER_REAL, self.timeout, self.timeout)
            if slot not in self.envs:
                self.envs[slot] = make(self.task, **self.options)
            return function(self.envs[slot], *arguments)
        except UserError:
            raise
        except Exception as error:
            with contextlib.suppress(Exception):
                self.envs.pop(slot).close()
            place = traceback.extract_tb(error.__traceback__)[-1]
            return Fault(f"{type(error).__name__}: {error} ({Path(place.filename).name}, line {place.lineno})")
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)


class Worker:
    """A process with a Pool of its own. It is a fresh Python that imports no torch, and starts when first needed."""

    def __init__(self, pool: Pool) -> None:
        self.settings, self.timeout = (pool.task, pool.options, pool.timeout), pool.timeout
        self.pipe: Connection | None = None
        self.waiting = 0

    def send(self, calls: list[Call]) -> None:
        self.waiting = len(calls)
        if calls and self.pipe is None:
            self.pipe, theirs = multiprocessing.Pipe()
            code = "import sys; sys.path.insert(0, sys.argv[1]); import envs.pool; envs.pool.serve(int(sys.argv[2]))"
            command = [sys.executable, "-c", code, str(Path(__file__).parent.parent), str(theirs.fileno())]
            process = subprocess.Popen(command, stdout=2, pass_fds=[theirs.fileno()], start_new_session=True)
            self.stop = weakref.finalize(self, end, process)
            theirs.close()
            self.pipe.send(self.settings)
        if calls and self.pipe:
            with contextlib.suppress(OSError):  # a dead worker shows in receive
                self.pipe.send(calls)

    def receive(self) -> list[Any]:
        if not (self.waiting and self.pipe):
            return []
        with contextlib.suppress(EOFError, OSError):
            if self.pipe.poll(self.timeout * (self.waiting + 1) + 10):  # its own alarm cannot reach native code
                if isinstance(results := self.pipe.recv(), UserError):
                    raise results
                return results
        self.stop()
        self.pipe = None
        return [Fault("its worker process died or hung")] * self.waiting


def end(process: subprocess.Popen) -> None:
    """Kill a worker, and any simulator that it started."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def serve(descriptor: int) -> None:
    for stop in (signal.SIGTERM, signal.SIGUSR1):  # a scheduler signals every process, but the trainer must save first
        signal.signal(stop, lambda *_: None)
    pipe = Connection(descriptor)
    with contextlib.suppress(EOFError, OSError):  # the trainer has gone
        pool = Pool(*pipe.recv())
        while True:
            try:
                pipe.send(pool.run(pipe.recv()))
            except UserError as error:
                pipe.send(error)
