"""Many envs of one task, stepped together: in this process or, for slow envs, in worker processes.

An env that raises, exits or stalls gives a Fault, and is made anew. One that breaks the
interface is a UserError, which validation.py raises.
"""

import contextlib
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from .. import make
from . import validation, watchdog
from .task import Task, UserError
from .watchdog import WATCHDOG, Stalled

Call = tuple[int, Callable[..., Any], tuple]  # a slot, a function of its env, and other arguments
TIMED_OUT = "TimeoutError: no answer within --env-timeout"
FIRST_STALLS, STALLS = 3, 12  # in a row, which stop a run: before any answer, and after one
SHOWN: set[str] = set()  # the tracebacks that this process has warned of


@dataclass
class Fault:
    message: str  # the cause in one line, and then any frames of the traceback


def fault_of(error: BaseException) -> Fault:
    ours = (__file__, validation.__file__, watchdog.__file__)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename not in ours]
    cause = TIMED_OUT if isinstance(error, Stalled) else f"{type(error).__name__}: {validation.text(error)}"
    place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    line = " ".join(" ".join([cause + place, *getattr(error, "__notes__", [])]).split())
    return Fault(line + "\n" + "".join(traceback.format_list(frames)).rstrip())


def tolerate(errors: list[str], total: int, what: str) -> str:
    """A warning about the episodes that an env lost, if any. Over half of them is an error.

    A warning has the task's frames of the traceback only the first time that they are seen.
    """
    if not errors:
        return ""
    cause, _, frames = errors[-1].partition("\n")
    message = f"the env failed in {len(errors)} of {total} {what}, last with {cause}"
    if len(errors) > total / 2:
        raise UserError(f"{message}\n{frames}".rstrip())
    if frames in SHOWN:
        return message
    SHOWN.add(frames)
    return f"{message}\n{frames}".rstrip()


class Pool:
    """Envs by slot. They outlive their episodes, since making one may be slow or leak."""

    def __init__(self, task: str, options: dict[str, Any], timeout: float, workers: int = 0) -> None:
        self.task, self.options, self.timeout = task, options, timeout
        self.rules = make(task, **options)  # never stepped: it answers what is true of every env
        self.envs: dict[int, Task] = {}
        self.patience: dict[Callable[..., Any], int] = {}  # the stalls that each function has left
        self.workers = [Worker(self) for _ in range(workers)]

    def run(self, calls: list[Call]) -> list[Any]:
        if not self.workers:
            with WATCHDOG.on_duty():
                return [self.guarded(*call) for call in calls]
        owners = [self.workers[slot % len(self.workers)] for slot, _, _ in calls]
        busy = [worker for worker in self.workers if worker in owners]
        for worker in busy:
            worker.send([call for call, its in zip(calls, owners, strict=True) if its is worker])
        results = {worker: worker.receive() for worker in busy}
        return [next(results[worker]) for worker in owners]

    def guarded(self, slot: int, function: Callable[..., Any], arguments: tuple) -> Any:
        try:
            WATCHDOG.start(self.timeout)
            if slot not in self.envs:
                self.envs[slot] = make(self.task, **self.options)
            result = function(self.envs[slot], *arguments)
            WATCHDOG.lap()
            self.patience[function] = STALLS
            return result
        except UserError:
            raise
        except (Exception, SystemExit, Stalled) as error:
            with contextlib.suppress(Exception, SystemExit, Stalled):
                self.envs.pop(slot).close()
            self.patience[function] = self.patience.get(function, FIRST_STALLS) - isinstance(error, Stalled)
            if self.patience[function] < 1:
                raise UserError(f"the env stalls again and again: {fault_of(error).message}") from None
            return fault_of(error)
        finally:
            WATCHDOG.stop()


class Worker:
    """A process with a Pool of its own: a fresh Python with no torch, started when needed."""

    def __init__(self, pool: Pool) -> None:
        self.settings = (pool.task, pool.options, pool.timeout)
        self.pipe: Any = None  # until its process runs

    def send(self, calls: list[Call]) -> None:
        if self.pipe is None:
            self.pipe, theirs = multiprocessing.Pipe()
            code = f"import sys; sys.path.insert(0, sys.argv[1]); from {__name__} import serve; serve(int(sys.argv[2]))"
            command = [sys.executable, "-c", code, str(Path(__file__).parents[2]), str(theirs.fileno())]
            self.process = subprocess.Popen(command, stdout=2, pass_fds=[theirs.fileno()], start_new_session=True)
            self.stop = weakref.finalize(self, end, self.process)
            theirs.close()
            self.pipe.send(self.settings)
        with contextlib.suppress(OSError):  # a dead worker shows in receive
            self.pipe.send(calls)

    def receive(self) -> Iterator[Any]:
        with contextlib.suppress(EOFError, OSError):
            while not self.pipe.poll(1) and self.process.poll() is None:  # a hung one ends itself
                pass
            if self.pipe.poll():
                if isinstance(results := self.pipe.recv(), UserError):
                    raise results
                return iter(results)
        self.stop()
        self.pipe = None
        return itertools.repeat(Fault("its worker process died or hung"))


def end(process: subprocess.Popen) -> None:
    """Kill a worker, and any simulator that it started."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def serve(descriptor: int) -> None:
    for stop in (signal.SIGTERM, signal.SIGUSR1):  # a scheduler signals all; the trainer must save
        signal.signal(stop, lambda *_: None)
    pipe = Connection(descriptor)
    with contextlib.suppress(EOFError, OSError):  # the trainer has gone
        task, options, timeout = pipe.recv()
        WATCHDOG.fatal = True
        with WATCHDOG.on_duty():
            WATCHDOG.start(timeout + 60)  # for its imports too
            pool = Pool(task, options, timeout)
            WATCHDOG.stop()
        while True:
            try:
                pipe.send(pool.run(pipe.recv()))
            except UserError as error:
                pipe.send(error)
