"""Where a run comes from: the warm start that it takes from another run, and the code and data that it ran on."""

import hashlib
import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

import envs
import weights
from config import Config

ROOT = Path(__file__).resolve().parent


def link_warm_start(run: Path, out: Path) -> None:
    """Give `out` a run's warm start, without copying its weights."""
    with weights.atomic(out) as folder:
        if folder:
            weights.link(run / "base", folder)


def commit() -> str | None:
    """This code's commit, ending in -dirty if it has been edited since. An installed copy has none."""
    if not ((ROOT / ".git").exists() and shutil.which("git")):
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip() or None


def digest(path: Path) -> str:
    """Of a file's contents, or a folder's. Files in its subfolders may be many, and count by name and size."""
    if path.is_file():
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    files = (file for file in path.rglob("[!.]*") if file.is_file() and not file.name.startswith("cache-"))
    listing = sorted((str(file.relative_to(path)), file.stat().st_size) for file in files)
    on_top = [digest(path / name) for name, _ in listing if "/" not in name]
    return hashlib.sha256(repr((listing, on_top)).encode()).hexdigest()


def inputs(cfg: Config) -> dict[str, str]:
    """A digest of each file that the settings name, such as the data or a reward function's file, by its flag."""
    named = {"--data": cfg.data, "--eval-data": cfg.eval_data}
    files = {f"--task-option {key}": str(value).partition(":")[0] for key, value in cfg.task_option.items()}
    named |= {flag: path for flag, path in files.items() if os.path.isfile(path)}
    return {flag: digest(Path(path)) for flag, path in named.items() if os.path.exists(path)}


def code_history(earlier: list[dict[str, Any]], cfg: Config, iteration: int) -> list[dict[str, Any]]:
    """Each version of code and data that a run has met, with its first iteration. Adds today's, if it is new."""
    now = {"commit": commit(), "task_sha256": digest(envs.file_of(cfg.task)), "inputs": inputs(cfg)}
    if earlier and now.items() <= earlier[-1].items():
        return earlier
    return [*earlier, {"from_iteration": iteration, **now}]
