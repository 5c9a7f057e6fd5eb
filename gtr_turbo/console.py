"""What reaches the terminal: messages and progress bars, once for all ranks."""

import os
import signal
import sys
import time
from collections.abc import Iterable
from typing import NoReturn

from tqdm import tqdm

RANK = int(os.environ.get("RANK", 0))


def say(text: str) -> None:
    """Tell the user. On a terminal the line takes the place of any progress bar."""
    if RANK == 0:
        clear_line = "\r\x1b[K" if sys.stderr.isatty() else ""
        print(clear_line + text, file=sys.stderr, flush=True)


def fail(message: str) -> NoReturn:
    """End with one message. Other ranks wait first: if rank 0 says the same, torchrun ends them before they do."""
    say(message)  # at once: if a rank has died, torchrun's SIGTERM is on its way
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if RANK == 0:
        sys.exit(1)
    time.sleep(5)
    sys.exit(message)


def progress(what: str, items: Iterable | None = None, total: int | None = None) -> tqdm:
    """A bar on stderr for steps that take more than a few seconds, redrawn rarely when stderr is a file."""
    pause = 0.2 if sys.stderr.isatty() else 20
    return tqdm(
        items, what, total, leave=False, delay=max(3, pause), mininterval=pause, maxinterval=30, disable=RANK > 0
    )
