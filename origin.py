"""Where a run comes from: the warm start that it takes from another run, and the code that ran it."""

import hashlib
import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

import envs
import weights
from config import Config
from envs import UserError

ROOT = Path(__file__).resolve().parent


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
