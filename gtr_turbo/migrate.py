"""Stored settings in today's form, whichever release wrote them. No other file knows the old forms.

A run's config.json has had two formats:
1. Paths are as they were typed. Three releases wrote it, and each added settings and keys.
2. Paths are absolute, and `given` names each task option that a flag gave.

Rollouts store their settings in the same way. Their turns have only gained fields, which have defaults.
"""

import re
from pathlib import Path
from typing import Any

import envs
from envs import UserError
from envs.common import secrets
from envs.common.files import load_json, load_lines
from gtr_turbo import folders
from gtr_turbo.config import FIELDS, Config

FORMAT = 2


def settings(header: dict[str, Any]) -> dict[str, Any]:
    """The settings of a run or of rollouts. One that a release lacked gets the value that does what it did."""
    stored = header["settings"]
    values: dict[str, Any] = vars(Config()) | {"whole_episodes": False, "hold_out": False} | stored
    values["sft_clip"] = stored.get("sft_clip") or values["grad_clip"]

    values["task_option"] = options = dict(values["task_option"])
    if ablation := values.pop("ablation", ""):
        options["ablation"] = ablation
    for name, value in options.items():
        if value == "<secret>" or secrets.is_secret(name, value):
            options[name] = f"env:TASK_OPTION_{name.upper()}"

    if unknown := values.keys() - FIELDS.keys():
        raise UserError(f"the stored settings have an unknown one, {min(unknown)!r}")
    start = Path(header.get("directory", "."))
    values = folders.with_absolute_paths(values, start if start.is_dir() else Path.cwd())

    # Before the hold-out, a folder with none of these files was evaluated on its training split.
    if "hold_out" not in stored and values["task"] == "dataset" and not values["eval_split"]:
        files = {path.stem for path in Path(values["eval_data"] or values["data"]).glob("*.[jc]s*")}
        if "train" in files and not files & {"test", "validation", "dev"}:
            values["eval_split"] = "train"
    return values


def description(run: Path) -> dict[str, Any]:
    """A run's config.json."""
    stored = load_json(run / "config.json")
    if stored["format"] > FORMAT:
        formats = f"format {stored['format']}, newer than this code's {FORMAT}"
        raise UserError(f"{run}/config.json has {formats}; update gtr-turbo")

    about = {"given": [], "directory": str(Path.cwd()), "code": [{}], "problems": {}} | stored
    about["settings"] = settings(stored)
    about["code"] = [{"commit": None, "task_sha256": None, "inputs": {}} | one for one in about["code"]]
    if stored["format"] == 1 and about["settings"]["task"] in envs.TASKS:
        about["code"][-1]["task_sha256"] = None  # the built-in tasks' files have changed, but not their rules
    if stored["format"] == 1 and about["settings"]["task"] in ("dataset", "vstar"):
        keep_rewards_meaning(run, about)
    return about


def keep_rewards_meaning(run: Path, about: dict[str, Any]) -> None:
    """Format 1 guessed what a reward function's scores meant. Its guesses become options."""
    path, options = run / "metrics.jsonl", about["settings"]["task_option"]
    last = [{}, *load_lines(path)][-1] if path.is_file() else {}
    if "reward" not in options:
        if last.get("checks", {}).get("answer_marked", 1) < 1:  # resuming needs --changed-data
            about["code"][-1]["inputs"]["the default reward, which no longer reads prose,"] = "1"
        return

    names, plain = list(last.get("scores", {})), ["success", "accuracy", "acc", "correct", "correctness"]
    filler = {"is", "answer", "reward", "score", "compute", "func", "fn"}
    words = {name: set(re.split(r"[\W_]", name.lower())) - filler for name in names}
    guesses = [name for name in plain if name in names]
    guesses += [name for name in names if words[name] and words[name] <= set(plain)] + names
    if guesses and options.setdefault("success", guesses[0]) not in plain[:3]:
        options.setdefault("solved", "1")
    totals = [name for name in ("reward", "overall", "score") if name in names]
    if len(totals) > 1:
        options.setdefault("total", totals[0])


def unlisted_data(run: Path, task: str, only_base: bool) -> dict[str, Any] | None:
    """The data and split that a run from before the hold-out trained on, whole, without listing it."""
    if (run / folders.TRAINED_ON).exists():
        return None
    stored = description(run)["settings"]
    if stored["hold_out"] or stored["task"] != task or (only_base and not stored["sft_steps"]):
        return None
    return {"data": stored["data"], "split": stored["split"]}
