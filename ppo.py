"""The update: advantages, one loss and the optimiser steps of an iteration, for PPO over turns and for GRPO.

    python ppo.py --rollouts guided --model agent --out updated

The output is a model, or an adapter. Its folder learner/ holds the value head and the optimiser, and a later ppo.py
on that model goes on from them.
"""

import config

if __name__ == "__main__":
    config.flags("ppo", __doc__)

import itertools
import math
import random
from collections import defaultdict
from collections.abc import Iterator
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
    """The agent, and what trains it: the optimiser and, under PPO, the value head."""

    def __init__(self, agent: Policy, cfg: Config) -> None:
        self.agent, self.value_head = agent, value_head(agent.head.in_features, cfg) if cfg.algo == "ppo" else None
        self.own = dict(self.value_head.named_parameters("value_head")) if self.value_head else {}
        self.params = agent.trainable() | self.own
        groups = [group | {"peak": cfg.lr} for group in parallel.groups(agent.trainable().values())]
        groups += [group | {"peak": cfg.value_lr} for group in parallel.groups(self.own.values())]
        eps = 1e-7 if self.value_head else 1e-8  # RL4VLM's, and torch's
        self.optimiser = torch.optim.AdamW(groups, eps=eps, weight_decay=cfg.weight_decay, fused=True)
        for param in self.params.values():  # made now, so that restoring is a copy into state()
            zeros = {name: torch.zeros_like(param) for name in ("exp_avg", "exp_avg_sq")}
            self.optimiser.state[param] = {"step": torch.zeros((), device=DEVICE), **zeros}

    def state(self) -> dict[str, Tensor]:
        """All that training keeps beside the agent's own weights."""
        moments = {name: self.optimiser.state[param] for name, param in self.params.items()}
        return {f"adam.{name}.{key}": value for name in moments for key, value in moments[name].items()} | self.own


def value_head(width: int, cfg: Config) -> nn.Module:
    torch.manual_seed(seed_of(cfg.seed, "value head"))
    layers = [nn.Linear(width, 1024), nn.ReLU(), nn.Linear(1024, 512), nn.ReLU(), nn.Linear(512, 1), nn.Flatten(0)]
    return nn.Sequential(*layers).to(DEVICE)


def gae(rewards: list[float], values: list[float], last: float, gamma: float, lam: float) -> list[float]:
    """A_t = d_t + gamma lambda A_(t+1), where d_t = r_t + gamma V_(t+1) - V_t, and `last` is V after the last turn."""
    advantages, running = [], 0.0
    for reward, value, following in reversed(list(zip(rewards, values, [*values[1:], last], strict=True))):
        running = reward + gamma * following - value + gamma * lam * running
        advantages.append(running)
    return advantages[::-1]


def ppo_advantages(episodes: list[Episode], cfg: Config) -> dict[str, float]:
    """Fill in each turn's value target and advantage.

    target    = V + GAE(r - beta K [reward placement]) + format reward
    advantage = standardise(target - V - beta K [advantage placement])
    """
    in_reward, in_advantage = (cfg.beta, 0.0) if cfg.placement == "reward" else (0.0, cfg.beta)
    for episode in episodes:
        turns, last = episode.turns, episode.last.turns[0].value if episode.last else 0.0
        rewards = [turn.reward - in_reward * turn.kl for turn in turns]
        gains = gae(rewards, [turn.value for turn in turns], last, cfg.gamma, cfg.gae_lambda)
        for turn, gain in zip(turns, gains, strict=True):
            turn.value_target = turn.value + gain + (cfg.invalid_reward if turn.action is None else cfg.valid_reward)
    turns = turns_of(rows_of(episodes))
    targets, values, kls = np.array([(turn.value_target, turn.value, turn.kl) for turn in turns]).T
    raw = targets - values - in_advantage * kls
    for turn, advantage in zip(turns, (raw - raw.mean()) / (raw.std() + 1e-8), strict=True):
        turn.advantage = float(advantage)
    return {"explained_variance": float(1 - (targets - values).var() / (targets.var() + 1e-8))}


def grpo_advantages(episodes: list[Episode], cfg: Config) -> dict[str, float]:
    """advantage = (R - its group's mean) / (its group's std + 1e-6) - beta K, where R is the episode's return.

    An episode that ran out of tokens has R = 0 and no weight in the loss, but counts in its group.
    """
    groups = defaultdict(list)
    for episode in episodes:
        groups[episode.group].append(episode)
    spreads = []
    for group in groups.values():
        returns = np.array([0.0 if e.cut else sum(turn.reward for turn in e.turns) for e in group])
        spreads.append(returns.std(ddof=1) if len(group) > 1 else 0.0)  # its env may have lost the others
        for episode, advantage in zip(group, (returns - returns.mean()) / (spreads[-1] + 1e-6), strict=True):
            for turn in episode.turns:
                turn.advantage, turn.weight = float(advantage) - cfg.beta * turn.kl, float(not episode.cut)
    return {"flat_groups": mean(float(spread < 1e-9) for spread in spreads), "masked": mean(e.cut for e in episodes)}


def surrogate(log_ratio: Tensor, advantage: Tensor, low: float, high: float, dual: float = 0.0) -> Tensor:
    """-min(rho A, clip(rho, 1 - low, 1 + high) A), with rho = exp(log_ratio). With a dual clip, at most dual |A|."""
    ratio = log_ratio.clamp(max=20).exp()  # past this the gradient clip decides the step anyway, and exp stays finite
    loss = -torch.minimum(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)
    return loss.clamp(max=dual * advantage.abs()) if dual else loss


def reference_kl(d: Tensor) -> Tensor:
    """min(e^d - d - 1, 10), with d = log p_reference - log p_agent."""
    return (d.clamp(max=20).expm1() - d.clamp(max=20)).clamp(max=10)


def value_loss(value: Tensor, old: Tensor, target: Tensor, clip: float) -> Tensor:
    """max((V - target)^2, (V_old + clip(V - V_old, -eps, eps) - target)^2) / 2."""
    clipped = old + (value - old).clamp(-clip, clip)
    return torch.maximum((value - target).square(), (clipped - target).square()) / 2


def losses(learner: Learner, anchor: Policy | None, rows: list[Row], cfg: Config) -> dict[str, Tensor]:
    """One micro-batch's loss, with its parts and statistics. Each is a weighted sum over the ratios.

    PPO has one ratio a turn, from log p = w sum(thought tokens) + sum(action tokens). GRPO has one a token.
    The anchor is the reference.
    """
    with torch.no_grad():
        anchored = anchor and Scores(anchor, rows, Sampling.of(cfg))
    scores = Scores(learner.agent, rows, Sampling.of(cfg))
    logprobs = scores.logprobs()
    log_ratio, advantage, weight = logprobs - scores.old_logprobs(), scores.field("advantage"), scores.field("weight")
    if cfg.algo == "ppo":
        log_ratio = scores.by_turn(torch.where(scores.in_thought, cfg.thought_weight, 1.0) * log_ratio)
    else:
        advantage, weight = advantage[scores.turn], weight[scores.turn]

    low, high, drift = cfg.clip, cfg.clip_high or cfg.clip, log_ratio.detach().clamp(max=20).expm1()
    parts = {"clip_fraction": (drift < -low) | (drift > high), "approx_kl": drift - log_ratio.detach()}
    loss = parts["policy_loss"] = surrogate(log_ratio, advantage, low, high, cfg.dual_clip)
    if learner.value_head:
        state = scores.hidden[scores.first].float()  # of the last prompt token
        value = learner.value_head(state.detach() if cfg.detach_value else state)
        parts["value_loss"] = value_loss(value, scores.field("value"), scores.field("value_target"), cfg.value_clip)
        loss = loss + cfg.value_weight * parts["value_loss"]
    if anchored:
        parts["reference_kl"] = reference_kl(anchored.logprobs() - logprobs)
        loss = loss + cfg.reference_weight * parts["reference_kl"]
    return {name: (weight * part).sum() for name, part in (parts | {"loss": loss}).items()}


def backward(learner: Learner, anchor: Policy | None, rows: list[Row], targets: list[Row], cfg: Config) -> dict:
    """Accumulate one minibatch's gradient. Sums are divided by global counts, so no way of splitting it matters."""
    stats: dict[str, Any] = defaultdict(float)
    total = sum(turn.weight * (1 if cfg.algo == "ppo" else turn.end - turn.start) for turn in turns_of(rows)) or 1.0
    for batch, share in micro_batches(rows, cfg.token_budget):
        parts = {name: part * (share / total) for name, part in losses(learner, anchor, batch, cfg).items()}
        parts["loss"].backward()
        for name, part in parts.items():
            stats[name] += part.detach()
    for part in cross_entropy(learner.agent, targets, cfg.token_budget):
        (cfg.sft_weight * part).backward()
        stats["target_loss"] += part.detach()
    return dict(zip(stats, (parallel.total(torch.stack(list(stats.values()))) / parallel.WORLD).tolist(), strict=True))


def rate(cfg: Config, iteration: int) -> float:
    """The share of --lr at an iteration, counted from 1: a linear warm-up, times a cosine down to --final-lr."""
    floor = min(1.0, cfg.final_lr / cfg.lr) if cfg.lr else 1.0
    cosine = floor + (1 - floor) * (1 + math.cos(math.pi * (iteration - 1) / cfg.iterations)) / 2
    return cosine * min(1.0, iteration / max(1.0, cfg.warm_up * cfg.iterations))


def minibatches(episodes: list[Episode], cfg: Config, rng: random.Random) -> Iterator[list[Row]]:
    """Each epoch cuts one permutation, which is the same on all ranks: of the rows or, under GRPO, of the groups."""
    units = [[row] for row in rows_of(episodes)]
    if cfg.algo == "grpo":
        units = [rows_of(group) for _, group in itertools.groupby(episodes, lambda episode: episode.group)]
    count = min(cfg.minibatches, len(units))
    for order in [rng.sample(units, len(units)) for _ in range(cfg.epochs)]:
        yield from ([row for unit in order[i::count] for row in unit] for i in range(count))


def update(
    learner: Learner, anchor: Policy | None, episodes: list[Episode], targets: list[Row], cfg: Config, share: float = 1
) -> dict[str, float]:
    """Train on reviewed episodes, at a share of --lr. Each row is paired with one of any `targets`, drawn uniformly."""
    episodes = [episode for episode in episodes if episode.rows]
    stats = ppo_advantages(episodes, cfg) if cfg.algo == "ppo" else grpo_advantages(episodes, cfg)
    for group in learner.optimiser.param_groups:
        group["lr"] = group["peak"] * share
    rng, steps = random.Random(seed_of(cfg.seed, "minibatches", learner.agent.version)), []
    for rows in parallel.progress("update", list(minibatches(episodes, cfg, rng))):
        step = backward(learner, anchor, rows, rng.choices(targets, k=len(rows)) if targets else [], cfg)
        steps.append(step | {"grad_norm": parallel.step(learner.optimiser, cfg.grad_clip, sum(step.values()))})
    taken = [step for step in steps if math.isfinite(step["grad_norm"])]
    if not taken:
        raise UserError("no step of this iteration had a finite loss and gradient; check the rewards and --lr")
    learner.agent.version += 1
    stats |= {name: mean(step[name] for step in taken) for name in taken[0]}
    entropy = mean(turn.entropy for turn in turns_of(rows_of(episodes)))
    return stats | {"entropy": entropy, "skipped_steps": len(steps) - len(taken), "lr": cfg.lr * share}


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
    anchor = model.load_frozen(cfg.reference or cfg.model, cfg) if cfg.reference_weight else None
    stats = update(learner, anchor, episodes, targets, cfg)
    with weights.atomic(cfg.out) as folder:
        learner.agent.write(folder)
        weights.write_shards(learner.state().items(), folder and folder / "learner")
    return {**stats, "logprob_gap": gap, "out": cfg.out}


if __name__ == "__main__":
    parallel.launch("ppo", main)
