"""The update: advantages, the losses of PPO, GRPO and on-policy distillation, and the optimiser steps.

In:   episodes, with their rewards and any guidance, and the agent that played them.
Out:  the updated agent: a model, or an adapter. Its folder learner/ holds the value head and the optimiser,
      and a later ppo.py on that model goes on from them.

    python ppo.py --rollouts guided --model agent --out updated
    python ppo.py --rollouts played --model agent --teacher larger --out updated    # after rollout.py --algo opd
"""

from gtr_turbo import cli

if __name__ == "__main__":
    cli.flags("ppo", __doc__)

import dataclasses
import functools
import math
import random
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import guidance
from envs import UserError
from gtr_turbo import folders, gauges, holdout, load, parallel, records, score, settings, weights
from gtr_turbo.config import Config, seed_of
from gtr_turbo.console import progress, say
from gtr_turbo.learner import Learner
from gtr_turbo.records import Episode, Row, groups_of, mean, rows_of, turns_of
from gtr_turbo.score import ForwardPass, Sampling, floats, micro_batches

LossTerms = dict[str, Tensor]  # a loss under "loss", beside its parts and statistics, which all become metrics

# Advantages: what each turn was worth. K is its distance from the teacher, which guidance.py has measured.


def gae(rewards: list[float], values: list[float], last: float, gamma: float, lam: float) -> list[float]:
    """A_t = d_t + gamma lambda A_(t+1), where d_t = r_t + gamma V_(t+1) - V_t, and `last` is V after the last turn."""
    advantages, running = [], 0.0
    for reward, value, following in reversed(list(zip(rewards, values, [*values[1:], last], strict=True))):
        running = reward + gamma * following - value + gamma * lam * running
        advantages.append(running)
    return advantages[::-1]


def ppo_advantages(episodes: list[Episode], cfg: Config) -> dict[str, float]:
    """Fill in each turn's value target and advantage.

    target    = V + GAE(r - beta K [--placement reward]) + format reward
    advantage = standardise(target - V - beta K [--placement advantage])
    """
    for episode in episodes:
        turns = episode.turns
        rewards = [turn.reward for turn in turns]
        if cfg.placement == "reward":
            rewards = [turn.reward - cfg.beta * turn.kl for turn in turns]
        last = episode.last.turns[0].value if episode.last else 0.0  # the value of the future, if it was cut off
        gains = gae(rewards, [turn.value for turn in turns], last, cfg.gamma, cfg.gae_lambda)
        for turn, gain in zip(turns, gains, strict=True):
            format_reward = cfg.invalid_reward if turn.action is None else cfg.valid_reward
            turn.value_target = turn.value + gain + format_reward

    # Standardise over all turns of the iteration.
    turns = turns_of(rows_of(episodes))
    targets, values, kls = np.array([(turn.value_target, turn.value, turn.kl) for turn in turns]).T  # each [turns]
    raw = targets - values
    if cfg.placement == "advantage":
        raw -= cfg.beta * kls
    for turn, advantage in zip(turns, (raw - raw.mean()) / (raw.std() + 1e-8), strict=True):
        turn.advantage = float(advantage)
    return {"explained_variance": float(1 - (targets - values).var() / (targets.var() + 1e-8))}


def group_returns(group: list[Episode]) -> list[float]:
    """Each episode's R. One that ran out of tokens gets 0, or the group's lowest if that is less, so it never gains."""
    lowest = min(episode.outcome for episode in group)
    return [lowest if episode.cut else episode.outcome for episode in group]


def grpo_advantages(episodes: list[Episode], cfg: Config) -> dict[str, float]:
    """Fill in each turn's advantage, by comparing its episode's return R with the others of its group.

    advantage = (R - the group's mean) / (the group's std + 1e-6) - beta K

    An episode that ran out of tokens has no weight in the loss, but counts in its group.
    """
    spreads = []
    for group in groups_of(episodes):
        returns = np.array(group_returns(group))  # [group size]
        spreads.append(returns.std(ddof=1) if len(group) > 1 else 0.0)  # its env may have lost the others
        for episode, advantage in zip(group, (returns - returns.mean()) / (spreads[-1] + 1e-6), strict=True):
            for turn in episode.turns:
                turn.advantage = float(advantage)
                if cfg.placement != "loss":
                    turn.advantage -= cfg.beta * turn.kl
                turn.weight = 0.0 if episode.cut else 1.0
    return {"flat_groups": mean(float(spread < 1e-9) for spread in spreads), "masked": mean(e.cut for e in episodes)}


# The losses. `scores` is the agent's pass over a micro-batch; `reference` and `teacher` are frozen models' passes.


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


def drift(log_ratio: Tensor, cfg: Config) -> LossTerms:
    """How far the agent has moved since it played: whether rho is outside the clip, and rho - 1 - log rho."""
    log_ratio = log_ratio.detach()
    change = log_ratio.clamp(max=20).expm1()  # rho - 1
    outside = (change < -cfg.clip) | (change > (cfg.clip_high or cfg.clip))
    return {"clip_fraction": outside, "approx_kl": change - log_ratio}


def ppo_loss(scores: ForwardPass, value_head: Any, cfg: Config) -> LossTerms:
    """The clipped surrogate, with one ratio a turn, plus the value loss. Every part is [turns]."""
    log_ratio = scores.logprobs() - scores.old_logprobs()  # [tokens]
    weight = torch.where(scores.in_thought, cfg.thought_weight, 1.0)  # a long thought must not drown the action
    log_ratio = scores.by_turn(weight * log_ratio)  # [turns]
    policy = surrogate(log_ratio, floats(turn.advantage for turn in scores.turns), cfg)

    state = scores.hidden[scores.first].float()  # [turns, width], at the last token of each prompt
    value = value_head(state.detach() if cfg.detach_value else state)  # [turns]
    old_value = floats(turn.value for turn in scores.turns)
    target = floats(turn.value_target for turn in scores.turns)
    critic = value_loss(value, old_value, target, cfg.value_clip)

    loss = policy + cfg.value_weight * critic
    return {**drift(log_ratio, cfg), "policy_loss": policy, "value_loss": critic, "loss": loss}


def grpo_loss(scores: ForwardPass, reference: ForwardPass | None, cfg: Config) -> LossTerms:
    """The clipped surrogate, with one ratio a token, plus a KL to the reference model. Every part is [tokens]."""
    logprobs = scores.logprobs()  # [tokens]
    log_ratio = logprobs - scores.old_logprobs()
    advantage = floats(turn.advantage for turn in scores.turns)[scores.turn]  # each token takes its turn's
    policy = surrogate(log_ratio, advantage, cfg)
    parts = {**drift(log_ratio, cfg), "policy_loss": policy, "loss": policy}

    if reference:  # there is none at --reference-weight 0
        parts["reference_kl"] = reference_kl(reference.logprobs() - logprobs)
        parts["loss"] = policy + cfg.reference_weight * parts["reference_kl"]
    return parts


def opd_loss(scores: ForwardPass, teacher: ForwardPass, cfg: Config) -> LossTerms:
    """On-policy distillation: KL(agent || teacher), in which no reward enters. It is [tokens].

    `sampled` is the clipped surrogate with A = log p_teacher - log p_old. The others differentiate the KL itself.
    """
    if cfg.estimator == "sampled":
        old = scores.old_logprobs()
        kl = old - teacher.logprobs()
        loss = surrogate(scores.logprobs() - old, -kl, cfg)
    elif cfg.estimator == "topk":
        loss = kl = scores.against(teacher, functools.partial(score.top_kl, k=cfg.top_k))
    else:
        loss = kl = scores.against(teacher, score.reverse_kl)

    for turn, token_kl in zip(scores.turns, scores.split(kl.detach()), strict=True):  # TurnOPD's controllers read these
        turn.token_kl, turn.kl = token_kl, mean(token_kl)
    return {"loss": loss}


# The update, from the inside out: a micro-batch, a minibatch, an iteration.


def terms(learner: Learner, scores: ForwardPass, theirs: Any, cfg: Config) -> LossTerms:
    """The algorithm's loss, with the teacher's term if it has one. `theirs` is the frozen model's pass, if any."""
    if cfg.algo == "ppo":
        parts = ppo_loss(scores, learner.value_head, cfg)
    elif cfg.algo == "grpo":
        parts = grpo_loss(scores, theirs, cfg)
    else:
        parts = opd_loss(scores, theirs, cfg)

    if cfg.guides_by_loss and learner.teacher:
        parts["thought_kl"] = as_terms(guidance.thought_kl(scores, learner.teacher, cfg), scores, cfg)
        parts["loss"] = parts["loss"] + cfg.beta * parts["thought_kl"]
    return parts


def as_terms(per_turn: Tensor, scores: ForwardPass, cfg: Config) -> Tensor:
    """[turns] -> the shape of the loss. PPO's has a term for each turn, and the others one for each token."""
    return per_turn if cfg.algo == "ppo" else per_turn[scores.turn]


def losses(learner: Learner, rows: list[Row], cfg: Config) -> LossTerms:
    """Run the agent on a micro-batch, and sum each part of its loss, weighted by `turn.weight`."""
    frozen = learner.teacher if cfg.distils else learner.reference
    with torch.no_grad():  # this comes first, so that its activations are gone before the agent's are kept
        theirs = ForwardPass(frozen, rows, Sampling.of(cfg)) if frozen else None
    scores = ForwardPass(learner.agent, rows, Sampling.of(cfg))
    weight = as_terms(floats(turn.weight for turn in scores.turns), scores, cfg)
    return {name: (weight * part).sum() for name, part in terms(learner, scores, theirs, cfg).items()}


def backward(learner: Learner, rows: list[Row], targets: list[Row], cfg: Config) -> dict[str, float]:
    """Accumulate the gradient of a minibatch's mean loss, one micro-batch at a time. Returns each part's mean.

    Every sum is divided by the weight of the whole minibatch, so it does not matter how the ranks split it.
    """
    total_weight = sum(turn.weight * (1 if cfg.algo == "ppo" else turn.tokens) for turn in turns_of(rows)) or 1.0
    stats: dict[str, Any] = defaultdict(float)
    batches = micro_batches(rows, cfg.token_budget, learner.agent)
    for batch, factor in batches:
        parts = {name: part * (factor / total_weight) for name, part in losses(learner, batch, cfg).items()}
        (learner.loss_scale * parts["loss"]).backward()
        for name, part in parts.items():
            stats[name] += part.detach()
    if cfg.distils:
        score.all_gather_fields(rows, batches, ["kl", "token_kl"])

    # SFT guidance and the corrector add a cross-entropy on their target thoughts.
    for part in score.cross_entropy(learner.agent, targets, cfg.token_budget):
        (learner.loss_scale * cfg.sft_weight * part).backward()
        stats["target_loss"] += part.detach()

    means = parallel.all_reduce(torch.stack(list(stats.values()))) / parallel.WORLD  # [parts]
    return dict(zip(stats, means.tolist(), strict=True))


def minibatches(episodes: list[Episode], cfg: Config, rng: random.Random) -> Iterator[list[Row]]:
    """Shuffle the rows for each epoch, and deal them into minibatches. Every rank draws the same ones."""
    if cfg.algo == "grpo":
        units = [rows_of(group) for group in groups_of(episodes)]
    elif cfg.whole_episodes:  # their turns then share a prefix
        units = [episode.rows for episode in episodes]
    else:
        units = [[row] for row in rows_of(episodes)]
    count = min(cfg.minibatches, len(units))
    for order in [rng.sample(units, len(units)) for _ in range(cfg.epochs)]:
        for i in range(count):
            yield [row for unit in order[i::count] for row in unit]


def advantages(learner: Learner, episodes: list[Episode], cfg: Config) -> dict[str, float]:
    """Fill in the advantages. The metrics say how much of the signal is the teacher's, and how much is rounding."""
    estimate, rows = ppo_advantages if cfg.algo == "ppo" else grpo_advantages, rows_of(episodes)
    estimate(episodes, dataclasses.replace(cfg, beta=0.0))
    unguided = [turn.advantage for turn in turns_of(rows)]
    metrics = estimate(episodes, cfg)

    def terms_of(scores: ForwardPass) -> LossTerms:
        return terms(learner, scores, None, cfg)

    if cfg.guides_by_loss and learner.teacher:
        metrics["teacher_share"] = gauges.share_of_gradient(learner.agent, rows, terms_of, cfg)
    elif cfg.guidance == "kl":
        metrics["teacher_share"] = gauges.share_of_advantages([turn.advantage for turn in turns_of(rows)], unguided)
    if learner.agent.dtype != torch.float32:
        metrics["rounding_clip_fraction"] = gauges.rounding_clip_fraction(learner.agent, rows, terms_of, cfg)
    return metrics


def update(
    learner: Learner, episodes: list[Episode], targets: list[Row], cfg: Config, share: float = 1
) -> dict[str, float]:
    """Train the agent on episodes that `score_rollouts` has seen, at a share of --lr. Returns the update's metrics."""
    episodes = [episode for episode in episodes if episode.rows]  # an env may have lost some
    metrics = {"entropy": mean(turn.entropy for turn in turns_of(rows_of(episodes))), "lr": cfg.lr * share}
    if not cfg.distils:
        metrics |= advantages(learner, episodes, cfg)

    learner.prepare(share)
    rng = random.Random(seed_of(cfg.seed, "minibatches", learner.agent.version))
    steps = []
    for rows in progress("update", list(minibatches(episodes, cfg, rng))):
        drawn = rng.choices(targets, k=len(rows)) if targets else []  # one target thought for each row
        steps.append(learner.step(functools.partial(backward, learner, rows, drawn, cfg)))
    return metrics | learner.finish(steps)


def main(given: dict[str, Any]) -> dict[str, Any]:
    cfg = settings.resolve("ppo", given)
    folders.check_new(cfg.out)
    if not cfg.guides_by_loss and ("teacher" in given) != cfg.distils:
        raise UserError("ppo.py takes --teacher M for rollouts of --algo opd or with --placement loss, and no others")
    if given.get("placement") == "loss" and not cfg.outside_teacher:
        raise UserError("--placement loss needs --teacher M, or rollouts that guidance.py has guided")

    learner = Learner(load.trainable(cfg.model, cfg), cfg)
    agent = learner.agent
    episodes, targets = records.load(cfg.rollouts, agent.chat.fingerprint)
    if (saved := Path(cfg.model, "learner")).is_dir():
        weights.restore(learner.state(), saved)
    gap = score.score_rollouts(agent, learner.value_head, episodes, cfg)
    score.warn_if_off_policy(gap, agent)
    if not cfg.train:
        say("warning: these rollouts follow the evaluation rules; rollout.py --train plays the training rules")

    if cfg.reference_weight:
        learner.reference = load.frozen(cfg.reference or cfg.model, cfg)
    if cfg.distils or (cfg.guides_by_loss and cfg.outside_teacher):
        learner.teacher = load.teacher(agent, cfg)
    if cfg.guides_by_loss and learner.teacher:  # its hidden states are not stored, so it computes them again
        stored = mean(turn.kl for turn in turns_of(rows_of(episodes)))
        now = guidance.kl_guidance(agent, learner.teacher, episodes, cfg)
        learner.teacher.offload()  # the update needs only its head
        if stored and "teacher" not in given and not math.isclose(now, stored, rel_tol=0.1, abs_tol=1e-4):
            say(f"warning: K is {now:.3g}, but guidance.py found {stored:.3g}; has {cfg.teacher} changed?")

    metrics = update(learner, episodes, targets, cfg)
    with weights.atomic(cfg.out, new=True) as folder:
        agent.write(folder)
        holdout.record(cfg, folder)
        weights.write_shards(learner.state().items(), folder / "learner" if folder else None)
    return {**metrics, "logprob_gap": gap, "out": cfg.out}


if __name__ == "__main__":
    parallel.launch("ppo", main)
