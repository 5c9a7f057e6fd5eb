"""Where a run comes from: the warm start that it takes from another run, and the code that ran it."""

import hashlib
import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

import config
import envs
import weights
from config import Config
from envs import UserError
from envs.files import load_json

ROOT = Path(__file__).resolve().parent
# Under --from, a run must have the other's values of these, since they made the warm start.
BOUND = ["task", "model", "sft_steps", "sft_batch", "sft_lr", "demos", "processor_option", "nano_spread"]
INHERITED = ["seed", "task_option", "data", "split", "ablation", "lora_rank"]  # and has these, unless flags say not


def inherit(given: dict[str, Any], run: Path) -> dict[str, Any]:
    """The given settings, completed by those that made a run's warm start."""
    if not ((run / "config.json").is_file() and (run / "base").is_dir()):
        raise UserError(f"--from {run} holds no run whose warm start has finished")
    theirs = load_json(run / "config.json")["settings"]
    for name in given.keys() & BOUND:
        if not config.same(given[name], theirs[name]):
            raise UserError(f"the warm start of {run} has {config.dashed(name)} {theirs[name]}, not {given[name]}")
    inherited = {name: theirs[name] for name in BOUND + INHERITED if theirs[name] != ""}
    return inherited | given | {"task_option": theirs["task_option"] | given.get("task_option", {})}


def link_warm_start(run: Path, out: Path) -> None:
    """Give `out` the files of a run's warm start, as hard links: they take no room, and outlive that run."""
    with weights.atomic(out) as folder:
        if folder and folder.stat().st_dev != (run / "base").stat().st_dev:
            raise UserError(f"--from {run} is on another file system than --out; use --model {run}/base --sft-steps 0")
        if folder:
            shutil.copytree(run / "base", folder, copy_function=os.link, dirs_exist_ok=True)


def commit() -> str | None:
    """This code's commit, ending in -dirty if it has been edited since. An installed copy has none."""
    if not ((ROOT / ".git").exists() and shutil.which("git")):
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip() or None


def code_history(earlier: list[dict[str, Any]], cfg: Config, iteration: int) -> list[dict[str, Any]]:
    """The versions of the code that a run has met, each with its first iteration. Adds today's, if it is new."""
    now = {"commit": commit(), "task_sha256": hashlib.sha256(envs.file_of(cfg.task).read_bytes()).hexdigest()}
    if earlier and now.items() <= earlier[-1].items():
        return earlier
    return [*earlier, {"from_iteration": iteration, **now}]
