"""The clock of --env-timeout. It raises Stalled inside an env whose step has taken too long.

It leaves SIGALRM alone, since libraries such as math_verify set and cancel that for themselves.
A thread notices an env that waits, and a timer of CPU time one that lets no thread run.
"""

import contextlib
import faulthandler
import math
import signal
import threading
import time
from collections.abc import Iterator


class Stalled(BaseException):
    """It is no Exception, so that the env's own handlers let it pass."""


class Watchdog:
    def __init__(self) -> None:
        self.timeout = self.deadline = math.inf
        self.barked = False  # in this step. A bare `except` may have swallowed that
        self.fatal = False  # True in a worker, which ends itself if no signal reaches it

    @contextlib.contextmanager
    def on_duty(self) -> Iterator[None]:
        def watch() -> None:
            while not done.wait(0.05):
                if time.monotonic() > self.deadline:
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGVTALRM)

        signal.signal(signal.SIGVTALRM, self.bark)
        done = threading.Event()
        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def bark(self, *_: object) -> None:
        if time.monotonic() > self.deadline:
            self.barked, self.deadline = True, time.monotonic() + self.timeout  # `close` may stall
            raise Stalled

    def start(self, timeout: float) -> None:
        self.timeout, self.deadline, self.barked = timeout, time.monotonic() + timeout, False
        signal.setitimer(signal.ITIMER_VIRTUAL, timeout, 0.1)
        if self.fatal:
            faulthandler.dump_traceback_later(2 * timeout + 10, exit=True)

    def lap(self) -> None:
        """A step has ended. If it was on time, the next gets the whole timeout again."""
        self.bark()
        if self.barked:
            raise Stalled
        if self.timeout < math.inf:
            self.start(self.timeout)

    def stop(self) -> None:
        self.timeout = self.deadline = math.inf
        self.barked = False
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        if self.fatal:
            faulthandler.cancel_dump_traceback_later()


WATCHDOG = Watchdog()  # signals belong to the process, so there is one
