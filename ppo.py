"""The update: the losses of PPO, GRPO and on-policy distillation, and the optimiser steps of one iteration.

In:   episodes, with their rewards and any guidance, and the agent that played them.
Out:  the updated agent: a model, or an adapter. Its folder learner/ holds the value head and the optimiser,
      and a later ppo.py on that model goes on from them.

    python ppo.py --rollouts guided --model agent --out updated
    python ppo.py --rollouts played --model agent --teacher larger --out updated    # after rollout.py --algo opd
"""

import cli

if __name__ == "__main__":
    cli.flags("ppo", __doc__)

import functools
import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import episodes as records
import guidance
import model
import parallel
import precision
import score
import weights
from advantages import grpo_advantages, ppo_advantages
from chat import check_teacher
from config import Config, seed_of
from envs import UserError
from episodes import Episode, Row, groups_of, mean, rows_of, turns_of
from learner import Learner, rate, value_head  # noqa: F401 (released under this module's name)
from model import Policy
from score import Sampling, Scores, floats, micro_batches

Parts = dict[str, Tensor]  # a loss under "loss", beside its parts and statistics, which all become metrics

# The equations


def surrogate(log_ratio: Tensor, advantage: Tensor, cfg: Config) -> Tensor:
    """-min(rho A, clip(rho, 1 - low, 1 + high) A), with rho = exp(log_ratio). With a dual clip c, at most c |A|."""
    ratio = log_ratio.clamp(max=20).exp()  # past this the gradient clip decides the step anyway, and exp stays finite
    clipped = ratio.clamp(1 - cfg.clip, 1 + (cfg.clip_high or cfg.clip))
    loss = -torch.minimum(ratio * advantage, clipped * advantage)
    return loss.clamp(max=cfg.dual_clip * advantage.abs()) if cfg.dual_clip else loss


def value_loss(value: Tensor, old: Tensor, target: Tensor, clip: float) -> Tensor:
    """max((V - target)^2, (V_old + clip(V - V_old, -eps, eps) - target)^2) / 2."""
    clipped = old + (value - old).clamp(-clip, clip)
    return torch.maximum((value - target).square(), (clipped - target).square()) / 2


def reference_kl(d: Tensor) -> Tensor:
    """min(e^d - d - 1, 10), with d = log p_reference - log p_agent."""
    return (d.clamp(max=20).expm1() - d.clamp(max=20)).clamp(max=10)


def drift(log_ratio: Tensor, cfg: Config) -> Parts:
    """How far the agent has moved since it played: whether rho is outside the clip, and rho - 1 - log rho."""
    log_ratio = log_ratio.detach()
    change = log_ratio.clamp(max=20).expm1()  # rho - 1
    outside = (change < -cfg.clip) | (change > (cfg.clip_high or cfg.clip))
    return {"clip_fraction": outside, "approx_kl": change - log_ratio}


def distillation(scores: Scores, teacher: Scores, cfg: Config) -> tuple[Tensor, Tensor]:
    """Each token's loss and its estimate of KL(agent || teacher), both [tokens].

    `sampled` is the clipped surrogate with A = log p_teacher - log p_old. The others differentiate the KL itself.
    """
    if cfg.estimator == "sampled":
        old = scores.old_logprobs()
        kl = old - teacher.logprobs()
        return surrogate(scores.logprobs() - old, -kl, cfg), kl
    divergence = score.reverse_kl if cfg.estimator == "exact" else functools.partial(score.top_kl, k=cfg.top_k)
    kl = scores.against(teacher, divergence)
    return kl, kl.detach()


# The three algorithms. `scores` is the agent's pass over a micro-batch, and `anchor` a frozen model's over the same.


def ppo_loss(learner: Learner, scores: Scores, anchor: Scores | None, cfg: Config) -> Parts:
    """The clipped surrogate, with one ratio a turn, plus the value loss. Every part is [turns]."""
    log_ratio = scores.logprobs() - scores.old_logprobs()  # [tokens]
    weight = torch.where(scores.in_thought, cfg.thought_weight, 1.0)  # a long thought must not drown the action
    log_ratio = scores.by_turn(weight * log_ratio)  # [turns]
    policy = surrogate(log_ratio, floats(turn.advantage for turn in scores.turns), cfg)

    assert learner.value_head
    state = scores.hidden[scores.first].float()  # [turns, width], at the last token of each prompt
    value = learner.value_head(state.detach() if cfg.detach_value else state)  # [turns]
    old_value = floats(turn.value for turn in scores.turns)
    target = floats(turn.value_target for turn in scores.turns)
    critic = value_loss(value, old_value, target, cfg.value_clip)

    loss = policy + cfg.value_weight * critic
    return {**drift(log_ratio, cfg), "policy_loss": policy, "value_loss": critic, "loss": loss}


def grpo_loss(learner: Learner, scores: Scores, anchor: Scores | None, cfg: Config) -> Parts:
    """The clipped surrogate, with one ratio a token, plus a KL to the reference model. Every part is [tokens]."""
    logprobs = scores.logprobs()  # [tokens]
    log_ratio = logprobs - scores.old_logprobs()
    advantage = floats(turn.advantage for turn in scores.turns)[scores.turn]  # each token takes its turn's
    policy = surrogate(log_ratio, advantage, cfg)
    parts = {**drift(log_ratio, cfg), "policy_loss": policy, "loss": policy}

    if anchor:  # there is none at --reference-weight 0
        parts["reference_kl"] = reference_kl(anchor.logprobs() - logprobs)
        parts["loss"] = policy + cfg.reference_weight * parts["reference_kl"]
    return parts


def opd_loss(learner: Learner, scores: Scores, anchor: Scores | None, cfg: Config) -> Parts:
    """On-policy distillation: the KL to the teacher, who is the anchor. No reward enters it. It is [tokens]."""
    assert anchor
    loss, kl = distillation(scores, anchor, cfg)
    for turn, token_kl in zip(scores.turns, scores.split(kl), strict=True):  # TurnOPD's controllers read these
        turn.token_kl, turn.kl = token_kl, mean(token_kl)
    return {"loss": loss}


@dataclass(frozen=True)
class Algorithm:
    advantages: Callable[[list[Episode], Config], dict[str, float]]  # fills in the turns, and returns metrics
    loss: Callable[[Learner, Scores, Scores | None, Config], Parts]
    per_token: bool  # whether that loss has a term for each token, or one for each turn
    whole_groups: bool = False  # whether a minibatch keeps the episodes of a group together


ALGORITHMS = {  # config.ALGORITHMS has their default settings
    "ppo": Algorithm(ppo_advantages, ppo_loss, per_token=False),
    "grpo": Algorithm(grpo_advantages, grpo_loss, per_token=True, whole_groups=True),
    "opd": Algorithm(lambda episodes, cfg: {}, opd_loss, per_token=True),
}

# The update, from the inside out: a micro-batch, a minibatch, an optimiser step, an iteration.


def losses(learner: Learner, anchor: Policy | None, rows: list[Row], cfg: Config) -> Parts:
    """Run the agent on a micro-batch, and sum each part of its loss, weighted by `turn.weight`.

    The anchor is the frozen model that the loss pulls towards: GRPO's reference, or the teacher of a distillation.
    """
    algorithm = ALGORITHMS[cfg.algo]
    with torch.no_grad():
        anchored = Scores(anchor, rows, Sampling.of(cfg)) if anchor else None
    scores = Scores(learner.agent, rows, Sampling.of(cfg))
    parts = algorithm.loss(learner, scores, anchored, cfg)

    def as_terms(per_turn: Tensor) -> Tensor:
        """[turns] -> the shape of the loss."""
        return per_turn[scores.turn] if algorithm.per_token else per_turn

    # Under --placement loss, the teacher has left a lesson on each turn.
    if cfg.guides_by_loss and scores.turns[0].lesson:
        parts["thought_kl"] = as_terms(guidance.thought_kl(scores, cfg))
        parts["loss"] = parts["loss"] + cfg.beta * parts["thought_kl"]

    weight = as_terms(floats(turn.weight for turn in scores.turns))
    return {name: (weight * part).sum() for name, part in parts.items()}


def backward(learner: Learner, anchor: Policy | None, rows: list[Row], targets: list[Row], cfg: Config) -> dict:
    """Accumulate the gradient of a minibatch's mean loss, one micro-batch at a time. Returns each part's mean.

    Every sum is divided by the weight of the whole minibatch, so it does not matter how the ranks split it.
    """
    per_token = ALGORITHMS[cfg.algo].per_token
    total_weight = sum(turn.weight * (turn.tokens if per_token else 1) for turn in turns_of(rows)) or 1.0
    stats: dict[str, Any] = defaultdict(float)
    batches = micro_batches(rows, cfg.token_budget, learner.agent)
    for batch, factor in batches:
        parts = {name: part * (factor / total_weight) for name, part in losses(learner, anchor, batch, cfg).items()}
        (learner.loss_scale * parts["loss"]).backward()
        for name, part in parts.items():
            stats[name] += part.detach()
    score.publish(rows, batches)  # a loss may have written on its turns

    # SFT guidance and the corrector add a cross-entropy on their target thoughts.
    for part in score.cross_entropy(learner.agent, targets, cfg.token_budget):
        (learner.loss_scale * cfg.sft_weight * part).backward()
        stats["target_loss"] += part.detach()

    means = parallel.total(torch.stack(list(stats.values()))) / parallel.WORLD  # [parts]
    return dict(zip(stats, means.tolist(), strict=True))


def descend(learner: Learner, anchor: Policy | None, rows: list[Row], targets: list[Row], cfg: Config) -> dict:
    """Take one optimiser step and return its statistics.

    If the gradient overflows fp16, the step is taken again with a lower loss scale.
    """
    while True:
        stats = backward(learner, anchor, rows, targets, cfg)
        loss = sum(stats.values())
        norm = parallel.step(learner.optimiser, cfg.grad_clip, loss, learner.loss_scale)
        overflowed = math.isfinite(loss) and not math.isfinite(norm)
        if not overflowed or learner.loss_scale == 1:
            return stats | {"grad_norm": norm}
        learner.loss_scale /= 4
        learner.overflows += 1


def minibatches(episodes: list[Episode], cfg: Config, rng: random.Random) -> Iterator[list[Row]]:
    """Shuffle the rows for each epoch, and deal them into minibatches. Every rank draws the same ones."""
    if ALGORITHMS[cfg.algo].whole_groups:
        units = [rows_of(group) for group in groups_of(episodes)]
    elif cfg.whole_episodes:  # their turns then share a prefix
        units = [episode.rows for episode in episodes]
    else:
        units = [[row] for row in rows_of(episodes)]
    count = min(cfg.minibatches, len(units))
    for order in [rng.sample(units, len(units)) for _ in range(cfg.epochs)]:
        for i in range(count):
            yield [row for unit in order[i::count] for row in unit]


def update(
    learner: Learner, anchor: Policy | None, episodes: list[Episode], targets: list[Row], cfg: Config, share: float = 1
) -> dict[str, float]:
    """Train the agent on episodes that `score.review` has seen, at a share of --lr. Returns the update's metrics."""
    agent = learner.agent
    episodes = [episode for episode in episodes if episode.rows]  # an env may have lost some
    metrics = ALGORITHMS[cfg.algo].advantages(episodes, cfg)
    if agent.dtype != torch.float32 and not cfg.distils:
        metrics["rounding_clip_fraction"] = rounding_clip_fraction(learner, episodes, cfg)

    learner.prepare(share)
    rng = random.Random(seed_of(cfg.seed, "minibatches", agent.version))
    steps = []
    for rows in parallel.progress("update", list(minibatches(episodes, cfg, rng))):
        drawn = rng.choices(targets, k=len(rows)) if targets else []  # one target thought for each row
        steps.append(descend(learner, anchor, rows, drawn, cfg))

    taken = [step for step in steps if math.isfinite(step["grad_norm"])]
    if not taken:
        raise UserError("no step of this iteration had a finite loss and gradient; check the rewards, --lr and --dtype")
    agent.version += 1

    if agent.dtype == torch.float16:
        metrics |= {"loss_scale": learner.loss_scale, "overflows": learner.overflows}
    metrics["entropy"] = mean(turn.entropy for turn in turns_of(rows_of(episodes)))
    metrics |= {name: mean(step[name] for step in taken) for name in taken[0]}
    return metrics | {"steps": len(taken), "skipped_steps": len(steps) - len(taken), "lr": cfg.lr * share}


@torch.no_grad()
def rounding_clip_fraction(learner: Learner, episodes: list[Episode], cfg: Config) -> float:
    """The share of ratios that leave the clip when the agent moves by next to nothing, on a sample of about 64 rows."""
    rows, outside = rows_of(episodes), []
    sample = rows[:: max(1, len(rows) // 64)]
    with precision.nudged(learner.agent.trainable().values()):
        for batch, factor in micro_batches(sample, cfg.token_budget):
            parts = ALGORITHMS[cfg.algo].loss(learner, Scores(learner.agent, batch, Sampling.of(cfg)), None, cfg)
            outside += parts["clip_fraction"].tolist() if factor else []
    return mean(parallel.gather(outside))


def main(given: dict[str, Any]) -> dict[str, Any]:
    cfg = records.settings(given)
    weights.check_new(cfg.out)
    if not cfg.guides_by_loss and ("teacher" in given) != cfg.distils:
        raise UserError("ppo.py takes --teacher M for rollouts of --algo opd or with --placement loss, and no others")
    if given.get("placement") == "loss" and not cfg.outside_teacher:
        raise UserError("--placement loss needs --teacher M, or rollouts that guidance.py has guided")

    learner = Learner(model.load_trainable(cfg.model, cfg), cfg)
    agent = learner.agent
    episodes, targets = records.load(cfg.rollouts, agent.chat.fingerprint)
    if (saved := Path(cfg.model, "learner")).is_dir():
        weights.restore(learner.state(), saved)
    gap = score.review(agent, learner.value_head, episodes, cfg)
    score.warn_if_off_policy(gap, agent)
    if not cfg.train:
        cli.say("warning: these rollouts follow the evaluation rules; rollout.py --train plays the training rules")

    anchor = model.load_frozen(cfg.reference or cfg.model, cfg) if cfg.reference_weight else None
    if cfg.distils:
        check_teacher(cfg, agent.chat)
        anchor = model.load_teacher(cfg.teacher, cfg)
    elif cfg.guides_by_loss and cfg.outside_teacher:  # lessons are not stored, so the teacher gives them again
        check_teacher(cfg, agent.chat)
        stored = mean(turn.kl for turn in turns_of(rows_of(episodes)))
        now = guidance.kl_guidance(agent, model.load_teacher(cfg.teacher, cfg), episodes, cfg)
        if stored and "teacher" not in given and not math.isclose(now, stored, rel_tol=0.1, abs_tol=1e-4):
            cli.say(f"warning: K is {now:.3g}, but guidance.py found {stored:.3g}; has {cfg.teacher} changed?")

    metrics = update(learner, anchor, episodes, targets, cfg)
    with weights.atomic(cfg.out, new=True) as folder:
        agent.write(folder)
        weights.write_shards(learner.state().items(), folder / "learner" if folder else None)
    return {**metrics, "logprob_gap": gap, "out": cfg.out}


if __name__ == "__main__":
    parallel.launch("ppo", main)
