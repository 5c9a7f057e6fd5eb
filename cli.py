"""The terminal: a stage's flags in, and messages out, once for all ranks. This file needs no torch."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
from typing import Any, NoReturn

import settings
from checks import complaint, dashed
from config import FIELDS, Config, topics
from envs import UserError

DEFAULTS = Config()
REQUIRED = {
    "train": ["task"],
    "play": ["task"],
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


def add_flag(group: Any, name: str, required: bool) -> None:
    """Declare a setting to argparse, by the type of its default."""
    meta, default = FIELDS[name].metadata, getattr(DEFAULTS, name)
    by_type: dict[type, dict[str, Any]] = {
        bool: {"action": argparse.BooleanOptionalAction},
        int: {"type": int, "metavar": "N"},
        float: {"type": float, "metavar": "X"},
        str: {"choices": meta["choices"] or None},
        dict: {"action": "append", "metavar": "KEY=VALUE"},
        list: {"nargs": "+", "metavar": "M"},
    }
    text = meta["help"] if default in ("", {}, []) else f"{meta['help']} (default: {default})"
    group.add_argument(dashed(name), dest=name, help=text, required=required, **by_type[type(default)])


def flags(stage: str, about: str | None = None, argv: list[str] | None = None) -> dict[str, Any]:
    """Read the settings that the command line gives. Scripts call this before their slow imports, so help is quick."""
    if about:  # Ctrl-C during those imports needs no traceback
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    parser = Parser(
        description=about, epilog="Recipes for the task and for nano change the defaults shown: see --print-config.",
        usage=" ".join(["%(prog)s", *(f"{dashed(name)} {name.upper()}" for name in REQUIRED[stage]), "[flags]"]),
        formatter_class=argparse.RawDescriptionHelpFormatter, argument_default=argparse.SUPPRESS, allow_abbrev=False,
    )  # fmt: skip
    parser.add_argument("--print-config", action="store_true", help="show each setting and its source, and exit")
    for topic, names in topics(stage).items():
        group = parser.add_argument_group(topic)
        for name in names:
            add_flag(group, name, required=name in REQUIRED[stage])
    given = vars(parser.parse_args(argv))
    printing = given.pop("print_config", False)

    for name, value in given.items():
        if name.endswith("_option"):
            if any("=" not in pair for pair in value):
                parser.error(f"{dashed(name)} takes KEY=VALUE")
            given[name] = dict(pair.split("=", 1) for pair in value)
        elif wrong := complaint(FIELDS[name], value):
            parser.error(f"{dashed(name)} {value} {wrong}")
    if printing:
        print_config(stage, given)
    return given


def print_config(stage: str, given: dict[str, Any]) -> NoReturn:
    try:
        print(settings.table(stage, given, has_gpu()))
    except (UserError, OSError) as error:
        fail(f"error: {error}")
    sys.exit(0)


def has_gpu() -> bool:
    """Whether the machine has a GPU that the user has not hidden. This asks the driver, and not torch."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return False
    cards = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    return cards.startswith("GPU") or "version mismatch" in cards
