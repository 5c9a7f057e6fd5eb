"""Every setting, with its default, its help and its range. cli.py makes a flag of each.

The defaults are the paper's. settings.py lays recipes and flags over them, and --print-config shows the result.
"""

import dataclasses
import hashlib
import math
import numbers
from dataclasses import Field, dataclass
from pathlib import Path
from typing import Any

import envs
from envs.common import secrets
from envs.common.pool import Pool

PAPER_MODEL = "Qwen/Qwen2.5-VL-7B-Instruct"
ALGORITHMS: dict[str, dict[str, Any]] = {
    "ppo": {"dual_clip": 10.0},  # the authors leave out a turn whose ratio passes 10
    "grpo": {
        "guidance": "none", "group_size": 8, "temperature": 1.0, "epochs": 1, "minibatches": 2, "clip": 0.2,
        "clip_high": 0.28, "dual_clip": 3.0, "reference_weight": 0.01, "final_lr": 1.0, "warm_up": 0.05,
        "weight_decay": 0.01, "grad_clip": 0.2, "repetition_penalty": 1.0,
    },
    "opd": {
        "guidance": "none", "estimator": "topk", "schedule": "turnopd", "temperature": 1.0, "epochs": 1,
        "minibatches": 1, "clip": 0.2, "final_lr": 1.0, "episodes": 64, "iterations": 100, "repetition_penalty": 1.0,
    },
}  # fmt: skip
NANO = {  # as in any recipe, what stands under an algorithm's name applies to that algorithm alone
    "lora_rank": 0, "shard": False, "context": 2048, "token_budget": 4096, "sft_lr": 2e-3, "sft_batch": 32,
    "eval_temperature": 0.0, "eval_episodes": 500, "beta": 10.0, "placement": "advantage", "lr": 1e-4,
    "thought_weight": 1.0, "gamma": 1.0, "gae_lambda": 1.0, "valid_reward": 0.0, "value_lr": 2e-3, "value_clip": 100.0,
    "detach_value": True, "whole_episodes": False,
    "ppo": {"temperature": 0.7, "epochs": 2, "minibatches": 3, "final_lr": 2e-5, "clip": 0.2, "dual_clip": 0.0},
}  # fmt: skip

GUIDING = ["clip", "token-clip", "abs", "k3", "forward", "raw", "exact"]  # the estimators of KL guidance
DISTILLING = ["topk", "sampled", "exact"]  # and those of --algo opd
DTYPES = ["float32", "float16", "bfloat16"]

# Which stages take a flag, besides train.py, which takes all but those marked `alone`.
PLAY, MODEL = "sft rollout play", "sft rollout guidance ppo"


def flag(
    default: Any, stages: str, text: str, *choices: str, low: float = 0, high: float = math.inf, **marks: bool
) -> Any:
    """Declare a setting: its default, the stages that take it, its help, and its choices or range.

    It is marked `free` if it may change when a run resumes, `may_grow` if it may rise then, and `positive` if it must
    not be zero.
    """
    names = stages.split() + ([] if marks.get("alone") else ["train"])
    metadata = {"stages": names, "help": text, "choices": choices, "low": low, "high": high, **marks}
    return dataclasses.field(default_factory=lambda: type(default)(default), metadata=metadata)


@dataclass
class Config:
    # What to run
    task: str = flag("", PLAY, f"one of {', '.join(envs.TASKS)}, or path/to/file.py:Class")
    task_option: dict[str, str] = flag({}, PLAY, "an option of the task, such as size=224 or text=true; repeatable")
    data: str = flag("", PLAY, "the task's data, for tasks that have any")
    split: str = flag("", PLAY, "the split of that data to play; under train.py, the one to train on")
    changed_data: bool = flag(False, "", "go on with a run although its data or reward has changed", free=True)
    ablation: str = flag("", PLAY, "vstar's option of that name: what a call of the tool gives back")
    algo: str = flag("ppo", "rollout", "the algorithm; the stages after rollout.py follow it", *ALGORITHMS)
    model: str = flag(
        "", MODEL + " play", f"nano, a folder or a hub name (default: {PAPER_MODEL} with a GPU, else nano)"
    )
    out: str = flag("", MODEL + " merge play", "the folder to write (train.py's default: runs/TASK)", free=True)
    seed: int = flag(0, MODEL + " play", "fixes weights, deals, samples and minibatches")
    iterations: int = flag(30, "", "rounds of rollout, guidance and update", free=True)
    preflight: bool = flag(False, "", "try each stage briefly, project the run's time, and leave no run", free=True)
    save_minutes: float = flag(10.0, "", "minutes between saves of the state; 0 saves every iteration", free=True)
    wandb: str = flag("", "", "also log to this Weights & Biases project", free=True)
    rollouts: str = flag("", "guidance ppo", "a folder that rollout.py or guidance.py wrote", alone=True)
    player: str = flag("", "play", "expert (the default, if any), keyboard, or a model at OPENAI_BASE_URL", alone=True)

    # The model
    lora_rank: int = flag(
        128, "sft ppo", "rank of the LoRA adapter, whose alpha is twice that; 0 tunes in full", high=512
    )
    freeze_vision: bool = flag(True, "ppo", "after the warm start, tune the language model only, as LoRA always does")
    shard: bool = flag(True, "sft ppo", "shard a fully tuned model over the ranks, with FSDP2", free=True)
    processor_option: dict[str, str] = flag({}, "sft", "a setting of the image processor, saved with the warm start")
    nano_spread: float = flag(0.02, "sft", "standard deviation of nano's first weights", positive=True)
    dtype: str = flag("auto", MODEL, "what to compute in; auto is 16 bits on a GPU", "auto", *DTYPES, free=True)
    context: int = flag(4096, MODEL, "the most tokens in a row, reply included", low=16, high=2**20, may_grow=True)
    token_budget: int = flag(16384, MODEL, "tokens in a micro-batch on each rank; lower saves memory", low=1, free=True)
    share_prefixes: bool = flag(True, MODEL, "compute once what rows begin with, where that is faster", free=True)
    trust_remote_code: bool = flag(False, MODEL, "run Python code that comes with the model", free=True)

    # The warm start
    sft_steps: int = flag(300, "sft", "optimiser steps of the warm start; 0 skips it")
    sft_batch: int = flag(128, "sft", "rows in a step of the warm start", low=1)
    sft_lr: float = flag(1e-4, "sft", "peak learning rate of the warm start")
    sft_clip: float = flag(1.0, "sft", "clip of the gradient's norm in the warm start", positive=True)
    demos: str = flag("", "sft", "a file of demonstrations, in place of the task's; see sft.py --help")
    from_: str = flag("", "", "another run, whose warm start this one takes in place of making its own", free=True)

    # Rollouts
    episodes: int = flag(128, "rollout play", "episodes an iteration, over all ranks", low=1)
    group_size: int = flag(1, "rollout", "episodes that share a problem; in evaluation, the k of pass@k", low=1)
    train: bool = flag(False, "rollout play", "play by the training rules, not the evaluation rules", alone=True)
    temperature: float = flag(0.2, "rollout play", "sampling temperature; 0 is greedy, and only evaluates", high=2)
    repetition_penalty: float = flag(1.0, "rollout", "applied by sampler and scorer; GTR uses 1.2", low=1, high=2)
    max_new_tokens: int = flag(256, "sft rollout", "the most tokens in a reply", low=1)
    sampler: str = flag(
        "auto", "rollout guidance", "auto is vLLM where it can start", "auto", "vllm", "transformers", free=True
    )
    vllm_memory: float = flag(
        0.6, "rollout guidance", "vLLM's share of a GPU while awake", high=1, positive=True, free=True
    )
    prefix_caching: bool = flag(True, "rollout guidance", "let vLLM reuse what prompts have in common", free=True)
    live_episodes: int = flag(512, "rollout", "episodes that a rank plays at once", low=1, free=True)
    env_timeout: float = flag(
        120.0, "sft rollout", "seconds after which a stalled env loses its episode", positive=True, free=True
    )
    env_workers: int = flag(0, "sft rollout", "processes on each rank that step slow envs", high=256, free=True)

    # Evaluation
    eval_data: str = flag("", PLAY, "the data to evaluate on, if not --data", free=True)
    eval_split: str = flag("", PLAY, "the split to evaluate on, if not the task's default", free=True)
    hold_out: bool = flag(True, PLAY, "keep evaluation's problems apart from training's, by a tenth if need be")
    eval_episodes: int = flag(200, "", "episodes in an evaluation; 0 turns evaluation off", free=True)
    eval_every: int = flag(5, "", "iterations between evaluations; the last one is always evaluated", low=1, free=True)
    eval_seed: int = flag(-1, "", "fixes the deals of evaluations; -1 is --seed", low=-1, free=True)
    eval_temperature: float = flag(0.2, "", "sampling temperature in evaluations", high=2, free=True)

    # Guidance
    guidance: str = flag("kl", "guidance", "how the teacher guides", "kl", "sft", "corrector", "none")
    teacher: str = flag("merged", "guidance ppo", "a model; in train.py also merged (its checkpoints) or static")
    scope: str = flag("thought", "guidance", "the part of a reply that is guided", "thought", "reply")
    estimator: str = flag(
        "clip",
        "guidance ppo",
        "the KL estimator; opd's are topk, sampled, exact",
        *dict.fromkeys(GUIDING + DISTILLING),
    )
    beta: float = flag(1.0, "ppo", "weight of the KL penalty")
    placement: str = flag("reward", "ppo", "where the KL to the teacher acts", "reward", "advantage", "loss")
    sft_weight: float = flag(1.0, "ppo", "weight of the cross-entropy on target thoughts")
    corrector: str = flag("solver", "guidance", "solver (the task's expert), or a model at OPENAI_BASE_URL")
    corrector_concurrency: int = flag(16, "guidance", "requests at once on each rank", low=1, high=1024, free=True)
    corrector_timeout: float = flag(60.0, "guidance", "seconds that a request may take", positive=True, free=True)

    # Distillation
    top_k: int = flag(50, "ppo", "how many of the student's likeliest ids --estimator topk compares", low=2)
    schedule: str = flag(
        "vanilla", "", "depth and turn weights; opd's default is turnopd", "vanilla", "tcod", "turnopd"
    )
    depth_control: bool = flag(True, "", "turnopd's cap on the turns of a training episode")
    turn_weights: bool = flag(True, "", "turnopd's shift from equal weight a token to equal weight a turn")
    tcod_eta: int = flag(6, "", "iterations after which tcod allows one more turn", low=1)

    # The merge
    base: str = flag("", "merge", "the model that deltas are measured from", alone=True)
    checkpoints: list[str] = flag([], "merge", "model folders or PEFT adapters, oldest first", alone=True)
    method: str = flag("ties", "merge", "how checkpoints are merged", "ties", "linear")
    density: float = flag(0.8, "merge", "share of each delta that TIES keeps", high=1, positive=True)
    weighting: str = flag("sma", "merge", "equal weights, or weights that decay with age", "sma", "ema")
    ema_alpha: float = flag(0.5, "merge", "a checkpoint of age n weighs (1 - alpha)^n under ema", high=1, positive=True)
    merge_scale: float = flag(1.0, "merge", "TIES's lambda: the merge is the base plus this times the delta", high=10)
    keep_every: int = flag(0, "", "keep every n-th checkpoint for merge.py; LoRA keeps them all", free=True)

    # The update
    epochs: int = flag(4, "ppo", "passes over an iteration's episodes", low=1)
    minibatches: int = flag(8, "ppo", "optimiser steps in an epoch", low=1)
    whole_episodes: bool = flag(True, "ppo", "keep an episode's turns in one minibatch, so that they share a prefix")
    lr: float = flag(1e-5, "ppo", "learning rate of the first iteration")
    final_lr: float = flag(1e-9, "", "learning rate at the end of the cosine; at or above --lr, the rate stays")
    cosine_share: float = flag(1.0, "", "share of the iterations that the cosine takes", high=1, positive=True)
    warm_up: float = flag(0.0, "", "share of the iterations over which the rate rises from zero", high=1)
    weight_decay: float = flag(0.0, "ppo", "AdamW's weight decay")
    value_lr: float = flag(1e-5, "ppo", "learning rate of the value head; it follows the same schedule")
    detach_value: bool = flag(False, "ppo", "keep the value loss from training the backbone")
    gamma: float = flag(0.9, "ppo", "discount a turn", high=1)
    gae_lambda: float = flag(0.95, "ppo", "GAE's lambda", high=1)
    thought_weight: float = flag(0.5, "ppo", "weight of thought tokens in a turn's log-probability")
    clip: float = flag(0.1, "ppo", "clip of the policy ratio", positive=True)
    clip_high: float = flag(0.0, "ppo", "its clip from above, if not 0 and so the same")
    dual_clip: float = flag(0.0, "ppo", "cap on the loss at a negative advantage A, in units of |A|; 0 is none")
    reference_weight: float = flag(0.0, "ppo", "weight of the KL to the warm start, in grpo's loss")
    reference: str = flag("", "ppo", "that warm start, if not --model", alone=True)
    value_clip: float = flag(0.1, "ppo", "clip of the value's change", positive=True)
    value_weight: float = flag(0.5, "ppo", "weight of the value loss")
    valid_reward: float = flag(3.0, "ppo", "format reward of a reply that parses", low=-math.inf)
    invalid_reward: float = flag(-2.0, "ppo", "format reward of a reply that does not", low=-math.inf)
    grad_clip: float = flag(1.0, "ppo", "clip of the gradient's norm in the update", positive=True)

    @property
    def has_critic(self) -> bool:
        return self.algo == "ppo"

    @property
    def distils(self) -> bool:
        return self.algo == "opd"

    @property
    def guided_by_teacher(self) -> bool:
        return self.guidance in ("kl", "sft")

    @property
    def has_teacher(self) -> bool:
        return self.guided_by_teacher or self.distils

    @property
    def guides_by_loss(self) -> bool:
        return self.guidance == "kl" and self.placement == "loss"

    @property
    def outside_teacher(self) -> bool:
        return self.teacher not in ("merged", "static")

    def env_options(self, train: bool) -> dict[str, Any]:
        data, split = (self.data, self.split) if train else (self.eval_data or self.data, self.eval_split)
        named = {"data": data, "split": split, "ablation": self.ablation}
        return {key: value for key, value in named.items() if value} | self.task_option | {"train": train}

    def make_env(self, train: bool) -> envs.Task:
        return envs.make(self.task, **self.env_options(train))

    def make_pool(self, train: bool) -> Pool:
        return Pool(self.task, self.env_options(train), self.env_timeout, self.env_workers)


FIELDS = {field.name: field for field in dataclasses.fields(Config)}
TOPICS = {  # the sections of Config, each by its first setting
    "task": "what to run", "lora_rank": "the model", "sft_steps": "the warm start", "episodes": "rollouts",
    "eval_data": "evaluation", "guidance": "guidance", "top_k": "distillation", "base": "the merge",
    "epochs": "the update",
}  # fmt: skip


def topics(stage: str) -> dict[str, list[str]]:
    """The names of a stage's settings, by topic."""
    found: dict[str, list[str]] = {}
    topic = ""
    for name, field in FIELDS.items():
        topic = TOPICS.get(name, topic)
        if stage in field.metadata["stages"]:
            found.setdefault(topic, []).append(name)
    return found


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


def completed(stored: dict[str, Any]) -> dict[str, Any]:
    """Migrate settings that a release stored: one that it lacked gets the value that does what that release did."""
    settings: dict[str, Any] = vars(Config()) | {"whole_episodes": False, "hold_out": False} | stored
    settings["sft_clip"] = stored.get("sft_clip") or settings["grad_clip"]
    settings["task_option"] = without_secrets(settings["task_option"])
    if "hold_out" not in stored and settings["task"] == "dataset" and not settings["eval_split"]:
        files = {path.stem for path in Path(settings["eval_data"] or settings["data"]).glob("*.[jc]s*")}  # JSON and CSV
        if "train" in files and not files & {"test", "validation", "dev"}:  # it knew no other names, such as val
            settings["eval_split"] = "train"
    return settings


def without_secrets(options: dict[str, Any]) -> dict[str, Any]:
    return {name: secrets.hide(name, value) for name, value in options.items()}


def seed_of(*parts: object) -> int:
    """Hash a run's seed and the name of a random choice into one seed. So a run has no random state to save."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())
