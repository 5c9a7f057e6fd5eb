"""The command line: a flag for each setting that a script takes, its help, and --print-config."""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
from typing import Any, NoReturn

from envs import UserError
from envs.common import secrets
from gtr_turbo import settings
from gtr_turbo.config import FIELDS, Config, complaint, dashed, topics
from gtr_turbo.console import fail, show_traceback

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
MOST_USED = {  # --help shows these after the required flags, and --help-all the rest
    "train": "model out task_option data algo guidance teacher iterations episodes lr seed preflight",
    "play": "player episodes task_option data train seed out",
    "sft": "model task_option data demos sft_steps sft_lr lora_rank seed",
    "rollout": "task_option data episodes temperature group_size train sampler seed",
    "guidance": "teacher guidance estimator corrector",
    "ppo": "teacher placement beta lr epochs minibatches",
    "merge": "method density weighting ema_alpha merge_scale",
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        fail(f"error: {message} (see --help)")


def add_flag(group: Any, stage: str, name: str, shown: bool) -> None:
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
    spellings = [dashed(name)]
    if (stage, name) == ("sft", "sft_clip"):  # the warm start's is the only gradient that sft.py has
        spellings.append("--grad-clip")
    text = meta["help"] if default in ("", {}, []) else f"{meta['help']} (default: {default})"
    group.add_argument(*spellings, dest=name, help=text if shown else argparse.SUPPRESS, **by_type[type(default)])


def parser_for(stage: str, about: str | None, all_flags: bool) -> Parser:
    """A parser that takes all of a stage's flags. Its help shows the most used ones, or all by topic."""
    parser = Parser(
        description=about,
        usage=" ".join(["%(prog)s", *(f"{dashed(name)} {name.upper()}" for name in REQUIRED[stage]), "[flags]"]),
        formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, max_help_position=30, width=120),
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("--help-all", action="help", help="show every flag, by topic")
    parser.add_argument("--print-config", action="store_true", help="show the settings, as recipes change the defaults")
    most_used = REQUIRED[stage] + MOST_USED[stage].split()
    for topic, names in topics(stage).items():
        group = parser.add_argument_group(topic) if all_flags else parser
        for name in names:
            add_flag(group, stage, name, shown=all_flags or name in most_used)
    return parser


def without_secret(word: str) -> str:
    """A word of the command line. If it is an option that holds a secret, that goes no further than here."""
    option = re.fullmatch(r"(--task-option=)?(\w[\w-]*)=(.*)", word, re.DOTALL)
    return f"{option[1] or ''}{option[2]}={secrets.hide(option[2], option[3], replace=True)}" if option else word


def flags(stage: str, about: str | None = None, argv: list[str] | None = None) -> dict[str, Any]:
    """Read the settings that the command line gives. Scripts call this before their slow imports, so help is quick."""
    if about:  # Ctrl-C during those imports needs no traceback
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        sys.excepthook = show_traceback
    sys.argv[1:] = map(without_secret, sys.argv[1:])  # Weights & Biases sends the command line too
    argv = sys.argv[1:] if argv is None else list(map(without_secret, argv))
    parser = parser_for(stage, about, all_flags="--help-all" in argv)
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
    if missing := [dashed(name) for name in REQUIRED[stage] if name not in given]:
        parser.error(f"the following arguments are required: {', '.join(missing)}")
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
