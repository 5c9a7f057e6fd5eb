"""The update: one loss, and the optimiser steps of an iteration, for PPO, GRPO and on-policy distillation.

    python ppo.py --rollouts guided --model agent --out updated
    python ppo.py --rollouts played --model agent --teacher larger --out updated    # after rollout.py --algo opd

The output is a model, or an adapter. Its folder learner/ holds the value head and the optimiser, and a later ppo.py
on that model goes on from them.
"""

import cli

if __name__ == "__main__":
    cli.flags("ppo", __doc__)

import functools
import math
import random
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import episodes as records
import model
import parallel
import precision
import weights
from advantages import grpo_advantages, ppo_advantages
from chat import check_teacher
from config import Config, seed_of
from envs import UserError
from episodes import Episode, Row, mean, rows_of, turns_of
from guidance import Lesson, kl_guidance
from model import Policy
from parallel import DEVICE
from score import (
    Sampling,
    Scores,
    cross_entropy,
    micro_batches,
    publish,
    reverse_kl,
    review,
    top_kl,
    warn_if_off_policy,
)


class Learner:
    """The agent, and what trains it: the optimiser and, under PPO, the value head."""

    def __init__(self, agent: Policy, cfg: Config) -> None:
        self.agent, self.value_head = agent, value_head(agent.head.in_features, cfg) if cfg.algo == "ppo" else None
        self.own = dict(self.value_head.named_parameters("value_head")) if self.value_head else {}
        self.params = agent.trainable() | self.own
        self.loss_scale, self.overflows = 1.0, 0  # of the update in hand; only fp16 changes them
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


def surrogate(log_ratio: Tensor, advantage: Tensor, cfg: Config) -> Tensor:
    """-min(rho A, clip(rho, 1 - low, 1 + high) A), with rho = exp(log_ratio). With a dual clip c, at most c |A|."""
    ratio = log_ratio.clamp(max=20).exp()  # past this the gradient clip decides the step anyway, and exp stays finite
    clipped = ratio.clamp(1 - cfg.clip, 1 + (cfg.clip_high or cfg.clip))
    loss = -torch.minimum(ratio * advantage, clipped * advantage)
    return loss.clamp(max=cfg.dual_clip * advantage.abs()) if cfg.dual_clip else loss


def reference_kl(d: Tensor) -> Tensor:
    """min(e^d - d - 1, 10), with d = log p_reference - log p_agent."""
    return (d.clamp(max=20).expm1() - d.clamp(max=20)).clamp(max=10)


def value_loss(value: Tensor, old: Tensor, target: Tensor, clip: float) -> Tensor:
    """max((V - target)^2, (V_old + clip(V - V_old, -eps, eps) - target)^2) / 2."""
    clipped = old + (value - old).clamp(-clip, clip)
    return torch.maximum((value - target).square(), (clipped - target).square()) / 2


def distillation(scores: Scores, teacher: Scores, cfg: Config) -> tuple[Tensor, Tensor]:
    """Each token's loss, and its estimate of the reverse KL to the teacher.

    `sampled` is the clipped surrogate with A = log p_teacher - log p_old. The others differentiate the KL itself.
    """
    if cfg.estimator == "sampled":
        old = scores.old_logprobs()
        kl = old - teacher.logprobs()
        return surrogate(scores.logprobs() - old, -kl, cfg), kl
    kl = scores.against(teacher, reverse_kl if cfg.estimator == "exact" else functools.partial(top_kl, k=cfg.top_k))
    return kl, kl.detach()


def log_ratios(scores: Scores, logprobs: Tensor, cfg: Config) -> Tensor:
    """log(p / p_old): [tokens] or, under PPO, [turns], with log p = w sum(thought tokens) + sum(action tokens)."""
    log_ratio = logprobs - scores.old_logprobs()  # [tokens]
    if cfg.algo == "ppo":
        return scores.by_turn(torch.where(scores.in_thought, cfg.thought_weight, 1.0) * log_ratio)
    return log_ratio


def outside_clip(log_ratio: Tensor, cfg: Config) -> Tensor:
    drift = log_ratio.expm1()
    return (drift < -cfg.clip) | (drift > (cfg.clip_high or cfg.clip))


@torch.no_grad()
def rounding_clip_fraction(agent: Policy, episodes: list[Episode], cfg: Config) -> float:
    """The share of ratios that leave the clip when the agent moves by next to nothing, over about 64 reviewed rows."""
    rows, outside = rows_of(episodes), []
    with precision.nudged(agent.trainable().values()):
        for batch, share in micro_batches(rows[:: max(1, len(rows) // 64)], cfg.token_budget):
            scores = Scores(agent, batch, Sampling.of(cfg))
            outside += outside_clip(log_ratios(scores, scores.logprobs(), cfg), cfg).tolist() if share else []
    return mean(parallel.gather(outside))


def losses(
    learner: Learner, anchor: Policy | None, rows: list[Row], cfg: Config, lesson: Lesson | None = None
) -> dict[str, Tensor]:
    """One micro-batch's loss, with its parts and statistics, each a weighted sum over segments.

    Under PPO a segment is a turn. Otherwise it is a token.
    The anchor is what the loss pulls towards: GRPO's reference, or the teacher of a distillation.
    """
    with torch.no_grad():
        anchored = Scores(anchor, rows, Sampling.of(cfg)) if anchor else None
    scores = Scores(learner.agent, rows, Sampling.of(cfg))
    segment = slice(None) if cfg.algo == "ppo" else scores.turn
    advantage, weight = scores.field("advantage")[segment], scores.field("weight")[segment]

    if anchored and cfg.algo == "opd":
        loss, kl = distillation(scores, anchored, cfg)
        by_turn = scores.split(kl)
        scores.record(token_kl=by_turn, kl=list(map(mean, by_turn)))
        return {"loss": (weight * loss).sum()}

    logprobs = scores.logprobs()
    log_ratio = log_ratios(scores, logprobs, cfg)
    moved = log_ratio.detach()
    parts = {"clip_fraction": outside_clip(moved, cfg), "approx_kl": moved.clamp(max=20).expm1() - moved}
    loss = parts["policy_loss"] = surrogate(log_ratio, advantage, cfg)
    if learner.value_head:
        state = scores.hidden[scores.first].float()  # of the last prompt token
        value = learner.value_head(state.detach() if cfg.detach_value else state)
        parts["value_loss"] = value_loss(value, scores.field("value"), scores.field("value_target"), cfg.value_clip)
        loss = loss + cfg.value_weight * parts["value_loss"]
    if anchored:
        parts["reference_kl"] = reference_kl(anchored.logprobs() - logprobs)
        loss = loss + cfg.reference_weight * parts["reference_kl"]
    if lesson:
        parts["thought_kl"] = lesson.kl(scores, cfg)[segment]
        loss = loss + cfg.beta * parts["thought_kl"]
    return {name: (weight * part).sum() for name, part in (parts | {"loss": loss}).items()}


def backward(
    learner: Learner,
    anchor: Policy | None,
    rows: list[Row],
    targets: list[Row],
    cfg: Config,
    lesson: Lesson | None = None,
) -> dict:
    """Accumulate one minibatch's gradient. Sums are divided by global counts, so no way of splitting it matters."""
    stats: dict[str, Any] = defaultdict(float)
    total = sum(turn.weight * (1 if cfg.algo == "ppo" else turn.tokens) for turn in turns_of(rows)) or 1.0
    batches = micro_batches(rows, cfg.token_budget)
    for batch, share in batches:
        parts = {name: part * (share / total) for name, part in losses(learner, anchor, batch, cfg, lesson).items()}
        (learner.loss_scale * parts["loss"]).backward()
        for name, part in parts.items():
            stats[name] += part.detach()
    if cfg.algo == "opd":
        publish(rows, batches, "kl", "token_kl")
    for part in cross_entropy(learner.agent, targets, cfg.token_budget):
        (learner.loss_scale * cfg.sft_weight * part).backward()
        stats["target_loss"] += part.detach()
    return dict(zip(stats, (parallel.total(torch.stack(list(stats.values()))) / parallel.WORLD).tolist(), strict=True))


def descend(
    learner: Learner,
    anchor: Policy | None,
    rows: list[Row],
    targets: list[Row],
    cfg: Config,
    lesson: Lesson | None = None,
) -> dict:
    """Take one optimiser step and return its statistics, or none if the agent is past --target-kl already.

    If the gradient overflows fp16, the step is taken again with a lower loss scale.
    """
    while True:
        stats = backward(learner, anchor, rows, targets, cfg, lesson)
        if cfg.target_kl and stats["approx_kl"] > cfg.target_kl:
            learner.optimiser.zero_grad()
            return {}
        loss = sum(stats.values())
        norm = parallel.step(learner.optimiser, cfg.grad_clip, loss, learner.loss_scale)
        overflowed = math.isfinite(loss) and not math.isfinite(norm)
        if not overflowed or learner.loss_scale == 1:
            return stats | {"grad_norm": norm}
        learner.loss_scale /= 4
        learner.overflows += 1


def rate(cfg: Config, iteration: int) -> float:
    """The share of --lr at an iteration, counted from 1: a linear warm-up, times a cosine down to --final-lr."""
    floor = min(1.0, cfg.final_lr / cfg.lr) if cfg.lr else 1.0
    angle = min(math.pi, math.pi * (iteration - 1) / (cfg.cosine_share * cfg.iterations))
    cosine = floor + (1 - floor) * (1 + math.cos(angle)) / 2
    return cosine * min(1.0, iteration / max(1.0, cfg.warm_up * cfg.iterations))


def minibatches(episodes: list[Episode], cfg: Config, rng: random.Random) -> Iterator[list[Row]]:
    """Each epoch cuts one permutation, which is the same on all ranks: of the rows or, under GRPO, of the groups."""
    units = [[row] for row in rows_of(episodes)]
    if cfg.algo == "grpo":
        units = [rows_of(group) for group in records.groups_of(episodes)]
    count = min(cfg.minibatches, len(units))
    for order in [rng.sample(units, len(units)) for _ in range(cfg.epochs)]:
        yield from ([row for unit in order[i::count] for row in unit] for i in range(count))


def update(
    learner: Learner,
    anchor: Policy | None,
    episodes: list[Episode],
    targets: list[Row],
    cfg: Config,
    share: float = 1,
    lesson: Lesson | None = None,
) -> dict[str, float]:
    """Train on reviewed episodes, at a share of --lr. Each row is paired with one of any `targets`, drawn uniformly."""
    episodes = [episode for episode in episodes if episode.rows]
    stats = {} if cfg.algo == "opd" else (ppo_advantages if cfg.algo == "ppo" else grpo_advantages)(episodes, cfg)
    if learner.agent.dtype != torch.float32 and cfg.algo != "opd":
        stats["rounding_clip_fraction"] = rounding_clip_fraction(learner.agent, episodes, cfg)
    scaled = learner.agent.dtype == torch.float16
    learner.loss_scale, learner.overflows = precision.LOSS_SCALE if scaled else 1.0, 0  # so there is none to save
    for group in learner.optimiser.param_groups:
        group["lr"] = group["peak"] * share
    rng, steps = random.Random(seed_of(cfg.seed, "minibatches", learner.agent.version)), []
    for rows in parallel.progress("update", list(minibatches(episodes, cfg, rng))):
        step = descend(learner, anchor, rows, rng.choices(targets, k=len(rows)) if targets else [], cfg, lesson)
        if not step:
            break
        steps.append(step)
    if not steps:
        raise UserError(f"--target-kl {cfg.target_kl} is under the noise of rounding, so no step can be taken")
    if scaled:
        stats |= {"loss_scale": learner.loss_scale, "overflows": learner.overflows}
    taken = [step for step in steps if math.isfinite(step["grad_norm"])]
    if not taken:
        raise UserError("no step of this iteration had a finite loss and gradient; check the rewards, --lr and --dtype")
    learner.agent.version += 1
    stats |= {name: mean(step[name] for step in taken) for name in taken[0]}
    entropy = mean(turn.entropy for turn in turns_of(rows_of(episodes)))
    return stats | {
        "entropy": entropy,
        "steps": len(taken),
        "skipped_steps": len(steps) - len(taken),
        "lr": cfg.lr * share,
    }


def main(given: dict[str, Any]) -> dict[str, Any]:
    cfg = records.settings(given)
    weights.check_new(cfg.out)
    if not cfg.guides_by_loss and ("teacher" in given) != (cfg.algo == "opd"):
        raise UserError("ppo.py takes --teacher M for rollouts of --algo opd or with --placement loss, and no others")
    if given.get("placement") == "loss" and not cfg.outside_teacher:
        raise UserError("--placement loss needs --teacher M, or rollouts that guidance.py has guided")
    learner = Learner(model.load_trainable(cfg.model, cfg), cfg)
    episodes, targets = records.load(cfg.rollouts, learner.agent.chat.fingerprint)
    if (saved := Path(cfg.model, "learner")).is_dir():
        weights.restore(learner.state(), saved)
    gap = review(learner.agent, learner.value_head, episodes, cfg)
    warn_if_off_policy(gap, learner.agent)
    if not cfg.train:
        cli.say("warning: these rollouts follow the evaluation rules; rollout.py --train plays the training rules")
    anchor = model.load_frozen(cfg.reference or cfg.model, cfg) if cfg.reference_weight else None
    if cfg.algo == "opd":
        check_teacher(cfg, learner.agent.chat)
        anchor = model.load_teacher(cfg.teacher, cfg)
    lesson = Lesson() if cfg.guides_by_loss and cfg.outside_teacher else None
    if lesson:  # the teacher is the one given here, or else the one that guidance.py was given
        check_teacher(cfg, learner.agent.chat)
        kl_guidance(learner.agent, model.load_teacher(cfg.teacher, cfg), episodes, cfg, lesson)
    stats = update(learner, anchor, episodes, targets, cfg, lesson=lesson)
    with weights.atomic(cfg.out) as folder:
        learner.agent.write(folder)
        weights.write_shards(learner.state().items(), folder and folder / "learner")
    return {**stats, "logprob_gap": gap, "out": cfg.out}


if __name__ == "__main__":
    parallel.launch("ppo", main)
