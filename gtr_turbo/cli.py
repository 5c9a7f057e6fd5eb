"""The terminal: a flag for each setting that a script takes, and messages and progress bars."""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Iterable
from typing import Any, NoReturn

from tqdm import tqdm

from envs import UserError
from gtr_turbo import settings
from gtr_turbo.config import FIELDS, Config, dashed

RANK = int(os.environ.get("RANK", 0))
DEFAULTS = vars(Config())
REQUIRED = {
    "train": ["task"],
    "play": ["task"],
    "sft": ["task", "out"],
    "rollout": ["model", "out"],
    "guidance": ["rollouts", "model", "out"],
    "ppo": ["rollouts", "model", "out"],
    "merge": ["base", "checkpoints", "out"],
}
MOST_USED = {  # --help shows these after the required flags, and --help-all the rest
    "train": "model out task_option data algo guidance teacher iterations episodes lr seed preflight",
    "play": "player episodes task_option data train seed out",
    "sft": "model task_option data demos sft_steps sft_lr lora_rank seed",
    "rollout": "task task_option data episodes temperature group_size train sampler seed",
    "guidance": "teacher guidance estimator corrector",
    "ppo": "teacher placement beta lr epochs minibatches",
    "merge": "method density weighting ema_alpha merge_scale",
}
TOPICS = {  # the sections of Config, each by its first setting
    "task": "what to run", "lora_rank": "the model", "sft_steps": "the warm start",
    "episodes": "rollouts", "eval_data": "evaluation", "guidance": "guidance",
    "top_k": "distillation", "base": "the merge", "epochs": "the update",
}  # fmt: skip
BY_TYPE: dict[type, dict[str, Any]] = {
    bool: {"action": argparse.BooleanOptionalAction},
    int: {"type": int, "metavar": "N"},
    float: {"type": float, "metavar": "X"},
    dict: {"action": "append", "metavar": "KEY=VALUE"},
    list: {"nargs": "+", "metavar": "M"},
}


# Messages, once for all ranks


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


# Flags


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        fail(f"error: {message} (see --help)")


def topics(stage: str) -> dict[str, list[str]]:
    """The names of a script's settings, by topic."""
    found: dict[str, list[str]] = {}
    topic = ""
    for name, field in FIELDS.items():
        topic = TOPICS.get(name, topic)
        if stage in field.metadata["stages"]:
            found.setdefault(topic, []).append(name)
    return found


def parser_for(stage: str, about: str | None, all_flags: bool) -> Parser:
    """A parser of all a script's flags. Its help shows the most used ones, or all by topic."""
    required = " ".join(f"{dashed(name)} {name.upper()}" for name in REQUIRED[stage])
    parser = Parser(
        description=about,
        usage=f"%(prog)s {required} [flags]",
        formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, 2, 30, width=120),
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("--help-all", action="help", help="show every flag, by topic")
    parser.add_argument("--print-config", action="store_true", help="show each setting and its source")
    for topic, names in topics(stage).items():
        group = parser.add_argument_group(topic) if all_flags else parser
        for name in names:
            marks, default = FIELDS[name].metadata, DEFAULTS[name]
            text = marks["help"] + ("" if default in ("", {}, []) else f" (default: {default})")
            shown = all_flags or name in REQUIRED[stage] + MOST_USED[stage].split()
            form = BY_TYPE.get(type(default), {"choices": marks["choices"] or None})
            group.add_argument(dashed(name), dest=name, help=text if shown else argparse.SUPPRESS, **form)
    return parser


def flags(stage: str, about: str | None = None, argv: list[str] | None = None) -> dict[str, Any]:
    """The settings that the command line gives. Scripts call this before their slow imports."""
    if about:  # Ctrl-C during those imports needs no traceback
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        sys.excepthook = show_traceback
    argv = sys.argv[1:] if argv is None else argv
    parser = parser_for(stage, about, all_flags="--help-all" in argv)
    given = vars(parser.parse_args(argv))
    printing = given.pop("print_config", False)

    for name, value in given.items():
        if name.endswith("_option"):
            if any("=" not in pair for pair in value):
                parser.error(f"{dashed(name)} takes KEY=VALUE")
            given[name] = dict(pair.split("=", 1) for pair in value)
        elif wrong := settings.complaint(name, value):
            parser.error(f"{dashed(name)} {value} {wrong}")
    if printing:
        try:
            print_config(stage, given)
        except (UserError, OSError) as error:
            fail(f"error: {error}")
        sys.exit(0)
    if missing := [dashed(name) for name in REQUIRED[stage] if name not in given]:
        parser.error(f"the following arguments are required: {', '.join(missing)}")
    return given


def print_config(stage: str, given: dict[str, Any]) -> None:
    """Each setting that the command will use, with its value and the last layer to set it."""
    cfg, layers = settings.resolve(stage, given, has_gpu()), settings.layers(stage, given, has_gpu())
    source = {name: layer for layer, values in layers.items() for name in values}
    for topic, names in topics(stage).items():
        if used := list(filter(cfg.uses, names)):
            print(f"{topic}:")
        for name in used:
            print(f"  {dashed(name):24} {vars(cfg)[name]!r:31}  {source.get(name, 'default')}")


def has_gpu() -> bool:
    """Whether the machine has a GPU that the user has not hidden. This asks the driver, not torch."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return False
    cards = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    return cards.startswith("GPU") or "version mismatch" in cards
