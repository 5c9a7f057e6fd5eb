"""Where a stage's settings come from, layer by layer, and how --print-config shows that. This file needs no torch.

config.py has the defaults and the recipes. This adds the layers that come from folders: an earlier run or rollouts.
"""

import dataclasses
from pathlib import Path
from typing import Any

import config
import envs
import episodes
from config import FIELDS, Config, Layer, dashed
from envs import UserError
from envs.files import load_json

# Under --from, a run must have the other's values of these, since they made the warm start.
BOUND = ["task", "model", "sft_steps", "sft_batch", "sft_lr", "sft_clip", "demos", "processor_option", "nano_spread"]
INHERITED = ["seed", "task_option", "data", "split", "ablation", "lora_rank"]  # and has these, unless flags say not
KEPT = "the run's own config.json"


def layers(stage: str, given: dict[str, Any], gpu: bool) -> list[Layer]:
    """All that sets a stage's settings. A later layer overrides an earlier one."""
    if stage == "train":
        return run_layers(given, gpu)
    if stage in ("guidance", "ppo"):
        return config.layers(given, stored=episodes.stored_settings(given["rollouts"]))
    *recipes, flags = config.layers(given, gpu or stage == "play")  # play.py shows nano's form only if asked to
    if stage == "play":
        recipes.append(Layer("play.py", {"episodes": 3, "out": "", "temperature": 0.0}))
    if stage == "rollout" and not given.get("train"):  # a benchmark may have a temperature of its own
        recipe = envs.find(given["task"]).recipe
        if "eval_temperature" in recipe:
            recipes.append(Layer("the task's recipe, for evaluation", {"temperature": recipe["eval_temperature"]}))
    return [*recipes, flags]


def run_layers(given: dict[str, Any], gpu: bool) -> list[Layer]:
    """The layers of train.py. A run that goes on keeps the defaults that it began with, even if they have changed."""
    found = config.layers(given, gpu)
    folder = Path(config.stack(found).out)
    if given.get("from_"):
        source = folder if started(folder) else Path(given["from_"])  # once a run has started, the other may go
        taken = inherit(given, source)
        *recipes, _ = config.layers(taken | given, gpu)  # its model and task choose the recipes, as flags would
        found = [*recipes, Layer("--from", taken), Layer("flag", given)]

    path = folder / "config.json"
    saved = load_json(path) if path.is_file() and started(folder) else {}
    if "settings" not in saved:
        return found
    # runs.check_settings refuses a flag that has been changed or dropped, and another kind of machine's default model.
    flagged = {*given, *saved.get("given", []), "model"}
    kept = {name: before for name, before in changes(folder, saved, config.stack(found)).items() if name not in flagged}
    return [*found, Layer(KEPT, kept, whole=True)]


def inherit(given: dict[str, Any], run: Path) -> dict[str, Any]:
    """The settings that --from takes from a run, since they made its warm start."""
    if not ((run / "config.json").is_file() and (run / "base").is_dir()):
        raise UserError(f"--from {run} holds no run whose warm start has finished")
    theirs = config.completed(load_json(run / "config.json")["settings"])
    for name in given.keys() & BOUND:
        if not config.same(given[name], theirs[name]):
            raise UserError(f"the warm start of {run} has {dashed(name)} {theirs[name]}, not {given[name]}")
    return {name: theirs[name] for name in BOUND + INHERITED if theirs[name] != ""}


def started(folder: Path) -> bool:
    """Whether a folder holds a run that has something to lose."""
    return any((folder / name).exists() for name in ("base", "metrics.jsonl", "state"))


def changes(folder: Path, saved: dict[str, Any], cfg: Config) -> dict[str, Any]:
    """The stored value of each setting that a run is bound to, and that now differs."""
    playing = (folder / "metrics.jsonl").exists()  # until then, only the warm start's settings have been used
    stored = config.completed(saved["settings"])
    changed = {}
    for name, now in dataclasses.asdict(cfg).items():
        marks = FIELDS[name].metadata
        bound = not marks.get("free") and (playing or "sft" in marks["stages"])
        if bound and not config.same(stored[name], now):
            changed[name] = stored[name]
    return changed


def table(stage: str, given: dict[str, Any], gpu: bool) -> str:
    """What --print-config prints: each of a stage's settings, with its value and the last layer to set it."""
    found = layers(stage, given, gpu)
    cfg = config.combine(found)
    source = {name: layer.source for layer in found for name in layer.values}
    lines = []
    for topic, names in config.topics(stage).items():
        lines += ["", f"{topic}:"]
        for name in names:
            lines.append(f"  {dashed(name):24} {getattr(cfg, name)!r:31}  {source.get(name, 'default')}")
    return "\n".join(lines[1:])
