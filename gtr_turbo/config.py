"""Every setting, with its default, its help and its range, and each algorithm's constants.

cli.py makes a flag of each setting. settings.py has the rule by which a command gets its values.
"""

import dataclasses
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import Any, NamedTuple

import envs
from envs.common.pool import Pool

PAPER_MODEL = "Qwen/Qwen2.5-VL-7B-Instruct"

# Each algorithm's defaults. What it states also says what it is: one with a `value_weight` has a
# critic, one with a `group_size` compares the episodes of a group, and one with a `gamma` discounts.
ALGORITHMS: dict[str, dict[str, Any]] = {
    "ppo": {"gamma": 0.9, "value_weight": 0.5, "dual_clip": 10.0},
    "grpo": {
        "guidance": "none", "group_size": 8, "temperature": 1.0, "epochs": 1, "minibatches": 2,
        "clip": 0.2, "clip_high": 0.28, "dual_clip": 3.0, "reference_weight": 0.01,
        "final_lr": 1.0, "warm_up": 0.05, "weight_decay": 0.01, "grad_clip": 0.2,
    },
    "opd": {
        "guidance": "none", "estimator": "topk", "schedule": "turnopd", "temperature": 1.0,
        "epochs": 1, "minibatches": 1, "clip": 0.2, "final_lr": 1.0, "episodes": 64,
        "iterations": 100,
    },
}  # fmt: skip

# The defaults of nano, the model for a CPU: under any algorithm, and under PPO.
NANO = {
    "lora_rank": 0, "shard": False, "context": 2048, "token_budget": 4096, "sft_lr": 2e-3,
    "sft_batch": 32, "eval_temperature": 0.0, "eval_episodes": 500, "lr": 1e-4,
    "placement": "advantage", "beta": 10.0, "whole_episodes": False,
}  # fmt: skip
NANO_PPO = {
    "temperature": 0.7, "epochs": 2, "minibatches": 3, "final_lr": 2e-5, "clip": 0.2,
    "dual_clip": 0.0, "thought_weight": 1.0, "gamma": 1.0, "gae_lambda": 1.0, "valid_reward": 0.0,
    "value_lr": 2e-3, "value_clip": 100.0, "detach_value": True,
}  # fmt: skip

GUIDING = ["clip", "token-clip", "abs", "k3", "forward", "raw", "exact"]  # estimators of K
DISTILLING = ["topk", "sampled", "exact"]  # and those of --algo opd
ESTIMATORS = list(dict.fromkeys(GUIDING + DISTILLING))
PLACEMENTS = ["reward", "advantage", "loss"]
DTYPES = ["auto", "float32", "float16", "bfloat16"]
SAMPLERS = ["auto", "vllm", "transformers"]


class Needs(NamedTuple):
    """The condition under which a setting counts. Where it is not met, the flag is refused."""

    flags: str
    met: Callable[["Config"], bool]


def when(name: str, *values: str) -> Needs:
    flags = f"--{name} {' or '.join(values)}"
    return Needs(flags, lambda cfg: getattr(cfg, name) in values and cfg.uses(name))


def stating(name: str) -> Needs:
    algos = [algo for algo, constants in ALGORITHMS.items() if name in constants]
    return when("algo", *algos)


CRITIC, DISCOUNT, REFERENCE = map(stating, ["value_weight", "gamma", "reference_weight"])
KL, OPD, TURNOPD = when("guidance", "kl"), when("algo", "opd"), when("schedule", "turnopd")
TEACHER = Needs("--guidance kl or sft, or --algo opd", lambda cfg: cfg.has_teacher)
MERGE = Needs(f"--teacher merged, under {TEACHER.flags}", when("teacher", "merged").met)
ANY_KL = Needs("--guidance kl or --algo opd", lambda cfg: cfg.guidance == "kl" or cfg.distils)
RATIO = Needs("--estimator sampled", lambda cfg: not cfg.distils or cfg.estimator == "sampled")
WARM = Needs("--sft-steps above 0", lambda cfg: cfg.sft_steps > 0)

# The scripts that take a flag, besides train.py.
PLAY, MODEL, SAMPLE = "sft rollout play", "sft rollout guidance ppo", "rollout guidance"


def flag(default: Any, stages: str, text: str, *choices: str, **marks: Any) -> Any:
    """Declare a setting: its default, the scripts that take it, its help, any choices, and marks.

    low, high  its range, by default from 0; `positive` leaves 0 out
    needs      the condition under which it counts
    alone      train.py does not take it
    free       it may change when a run resumes
    local      it concerns one command or machine, so it is free and never inherited
    """
    scripts = stages.split() + ([] if marks.get("alone") else ["train"])
    metadata = {"stages": scripts, "help": text, "choices": choices, "low": 0, "high": inf}
    metadata |= {"free": marks.get("local")} | marks
    return dataclasses.field(default_factory=lambda: type(default)(default), metadata=metadata)


@dataclass
class Config:
    # What to run
    task: str = flag("", PLAY, f"one of {', '.join(envs.TASKS)}, or path/to/file.py:Class")
    task_option: dict[str, str] = flag({}, PLAY, "an option of the task, such as size=224")
    data: str = flag("", PLAY, "the task's data, for tasks that have any")
    split: str = flag("", PLAY, "the split to play; under train.py, the one to train on")
    changed_data: bool = flag(False, "", "resume although task, data or reward changed", local=True)
    algo: str = flag("ppo", "rollout", "the algorithm; later stages follow it", *ALGORITHMS)
    model: str = flag("", MODEL + " play", f"nano, a folder or a hub name; on a GPU, {PAPER_MODEL}")
    out: str = flag("", MODEL + " merge play", "the folder to write; a run's is runs/TASK", local=True)
    seed: int = flag(0, MODEL + " play", "fixes weights, problems, samples and minibatches")
    iterations: int = flag(30, "", "rounds of rollout, guidance and update", free=True)
    preflight: bool = flag(False, "", "try the run briefly, and project its time", local=True)
    save_minutes: float = flag(10.0, "sft", "between saves; 0 saves every iteration", local=True)
    wandb: str = flag("", "", "also log to this Weights & Biases project", local=True)
    rollouts: str = flag("", "guidance ppo", "a folder of rollout.py or guidance.py", alone=True)
    player: str = flag("", "play", "expert, keyboard, or a model at OPENAI_BASE_URL", alone=True)

    # The model
    lora_rank: int = flag(128, "sft ppo", "LoRA's rank, and half its alpha; 0 tunes in full", high=512)
    freeze_vision: bool = flag(True, "ppo", "in RL, tune the language model only, as LoRA does")
    shard: bool = flag(True, "sft ppo", "shard a fully tuned model with FSDP2", local=True)
    processor_option: dict[str, str] = flag({}, "sft", "a setting of the image processor")
    nano_spread: float = flag(0.02, "sft", "standard deviation of nano's weights", positive=True)
    dtype: str = flag("auto", MODEL, "what to compute in; auto is 16 bits on a GPU", *DTYPES, free=True)
    context: int = flag(4096, MODEL, "the most tokens in a sequence", low=16, high=2**20)
    token_budget: int = flag(16384, MODEL, "tokens in a rank's micro-batch", low=1, local=True)
    share_prefixes: bool = flag(True, MODEL, "compute a common prefix once", local=True)
    trust_remote_code: bool = flag(False, MODEL, "run code that comes with the model", local=True)

    # The warm start
    sft_steps: int = flag(300, "sft", "optimiser steps of the warm start; 0 skips it")
    sft_batch: int = flag(128, "sft", "sequences in a step of the warm start", low=1, high=10**5)
    sft_lr: float = flag(1e-4, "sft", "peak learning rate of the warm start")
    sft_clip: float = flag(1.0, "sft", "clip of the warm start's gradient norm", positive=True)
    demos: str = flag("", "sft", "a file of demonstrations, in place of the task's", needs=WARM)
    from_: str = flag("", "", "another run, whose warm start this one takes", local=True)

    # Rollouts
    episodes: int = flag(128, "rollout play", "episodes an iteration, in all", low=1, high=10**6)
    group_size: int = flag(1, "rollout", "episodes a problem, the k of pass@k", low=1, high=4096)
    train: bool = flag(False, "rollout play", "play as in training, not in evaluation", alone=True)
    temperature: float = flag(0.2, "rollout play", "sampling temperature; 0 is greedy", high=2)
    repetition_penalty: float = flag(1.0, "rollout", "GTR uses 1.2", low=1, high=2)
    max_new_tokens: int = flag(256, "sft rollout", "the most tokens in a reply", low=1)
    sampler: str = flag("auto", SAMPLE, "auto is vLLM where it can start", *SAMPLERS, local=True)
    vllm_memory: float = flag(0.0, SAMPLE, "vLLM's fraction of a GPU; 0 is what it needs", high=1, local=True)
    prefix_caching: bool = flag(True, SAMPLE, "let vLLM reuse common prefixes", local=True)
    live_episodes: int = flag(512, "rollout", "episodes a rank plays at once", low=1, local=True)
    env_timeout: float = flag(120.0, "sft rollout", "seconds an env's step may take", positive=True, local=True)
    env_workers: int = flag(0, "sft rollout", "processes a rank, for slow envs", high=256, local=True)

    # Evaluation
    eval_data: str = flag("", PLAY, "the data to evaluate on, if not --data", free=True)
    eval_split: str = flag("", PLAY, "the split to evaluate on, if not the task's own", free=True)
    hold_out: bool = flag(True, PLAY, "keep evaluation's problems apart from training's")
    eval_episodes: int = flag(200, "", "episodes in an evaluation, or 0", high=10**6, free=True)
    eval_every: int = flag(5, "", "iterations between evaluations", low=1, free=True)
    eval_seed: int = flag(-1, "", "fixes evaluation's problems; -1 is --seed", low=-1, free=True)
    eval_temperature: float = flag(0.2, "", "sampling temperature in evaluation", high=2, free=True)

    # Guidance
    guidance: str = flag("kl", "guidance", "how to guide thoughts", "kl", "sft", "corrector", "none")
    teacher: str = flag("merged", "guidance ppo", "a model, merged or static", needs=TEACHER)
    scope: str = flag("thought", "guidance", "what is guided", "thought", "reply", needs=when("guidance", "kl", "sft"))
    estimator: str = flag("clip", "guidance ppo", "of the KL to the teacher", *ESTIMATORS, needs=ANY_KL)
    placement: str = flag("reward", "ppo", "where that KL acts", *PLACEMENTS, needs=KL)
    beta: float = flag(1.0, "ppo", "weight of that KL", needs=KL)
    sft_weight: float = flag(1.0, "ppo", "weight of the cross-entropy on target thoughts")
    corrector: str = flag("solver", "guidance", "or a model at OPENAI_BASE_URL", needs=when("guidance", "corrector"))
    corrector_concurrency: int = flag(16, "guidance", "requests at once on a rank", low=1, high=1024, local=True)
    corrector_timeout: float = flag(60.0, "guidance", "seconds a request may take", positive=True, local=True)

    # Distillation
    top_k: int = flag(50, "ppo", "ids that topk compares", low=2, needs=when("estimator", "topk"))
    schedule: str = flag("vanilla", "", "of depth and turn weights", "vanilla", "tcod", "turnopd", needs=OPD)
    depth_control: bool = flag(True, "", "cap the turns of a training episode", needs=TURNOPD)
    turn_weights: bool = flag(True, "", "shift from equal tokens to equal turns", needs=TURNOPD)
    tcod_eta: int = flag(6, "", "iterations for one more turn", low=1, needs=when("schedule", "tcod"))

    # The merge
    base: str = flag("", "merge", "the model that deltas are measured from", alone=True)
    checkpoints: list[str] = flag([], "merge", "models or adapters, oldest first", alone=True)
    method: str = flag("ties", "merge", "how checkpoints are merged", "ties", "linear", needs=MERGE)
    density: float = flag(0.8, "merge", "what TIES keeps", high=1, positive=True, needs=when("method", "ties"))
    weighting: str = flag("sma", "merge", "equal or decaying weights", "sma", "ema", needs=MERGE)
    ema_alpha: float = flag(
        0.5, "merge", "age n weighs (1 - alpha)^n", high=1, positive=True, needs=when("weighting", "ema")
    )
    merge_scale: float = flag(1.0, "merge", "factor of the merged delta", high=10, needs=MERGE)
    keep_every: int = flag(0, "", "keep every n-th checkpoint; LoRA keeps them all", free=True)

    # The update
    epochs: int = flag(4, "ppo", "passes over an iteration's episodes", low=1, high=1000)
    minibatches: int = flag(8, "ppo", "optimiser steps in an epoch", low=1)
    whole_episodes: bool = flag(True, "ppo", "keep an episode's turns in one minibatch")
    lr: float = flag(1e-5, "ppo", "peak learning rate")
    final_lr: float = flag(1e-9, "", "learning rate at the cosine's end; above --lr, no decay")
    cosine_share: float = flag(1.0, "", "fraction of the run that the cosine takes", high=1, positive=True)
    warm_up: float = flag(0.0, "", "fraction of the run in which the learning rate rises", high=1)
    weight_decay: float = flag(0.0, "ppo", "AdamW's weight decay")
    grad_clip: float = flag(1.0, "ppo", "clip of the gradient's norm", positive=True)
    clip: float = flag(0.1, "ppo", "clip of the policy ratio", positive=True, needs=RATIO)
    clip_high: float = flag(0.0, "ppo", "its clip from above; 0 is the same", needs=RATIO)
    dual_clip: float = flag(0.0, "ppo", "cap on the loss, in units of |A|; 0 is none", needs=RATIO)
    gamma: float = flag(0.9, "ppo", "discount a turn", high=1, needs=DISCOUNT)
    gae_lambda: float = flag(0.95, "ppo", "GAE's lambda", high=1, needs=CRITIC)
    thought_weight: float = flag(0.5, "ppo", "weight of thought tokens in a ratio", needs=CRITIC)
    value_weight: float = flag(0.5, "ppo", "weight of the value loss", needs=CRITIC)
    value_clip: float = flag(0.1, "ppo", "clip of the value's change", positive=True, needs=CRITIC)
    value_lr: float = flag(1e-5, "ppo", "peak learning rate of the value head", needs=CRITIC)
    detach_value: bool = flag(False, "ppo", "keep the value loss from the backbone", needs=CRITIC)
    valid_reward: float = flag(3.0, "ppo", "for a reply that parses", low=-inf, needs=CRITIC)
    invalid_reward: float = flag(-2.0, "ppo", "for one that does not", low=-inf, needs=CRITIC)
    reference_weight: float = flag(0.0, "ppo", "weight of the KL to the warm start", needs=REFERENCE)
    reference: str = flag("", "ppo", "that warm start, if not --model", alone=True, needs=REFERENCE)

    def uses(self, name: str) -> bool:
        """Whether a setting counts in this run."""
        needs = FIELDS[name].metadata.get("needs")
        return needs is None or needs.met(self)

    @property
    def has_critic(self) -> bool:
        return "value_weight" in ALGORITHMS[self.algo]

    @property
    def compares_groups(self) -> bool:
        return "group_size" in ALGORITHMS[self.algo]

    @property
    def distils(self) -> bool:
        return self.algo == "opd"

    @property
    def has_teacher(self) -> bool:
        return self.guidance in ("kl", "sft") or self.distils

    @property
    def outside_teacher(self) -> bool:
        return self.teacher not in ("merged", "static")

    @property
    def guides_by_loss(self) -> bool:
        return self.guidance == "kl" and self.placement == "loss"

    @property
    def scores_in_update(self) -> bool:
        """Whether the update is one step, before which nothing needs old log-probs or values."""
        return self.epochs == self.minibatches == 1 and not self.has_critic and self.guidance != "kl"

    def evaluation(self) -> dict[str, Any]:
        """The settings that an evaluation has in place of training's."""
        seed = self.seed if self.eval_seed < 0 else self.eval_seed
        episodes = self.eval_episodes or self.episodes
        return {"seed": seed, "episodes": episodes, "group_size": 1, "temperature": self.eval_temperature}

    def env_options(self, train: bool) -> dict[str, Any]:
        files = {"data": self.data, "split": self.split}
        if not train:
            files = {"data": self.eval_data or self.data, "split": self.eval_split}
        named = {key: value for key, value in files.items() if value}
        return named | self.task_option | {"train": train}

    def make_env(self, train: bool) -> envs.Task:
        return envs.make(self.task, **self.env_options(train))

    def make_pool(self, train: bool) -> Pool:
        return Pool(self.task, self.env_options(train), self.env_timeout, self.env_workers)


FIELDS = {field.name: field for field in dataclasses.fields(Config)}


def marked(mark: str) -> set[str]:
    return {name for name, field in FIELDS.items() if field.metadata.get(mark)}


def dashed(name: str) -> str:
    """A setting's flag."""
    return "--" + name.removesuffix("_").replace("_", "-")


def seed_of(*parts: object) -> int:
    """Hash a run's seed and the name of a random choice. So a run has no random state to save."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())
