"""What is refused among settings: a value out of range, two that conflict, and a flag that would do nothing."""

import importlib.util
import math
import numbers
from dataclasses import Field
from typing import TYPE_CHECKING, Any

from envs import UserError

if TYPE_CHECKING:
    from config import Config

PPO_ONLY = "value_lr detach_value gamma gae_lambda thought_weight value_clip value_weight valid_reward invalid_reward"


def dashed(name: str) -> str:
    return "--" + name.removesuffix("_").replace("_", "-")


def complaint(field: Field, value: Any) -> str:
    """What is wrong with a value for a setting, be it a flag's or a recipe's. It is empty if nothing is."""
    meta, kind = field.metadata, type(field.default_factory())  # type: ignore[operator]
    kinds: dict[type, Any] = {float: numbers.Real, int: numbers.Integral, bool: numbers.Integral}
    if not isinstance(value, kinds.get(kind, kind)):
        return f"must be of the type {kind.__name__}"
    if meta["choices"] and value not in meta["choices"]:
        return f"is unknown; choose one of {', '.join(meta['choices'])}"
    if kind in (int, float):
        low, high, strict = meta["low"], meta["high"], meta.get("positive")
        if not (math.isfinite(value) and low <= value <= high) or (strict and value == 0):
            return f"is out of range {'(' if strict else '['}{low}, {high}]"
    return ""


def check(cfg: "Config", given: dict[str, Any]) -> None:
    """Refuse settings that contradict each other, and flags that would do nothing."""
    distilling, teachers = cfg.distils, "--guidance kl or sft, or --algo opd"
    merging = (cfg.has_teacher and cfg.teacher == "merged", f"--teacher merged, under {teachers}")
    clipping = not distilling or cfg.estimator == "sampled"
    placeable = cfg.has_critic or cfg.placement != "reward"  # GRPO has no reward for each turn
    needs = {  # for a flag: whether it has an effect, and what it needs to have one
        "teacher": (cfg.has_teacher, teachers),
        "scope": (cfg.guided_by_teacher, "--guidance kl or sft"),
        "corrector": (cfg.guidance == "corrector", "--guidance corrector"),
        "method": merging,
        "weighting": merging,
        "estimator": (cfg.guidance == "kl" or distilling, "--guidance kl or --algo opd"),
        "top_k": (cfg.estimator == "topk", "--algo opd and --estimator topk"),
        **dict.fromkeys(["clip", "clip_high", "dual_clip"], (clipping, "--estimator sampled, under --algo opd")),
        "schedule": (distilling, "--algo opd"),
        "tcod_eta": (cfg.schedule == "tcod", "--schedule tcod"),
        **dict.fromkeys(["depth_control", "turn_weights"], (cfg.schedule == "turnopd", "--schedule turnopd")),
        "beta": (cfg.guidance == "kl", "--guidance kl"),
        "placement": (cfg.guidance == "kl" and placeable, "--guidance kl, and --algo ppo if it is reward"),
        **dict.fromkeys(PPO_ONLY.split(), (cfg.has_critic, "--algo ppo")),
        **dict.fromkeys(["reference", "reference_weight"], (cfg.algo == "grpo", "--algo grpo")),
        "ema_alpha": (cfg.weighting == "ema", "--weighting ema"),
        "density": (cfg.method != "linear", "--method ties"),
        "demos": (cfg.sft_steps > 0, "--sft-steps above 0"),
    }
    for name, (met, what) in needs.items():
        if name in given and not met:
            raise UserError(f"{dashed(name)} needs {what}")
    for name, package in (("wandb", "wandb"), ("corrector", "openai")):
        if getattr(cfg, name) not in ("", "solver") and importlib.util.find_spec(package) is None:
            raise UserError(f"{dashed(name)} {getattr(cfg, name)} needs a package: pip install {package}")
    for name in {"data", "split"} & set(cfg.task_option):  # evaluation must be able to change them
        raise UserError(f"give {name} as --{name}, not as a --task-option")
    if cfg.lora_rank and not cfg.freeze_vision:
        raise UserError("--no-freeze-vision needs --lora-rank 0: LoRA covers the language model only")
    if cfg.estimator != "exact" and (cfg.estimator in ("topk", "sampled")) != distilling:
        raise UserError(f"--estimator {cfg.estimator} does not go with --algo {cfg.algo}")
    if distilling and cfg.guidance == "kl":
        raise UserError("--algo opd has no reward for --guidance kl to change; its loss is the KL already")
    if 0 < cfg.dual_clip <= 1:
        raise UserError("--dual-clip must be 0 or above 1")
    if cfg.algo == "grpo" and cfg.group_size < 2:
        raise UserError("--algo grpo compares the episodes of a group, and needs a --group-size of at least 2")
    if cfg.max_new_tokens >= cfg.context:
        raise UserError(f"--max-new-tokens {cfg.max_new_tokens} leaves no room for a prompt in --context {cfg.context}")
    if 0 < cfg.temperature < 0.01 or 0 < cfg.eval_temperature < 0.01:
        raise UserError("a temperature must be 0 or at least 0.01, the least that vLLM samples at")
