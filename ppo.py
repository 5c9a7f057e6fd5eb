"""PPO over turns: advantages, the loss and the optimiser steps of one iteration.

    python ppo.py --rollouts guided --model agent --out updated

The output is a model, or an adapter. Its folder learner/ holds the value head and the optimiser, and a later ppo.py
on that model goes on from them.
"""

import config

if __name__ == "__main__":
    config.flags("ppo", __doc__)

import math
import random
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import episodes as records
import model
import parallel
import weights
from config import Config, seed_of
from envs import UserError
from episodes import Episode, Row, mean, rows_of, turns_of
from model import Policy
from parallel import DEVICE
from score import Sampling, Scores, cross_entropy, micro_batches, review, warn_if_off_policy


class Learner:
    """The agent, and what trains it: the value head and the optimiser."""

    def __init__(self, agent: Policy, cfg: Config) -> None:
        self.agent = agent
        torch.manual_seed(seed_of(cfg.seed, "value head"))
        width = agent.head.in_features
        layers = [nn.Linear(width, 1024), nn.ReLU(), nn.Linear(1024, 512), nn.ReLU(), nn.Linear(512, 1), nn.Flatten(0)]
        self.value_head = nn.Sequential(*layers).to(DEVICE)
        self.params = agent.trainable() | dict(self.value_head.named_parameters("value_head"))
        groups = [group | {"peak": cfg.lr} for group in parallel.groups(agent.trainable().values())]
        groups.append({"params": list(self.value_head.parameters()), "peak": cfg.value_lr})
        self.optimiser = torch.optim.Adam(groups, eps=1e-7, fused=True)
        for param in self.params.values():  # made now, so that restoring is a copy into state()
            zeros = {name: torch.zeros_like(param) for name in ("exp_avg", "exp_avg_sq")}
            self.optimiser.state[param] = {"step": torch.zeros((), device=DEVICE), **zeros}

    def state(self) -> dict[str, Tensor]:
        """All that training keeps beside the agent's own weights."""
        moments = {
            f"adam.{n}.{key}": value for n, p in self.params.items() for key, value in self.optimiser.state[p].items()
        }
        return moments | dict(self.value_head.named_parameters("value_head"))


def gae(rewards: list[float], values: list[float], last: float, gamma: float, lam: float) -> list[float]:
    """A_t = d_t + gamma lambda A_(t+1), where d_t = r_t + gamma V_(t+1) - V_t, and `last` is V after the last turn."""
    advantages, running = [], 0.0
    for reward, value, following in reversed(list(zip(rewards, values, [*values[1:], last], strict=True))):
        running = reward + gamma * following - value + gamma * lam * running
        advantages.append(running)
    return advantages[::-1]


def ppo_advantages(episodes: list[Episode], cfg: Config) -> float:
    """Fill in each turn's value target and advantage. Returns the share of the targets' variance that V explains.

    target    = V + GAE(r - beta K [reward placement]) + format reward
    advantage = standardise(target - V - beta K [advantage placement])
    """
    in_reward, in_advantage = (cfg.beta, 0.0) if cfg.placement == "reward" else (0.0, cfg.beta)
    for episode in episodes:
        turns, last = episode.turns, episode.last.turns[0].value if episode.last else 0.0
        rewards = [turn.reward - in_reward * turn.kl for turn in turns]
        for turn, gain in zip(
            turns, gae(rewards, [t.value for t in turns], last, cfg.gamma, cfg.gae_lambda), strict=True
        ):
            turn.value_target = turn.value + gain + (cfg.invalid_reward if turn.action is None else cfg.valid_reward)
    turns = turns_of(rows_of(episodes))
    targets, values, kls = np.array([(turn.value_target, turn.value, turn.kl) for turn in turns]).T
    raw = targets - values - in_advantage * kls
    for turn, advantage in zip(turns, (raw - raw.mean()) / (raw.std() + 1e-8), strict=True):
        turn.advantage = float(advantage)
    return float(1 - (targets - values).var() / (targets.var() + 1e-8))


def surrogate(log_ratio: Tensor, advantage: Tensor, clip: float) -> Tensor:
    """-min(rho A, clip(rho, 1 - eps, 1 + eps) A), with rho = exp(log_ratio)."""
    ratio = log_ratio.clamp(max=20).exp()  # past this the gradient clip decides the step anyway, and exp stays finite
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)


def value_loss(value: Tensor, old: Tensor, target: Tensor, clip: float) -> Tensor:
    """max((V - target)^2, (V_old + clip(V - V_old, -eps, eps) - target)^2) / 2."""
    clipped = old + (value - old).clamp(-clip, clip)
    return torch.maximum((value - target).square(), (clipped - target).square()) / 2


def losses(learner: Learner, rows: list[Row], cfg: Config) -> dict[str, Tensor]:
    """One micro-batch's losses and statistics, each summed over its turns.

    A turn has one ratio, from log p = w sum(thought tokens) + sum(action tokens).
    """
    scores = Scores(learner.agent, rows, Sampling.of(cfg))
    old = torch.tensor([logprob for turn in scores.turns for logprob in turn.logprobs], device=DEVICE)
    per_turn = [(turn.advantage, turn.value, turn.value_target) for turn in scores.turns]
    advantage, old_value, target = torch.tensor(per_turn, device=DEVICE).T

    log_ratio = scores.by_turn(torch.where(scores.in_thought, cfg.thought_weight, 1.0) * (scores.logprobs() - old))
    state = scores.hidden[scores.first].float()  # of the last prompt token
    value = learner.value_head(state.detach() if cfg.detach_value else state)
    drift = log_ratio.detach().clamp(max=20).expm1()
    return {
        "policy_loss": surrogate(log_ratio, advantage, cfg.clip).sum(),
        "value_loss": value_loss(value, old_value, target, cfg.value_clip).sum(),
        "clip_fraction": (drift.abs() > cfg.clip).sum(),
        "approx_kl": (drift - log_ratio.detach()).sum(),
    }


def backward(learner: Learner, rows: list[Row], targets: list[Row], cfg: Config) -> dict[str, float]:
    """Accumulate one minibatch's gradient. Sums are divided by global counts, so no way of splitting it matters."""
    stats: dict[str, Any] = defaultdict(float)
    turns = len(turns_of(rows))
    for batch, weight in micro_batches(rows, cfg.token_budget):
        parts = {name: total * (weight / turns) for name, total in losses(learner, batch, cfg).items()}
        (parts["policy_loss"] + cfg.value_weight * parts["value_loss"]).backward()
        for name, part in parts.items():
            stats[name] += part.detach()
    for part in cross_entropy(learner.agent, targets, cfg.token_budget):
        (cfg.sft_weight * part).backward()
        stats["target_loss"] += part.detach()
    return dict(zip(stats, (parallel.total(torch.stack(list(stats.values()))) / parallel.WORLD).tolist(), strict=True))


def cosine(cfg: Config, progress: float) -> float:
    """The share of the first learning rate that is left at this point of the run."""
    floor = min(1.0, cfg.final_lr / cfg.lr) if cfg.lr else 1.0
    return floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2


def update(
    learner: Learner, episodes: list[Episode], targets: list[Row], cfg: Config, progress: float
) -> dict[str, float]:
    """Train on reviewed episodes. Each row is paired with one of the `targets`, if there are any, drawn uniformly."""
    episodes = [episode for episode in episodes if episode.rows]
    explained = ppo_advantages(episodes, cfg)
    for group in learner.optimiser.param_groups:
        group["lr"] = group["peak"] * cosine(cfg, progress)
    rows, rng = rows_of(episodes), random.Random(seed_of(cfg.seed, "minibatches", learner.agent.version))
    count = min(cfg.minibatches, len(rows))
    orders = [rng.sample(rows, len(rows)) for _ in range(cfg.epochs)]  # the same on all ranks
    steps = []
    for minibatch in parallel.progress("update", [order[i::count] for order in orders for i in range(count)]):
        stats = backward(learner, minibatch, rng.choices(targets, k=len(minibatch)) if targets else [], cfg)
        steps.append(stats | {"grad_norm": parallel.step(learner.optimiser, cfg.grad_clip, sum(stats.values()))})
    taken = [step for step in steps if math.isfinite(step["grad_norm"])]
    if not taken:
        raise UserError("no step of this iteration had a finite loss and gradient; check the rewards and --lr")
    learner.agent.version += 1
    averages = {name: mean(step[name] for step in taken) for name in taken[0]}
    return averages | {
        "entropy": mean(turn.entropy for turn in turns_of(rows)),
        "explained_variance": explained,
        "skipped_steps": len(steps) - len(taken),
        "lr": cfg.lr * cosine(cfg, progress),
    }


def main(given: dict[str, Any]) -> dict[str, Any]:
    cfg = records.settings(given)
    weights.check_new(cfg.out)
    learner = Learner(model.load_trainable(cfg.model, cfg), cfg)
    episodes, targets = records.load(cfg.rollouts, learner.agent.chat.fingerprint)
    if (saved := Path(cfg.model, "learner")).is_dir():
        weights.restore(learner.state(), saved)
    gap = review(learner.agent, learner.value_head, episodes, cfg)
    warn_if_off_policy(gap, learner.agent)
    if not cfg.train:
        config.say("warning: these rollouts follow the evaluation rules; rollout.py --train plays the training rules")
    stats = update(learner, episodes, targets, cfg, progress=0.0)
    with weights.atomic(cfg.out) as folder:
        learner.agent.write(folder)
        weights.write_shards(learner.state().items(), folder and folder / "learner")
    return {**stats, "logprob_gap": gap, "out": cfg.out}


if __name__ == "__main__":
    parallel.launch("ppo", main)
