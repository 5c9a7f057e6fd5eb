"""Files and folders that appear whole or not at all. We delete or replace only what we made."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from envs import UserError
from envs.common.files import load_json

WEIGHTS = [f"{name}.safetensors" for name in ("model", "model-" + "[0-9]" * 5, "model-last", "adapter_model")]
WEIGHTS += ["model.safetensors.index.json"]
ROLLOUTS = ["rollouts.json", "episodes.jsonl", "targets.jsonl", "pictures/" + "[0-9a-f]" * 24 + ".png", "pictures"]


def bases(folder: Path) -> list[Path]:
    """The folders that may hold a model's config. For an adapter: the path it records, or base/ in its run."""
    places = [folder]
    if (adapter := folder / "adapter_config.json").is_file():
        recorded = Path(load_json(adapter).get("base_model_name_or_path") or "-")
        places = [recorded, *(parent / "base" for parent in folder.resolve().parents[:2] if recorded.is_absolute())]
    return [place for place in places if (place / "config.json").is_file()]


def run_of(model: Path) -> Path | None:
    """The run whose base, agent, teacher or checkpoint a model's folder is."""
    place = model.resolve()
    run = place.parent.parent if place.parent.name == "checkpoints" else place.parent
    ours = run != place.parent or place.name in ("base", "agent", "teacher")
    return run if ours and (run / "config.json").is_file() and "settings" in load_json(run / "config.json") else None


def check_new(out: str | Path) -> None:
    """Refuse an output folder that holds anything, which covers every input."""
    if Path(out).exists() and not (Path(out).is_dir() and not any(Path(out).iterdir())):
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


def remove(folder: Path, patterns: Iterable[str]) -> None:
    """Delete our files from a folder, and then the folder, unless someone has put something else in it."""
    for path in [*(path for pattern in patterns for path in folder.glob(pattern)), folder]:
        if not path.is_dir():
            path.unlink(missing_ok=True)
        elif not (path.is_symlink() or any(path.iterdir())):
            path.rmdir()


@contextlib.contextmanager
def filling(scratch: Path) -> Iterator[None]:
    """Make a scratch folder for the block to fill. Afterwards it is on the disk or, if the block fails, gone."""
    shutil.rmtree(scratch, ignore_errors=True)  # what a kill left
    scratch.mkdir(parents=True)
    try:
        yield
        for path in (*scratch.rglob("*"), scratch):
            sync(path)
    except BaseException:
        shutil.rmtree(scratch, ignore_errors=True)
        raise


@contextlib.contextmanager
def creating(folder: Path) -> Iterator[Path]:
    """A scratch folder that becomes `folder`. If something else has got there first, both are kept."""
    beside = folder.with_name(f"{folder.name}-{secrets.token_hex(4)}")
    with filling(scratch := beside.with_name(f".{beside.name}.partial")):
        yield scratch
    try:
        scratch.rename(folder)  # this fails unless the folder is empty or absent
    except OSError:
        scratch.rename(beside)
        raise UserError(f"{folder} is no longer empty, and is never overwritten; the result is in {beside}") from None
    finally:
        sync(folder.parent)


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """A scratch folder that takes the place of our earlier `folder`, and takes over any files that others put there."""
    scratch, old = folder.with_name(f".{folder.name}.partial"), folder.with_name(f".{folder.name}.old")
    retire(old, folder)  # a kill may have left one
    with filling(scratch):
        yield scratch
    if folder.exists():
        folder.rename(old)
    scratch.rename(folder)
    sync(folder.parent)
    retire(old, folder)


def retire(old: Path, folder: Path) -> None:
    if old.exists() and not folder.exists():
        old.rename(folder)
    elif old.exists():
        for path in list(old.iterdir()):
            if not ((folder / path.name).exists() or any(map(path.match, WEIGHTS))):
                path.rename(folder / path.name)
        shutil.rmtree(old)
