"""Paths: what a folder holds, and writing one so that it appears whole or not at all."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from envs import UserError
from envs.common.files import load_json

TRAINED_ON = "trained-on.npy"  # see problems.py
KEYWORDS = ["nano", "merged", "static"]
PATHS = ["task", "data", "eval_data", "demos", "model", "teacher"]  # the settings that may be one


def with_absolute_paths(values: dict[str, Any], start: Path, keywords: list[str] = KEYWORDS) -> dict[str, Any]:
    """Settings whose paths, which began at `start`, lead to the same place from anywhere."""

    def absolute(text: str) -> str:  # a name may follow a colon, as in task.py:Class
        return os.path.abspath(start / text) if os.path.exists(start / text.partition(":")[0]) else text

    def in_option(part: str) -> str:  # such as a part of a.py:first,second,b.py:third
        file = part.partition(":")[0]
        return absolute(part) if "." in file and os.path.isfile(start / file) else part

    values = dict(values)
    for name in values.keys() & PATHS:
        is_name = values[name] in ["", *keywords] or (name == "task" and ".py:" not in values[name])
        values[name] = values[name] if is_name else absolute(str(values[name]))
    if "task_option" in values:
        options = values["task_option"] = dict(values["task_option"])
        for key, value in options.items():
            options[key] = ",".join(map(in_option, value.split(","))) if isinstance(value, str) else value
    return values


def relative(value: Any, start: str | Path) -> Any:
    """A setting with its paths as they would be typed in the directory `start`."""
    if isinstance(value, dict):
        return {key: relative(item, start) for key, item in value.items()}
    typed = value.replace(f"{start}/", "") if isinstance(value, str) else value
    return value if typed in KEYWORDS else typed  # ./merged is not merged


def is_run(folder: Path) -> bool:
    path = folder / "config.json"
    return path.is_file() and {"format", "settings"} <= set(load_json(path))


def started(folder: Path) -> bool:
    """Whether a run's folder has something to lose."""
    return any((folder / name).exists() for name in ("base", "metrics.jsonl", "state"))


def run_of(model: Path) -> Path | None:
    """The run whose base, agent, teacher or checkpoint a model's folder is."""
    place = model.resolve()
    if place.parent.name == "checkpoints" and is_run(place.parent.parent):
        return place.parent.parent
    return place.parent if place.name in ("base", "agent", "teacher") and is_run(place.parent) else None


def bases(folder: Path) -> list[Path]:
    """The folders that may hold a model's config. For an adapter: the path it records, or base/ in its run."""
    places = [folder]
    if (adapter := folder / "adapter_config.json").is_file():
        recorded = Path(load_json(adapter).get("base_model_name_or_path") or "-")
        places = [recorded]
        if recorded.is_absolute():
            places += [parent / "base" for parent in folder.resolve().parents[:2]]
    return [place for place in places if (place / "config.json").is_file()]


def check_new(out: str | Path) -> None:
    """Refuse an output folder that holds anything, which covers every input."""
    if Path(out).is_file() or any(Path(out).glob("*")):
        raise UserError(f"--out {out} exists already, and is never overwritten; choose a new folder")


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of files, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace(path: Path, contents: str | bytes) -> None:
    """Write a file. If that fails, the old one stays."""
    scratch = path.with_name(f".{path.name}.partial")
    try:
        scratch.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        sync(scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
    sync(path.parent)


@contextlib.contextmanager
def atomic(folder: Path, new: bool) -> Iterator[Path]:
    """A scratch folder that becomes `folder` once the block has filled it.

    Unless the folder must be `new`, it replaces a model that we wrote there.
    """
    scratch = folder.with_name(f".{folder.name}.{os.urandom(4).hex()}.partial")
    scratch.mkdir(parents=True)
    try:
        yield scratch
        for path in (*scratch.rglob("*"), scratch):
            sync(path)
    except BaseException:
        shutil.rmtree(scratch, ignore_errors=True)
        raise

    old = scratch.with_suffix(".old")
    if folder.exists() and not new:
        folder.rename(old)
    try:
        scratch.rename(folder)  # this fails unless the folder is empty or absent
    except OSError:
        raise UserError(f"{folder} is no longer empty, and is never overwritten; the result is in {scratch}") from None
    for path in old.glob("*"):  # such as a model card
        if not ((folder / path.name).exists() or ".safetensors" in path.name):
            path.rename(folder / path.name)
    shutil.rmtree(old, ignore_errors=True)
    sync(folder.parent)
