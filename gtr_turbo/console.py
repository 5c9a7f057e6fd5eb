"""What reaches the terminal: messages and progress bars, once for all ranks."""

import os
import re
import signal
import sys
import time
import traceback
from collections.abc import Iterable
from typing import NoReturn

from tqdm import tqdm

RANK = int(os.environ.get("RANK", 0))


def printable(text: str) -> str:
    """Spell out control characters, so that no reply or error can steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def show_traceback(_: type, error: BaseException, __: object) -> None:
    """In place of sys.excepthook, since an error may quote anything."""
    print(printable("".join(traceback.format_exception(error))), end="", file=sys.stderr)


def say(text: str) -> None:
    """Tell the user. On a terminal the line takes the place of any progress bar."""
    if RANK == 0:
        clear_line = "\r\x1b[K" if sys.stderr.isatty() else ""
        print(clear_line + printable(text), file=sys.stderr, flush=True)


def fail(message: str) -> NoReturn:
    """End with one message. Other ranks wait first: if rank 0 says the same, torchrun ends them before they do."""
    say(message)  # at once: if a rank has died, torchrun's SIGTERM is on its way
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if RANK == 0:
        sys.exit(1)
    time.sleep(5)
    sys.exit(printable(message))


def progress(what: str, items: Iterable | None = None, total: int | None = None) -> tqdm:
    """A bar on stderr for steps that take more than a few seconds, redrawn rarely when stderr is a file."""
    pause = 0.2 if sys.stderr.isatty() else 20
    return tqdm(
        items, what, total, leave=False, delay=max(3, pause), mininterval=pause, maxinterval=30, disable=RANK > 0
    )
