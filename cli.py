"""The terminal: a stage's flags in, and messages out, once for all ranks. This file needs no torch."""

import argparse
import math
import os
import signal
import sys
import time
from typing import Any, NoReturn

from config import FIELDS, Config, dashed

REQUIRED = {
    "train": ["task"],
    "sft": ["task", "out"],
    "rollout": ["task", "model", "out"],
    "guidance": ["rollouts", "model", "out"],
    "ppo": ["rollouts", "model", "out"],
    "merge": ["base", "checkpoints", "out"],
}


def say(text: str) -> None:
    """Tell the user, once for all ranks. On a terminal the line takes the place of any progress bar."""
    if os.environ.get("RANK", "0") == "0":
        print("\r\x1b[K" * sys.stderr.isatty() + text, file=sys.stderr, flush=True)


def fail(message: str) -> NoReturn:
    """End with one message. Other ranks wait first: if rank 0 says the same, torchrun ends them before they do."""
    say(message)  # at once: if a rank has died, torchrun's SIGTERM is on its way
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if os.environ.get("RANK", "0") == "0":
        sys.exit(1)
    time.sleep(5)
    sys.exit(message)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        fail(f"error: {message} (see --help)")


def flags(stage: str, about: str | None = None, argv: list[str] | None = None) -> dict[str, Any]:
    """The settings that the command line gives. Scripts call this before their slow imports, so help comes at once."""
    if about:  # Ctrl-C during those imports needs no traceback
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    parser = Parser(
        description=about, epilog="A task's recipe, or the nano model's, may change the defaults shown.",
        formatter_class=argparse.RawDescriptionHelpFormatter, argument_default=argparse.SUPPRESS, allow_abbrev=False,
    )  # fmt: skip
    for name, default in vars(Config()).items():
        meta = FIELDS[name].metadata
        if stage in meta["stages"]:
            how: dict[type, dict[str, Any]] = {
                bool: {"action": argparse.BooleanOptionalAction},
                dict: {"action": "append", "metavar": "KEY=VALUE"},
                list: {"nargs": "+", "metavar": "M"},
                str: {"choices": meta["choices"] or None},
            }
            shown = "" if default in ("", {}, []) else f" (default: {default})"
            options = how.get(type(default), {"type": type(default), "metavar": "N" if type(default) is int else "X"})
            required = name in REQUIRED[stage]
            parser.add_argument(dashed(name), dest=name, help=meta["help"] + shown, required=required, **options)
    given = vars(parser.parse_args(argv))
    for name, value in given.items():
        meta = FIELDS[name].metadata
        if type(value) in (int, float):
            low, high, strict = meta["low"], meta["high"], meta.get("positive")
            if not (math.isfinite(value) and low <= value <= high) or (strict and value == 0):
                parser.error(f"{dashed(name)} {value} is out of range {'(' if strict else '['}{low}, {high}]")
        elif name.endswith("_option"):
            if any("=" not in pair for pair in value):
                parser.error(f"{dashed(name)} takes KEY=VALUE")
            given[name] = dict(pair.split("=", 1) for pair in value)
    return given
