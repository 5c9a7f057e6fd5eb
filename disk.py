"""How much disk a run will need, from the shapes in its model's files."""

import math
import shutil
import tempfile
from pathlib import Path

import nano
import precision
from cli import say
from config import Config
from envs import UserError
from weights import Checkpoint

Shapes = dict[str, tuple[int, ...]]


def shapes_of(model: str) -> Shapes:
    if model != "nano":
        return Checkpoint(Checkpoint(model).base()).shapes
    with tempfile.TemporaryDirectory() as scratch:
        nano.create(Path(scratch), phrases=[], seed=0)
        return Checkpoint(scratch).shapes


def peak_bytes(shapes: Shapes, cfg: Config) -> int:
    """The size of a run's folder at its largest, but for the target thoughts of SFT guidance and the corrector."""
    language = {name: shape for name, shape in shapes.items() if "vision" not in name and "visual" not in name}
    linears = [shape for name, shape in language.items() if ".layers." in name and len(shape) == 2]
    whole = 4 * sum(map(math.prod, shapes.values()))  # in fp32, as all else but a LoRA run's base

    if cfg.lora_rank:
        base = whole // 4 * precision.compute_dtype(cfg).itemsize
        agent = tuned = 4 * cfg.lora_rank * sum(map(sum, linears))
        checkpoints = cfg.iterations * agent
    else:
        base = agent = whole
        tuned = 4 * sum(map(math.prod, language.values())) if cfg.freeze_vision else whole
        checkpoints = cfg.iterations // cfg.keep_every * agent if cfg.keep_every else 0

    if cfg.from_ or not cfg.sft_steps:  # the base is linked
        base = 0

    width = min(map(max, linears), default=0)
    value_head = 4 * 1024 * (width + 512) if cfg.has_critic else 0
    state = 3 * (tuned + value_head)  # with Adam's two moments
    if cfg.has_teacher and cfg.teacher == "merged" and not cfg.lora_rank:
        state += 4 * tuned  # the merge's running sums
    teacher = whole if cfg.has_teacher and not cfg.outside_teacher else 0
    # A new state and agent are whole before the old ones go. The teacher is written after that, at the end.
    return base + checkpoints + state + agent + max(state + agent, teacher)


def check_room(cfg: Config) -> None:
    """Say what a new run will need, and stop now if that is not there."""
    needed, free = peak_bytes(shapes_of(cfg.model), cfg), shutil.disk_usage(cfg.out).free
    sizes = f"this run will need about {needed / 1e9:.2f} GB of disk, and {cfg.out} has {free / 1e9:.2f} GB free"
    if needed > free:
        raise UserError(f"{sizes}; make room, or choose another --out")
    say(sizes)
