"""What trains the agent: the optimiser, the value head and the schedule of the learning rate."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from envs import UserError
from gtr_turbo import parallel
from gtr_turbo.config import Config, seed_of
from gtr_turbo.parallel import DEVICE
from gtr_turbo.policy import Policy, wide
from gtr_turbo.records import mean

LOSS_SCALE = 2.0**16  # in fp16, small gradients would otherwise round to zero


def adamw(groups: list[dict[str, Any]], **options: Any) -> torch.optim.AdamW:
    """AdamW with its moments made now, and not at the first step, so that resuming can fill them."""
    optimiser = torch.optim.AdamW(groups, fused=True, **options)
    for param in (param for group in groups for param in group["params"]):
        zeros = {name: torch.zeros_like(param) for name in ("exp_avg", "exp_avg_sq")}
        optimiser.state[param] = {"step": torch.zeros((), device=DEVICE), **zeros}
    return optimiser


def moments(optimiser: torch.optim.AdamW, params: dict[str, Any]) -> dict[str, Tensor]:
    states = {name: optimiser.state[param] for name, param in params.items()}
    return {f"adam.{name}.{key}": x for name, state in states.items() for key, x in state.items()}


class Learner:
    """The agent with its optimiser and any value head, and the frozen models that its loss needs."""

    def __init__(self, agent: Policy, cfg: Config) -> None:
        self.agent, self.grad_clip = agent, cfg.grad_clip
        self.teacher: Policy | None = None  # under --placement loss and --algo opd
        self.reference: Policy | None = None  # under GRPO: the warm start
        self.value_head = value_head(agent.head.in_features, cfg) if cfg.has_critic else None
        self.critic = dict(self.value_head.named_parameters("value_head")) if self.value_head else {}
        self.params = agent.trainable() | self.critic
        self.loss_scale, self.overflows = 1.0, 0  # of the update in hand; only fp16 changes them

        groups = []
        for params, peak_lr in ((agent.trainable(), cfg.lr), (self.critic, cfg.value_lr)):
            groups += [group | {"peak": peak_lr} for group in parallel.param_groups(params.values())]
        eps = 1e-7 if self.value_head else 1e-8  # RL4VLM's, and torch's
        self.optimiser = adamw(groups, eps=eps, weight_decay=cfg.weight_decay)

    def prepare(self, lr_scale: float) -> None:
        """Set the learning rates for an update. The loss scale starts afresh, so it is never saved."""
        for group in self.optimiser.param_groups:
            group["lr"] = group["peak"] * lr_scale
        self.loss_scale = LOSS_SCALE if self.agent.dtype == torch.float16 else 1.0
        self.overflows = 0

    def step(self, backward: Callable[[], dict[str, float]]) -> dict[str, float]:
        """Take a step on the gradient that `backward` accumulates. Returns its statistics.

        If the gradient overflows fp16, the step is taken again with a lower loss scale.
        """
        while True:
            stats = backward()
            loss = sum(stats.values())
            norm = parallel.step(self.optimiser, self.grad_clip, wide(self.agent.dtype), loss, self.loss_scale)
            overflowed = math.isfinite(loss) and not math.isfinite(norm)
            if not overflowed or self.loss_scale == 1:
                return stats | {"grad_norm": norm}
            self.loss_scale /= 4
            self.overflows += 1

    def finish(self, steps: list[dict[str, float]]) -> dict[str, float]:
        """Count an update as done, and return the means of its steps' statistics."""
        taken = [step for step in steps if math.isfinite(step["grad_norm"])]
        if not taken:
            advice = "check the rewards, --lr and --dtype"
            raise UserError(f"no step of this iteration had a finite loss and gradient; {advice}")
        self.agent.version += 1
        metrics = {name: mean(step[name] for step in taken) for name in taken[0]}
        if self.agent.dtype == torch.float16:
            metrics |= {"loss_scale": self.loss_scale, "overflows": self.overflows}
        return metrics | {"steps": len(taken), "skipped_steps": len(steps) - len(taken)}

    def state(self) -> dict[str, Tensor]:
        """What a run saves besides the agent's weights: Adam's moments and the value head."""
        return moments(self.optimiser, self.params) | self.critic


def value_head(width: int, cfg: Config) -> nn.Module:
    """RL4VLM's critic, an MLP from hidden states [turns, width] to values [turns]."""
    torch.manual_seed(seed_of(cfg.seed, "value head"))
    layers = [nn.Linear(width, 1024), nn.ReLU(), nn.Linear(1024, 512), nn.ReLU(), nn.Linear(512, 1), nn.Flatten(0)]
    return nn.Sequential(*layers).to(DEVICE)


def lr_scale(cfg: Config, iteration: int) -> float:
    """The factor of --lr at an iteration, from 1: a linear warm-up times a cosine to --final-lr."""
    warm_up = min(1.0, iteration / max(1.0, cfg.warm_up * cfg.iterations))
    floor = min(1.0, cfg.final_lr / cfg.lr) if cfg.lr else 1.0
    angle = min(math.pi, math.pi * (iteration - 1) / (cfg.cosine_share * cfg.iterations))
    cosine = floor + (1 - floor) * (1 + math.cos(angle)) / 2
    return cosine * warm_up
