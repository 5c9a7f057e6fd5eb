"""The update: advantages, the losses of PPO, GRPO and on-policy distillation, and the steps.

In:   episodes, with their rewards and any guidance, and the agent that played them.
Out:  the updated agent: a model, or an adapter. Its folder learner/ holds the value head and
      the optimiser, from which a later ppo.py on that model resumes.

    python ppo.py --rollouts guided --model agent --out updated
    python ppo.py --rollouts played --model agent --teacher larger --out updated    # --algo opd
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
from gtr_turbo import diagnostics, folders, load, parallel, records, runs, score, settings, weights
from gtr_turbo.cli import progress, say
from gtr_turbo.config import Config, seed_of
from gtr_turbo.learner import Learner
from gtr_turbo.records import Episode, Row, groups_of, mean, rows_of, turns_of
from gtr_turbo.score import ForwardPass, Sampling, floats, micro_batches

LossTerms = dict[str, Tensor]  # a loss under "loss", beside its terms and statistics: all are logged

# Advantages: what each turn was worth. K, its distance from the teacher, comes from guidance.py.


def gae(rewards: list[float], values: list[float], last: float, gamma: float, lam: float) -> list[float]:
    """A_t = delta_t + gamma lambda A_(t+1). `last` is the value after the last turn."""
    values = [*values, last]
    advantages = [0.0] * len(values)
    for t in reversed(range(len(rewards))):
        delta = rewards[t] + gamma * values[t + 1] - values[t]
        advantages[t] = delta + gamma * lam * advantages[t + 1]
    return advantages[:-1]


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
        last = episode.last.turns[0].value if episode.last else 0.0  # bootstrap, if truncated
        gains = gae(rewards, [turn.value for turn in turns], last, cfg.gamma, cfg.gae_lambda)
        for turn, gain in zip(turns, gains, strict=True):
            format_reward = cfg.invalid_reward if turn.action is None else cfg.valid_reward
            turn.value_target = turn.value + gain + format_reward

    # Standardise over all turns of the iteration.
    turns = turns_of(rows_of(episodes))
    targets, values, kls = np.array([(t.value_target, t.value, t.kl) for t in turns]).T  # [turns]
    raw = targets - values
    if cfg.placement == "advantage":
        raw -= cfg.beta * kls
    for turn, advantage in zip(turns, (raw - raw.mean()) / (raw.std() + 1e-8), strict=True):
        turn.advantage = float(advantage)
    return {"explained_variance": float(1 - (targets - values).var() / (targets.var() + 1e-8))}


def group_normalise(returns: list[float]) -> list[float]:
    """(R - mean) / (std + 1e-6). A group of one has nothing to compare with, and gets 0."""
    std = np.std(returns, ddof=1) if len(returns) > 1 else 0.0
    return ((np.array(returns) - np.mean(returns)) / (std + 1e-6)).tolist()


def grpo_advantages(episodes: list[Episode], cfg: Config) -> dict[str, float]:
    """Fill in each turn's advantage: its episode's return, normalised in its group, - beta K.

    An episode that ran out of tokens has no weight in the loss. It counts in its group with a
    return of 0, or the group's lowest if that is less, so that running out never pays.
    """
    flat = []
    for group in groups_of(episodes):
        lowest = min(episode.outcome for episode in group)
        returns = [lowest if episode.out_of_tokens else episode.outcome for episode in group]
        flat.append(max(returns) - lowest < 1e-9)
        for episode, advantage in zip(group, group_normalise(returns), strict=True):
            for turn in episode.turns:
                turn.advantage = advantage
                if cfg.placement != "loss":
                    turn.advantage -= cfg.beta * turn.kl
                turn.weight = 0.0 if episode.out_of_tokens else 1.0
    return {"flat_groups": mean(flat), "masked": mean(e.out_of_tokens for e in episodes)}


ADVANTAGES = {"ppo": ppo_advantages, "grpo": grpo_advantages}

# The losses. `out` is the agent's forward pass over a micro-batch.


def surrogate(log_ratio: Tensor, advantage: Tensor, cfg: Config) -> Tensor:
    """-min(rho A, clip(rho, 1 - low, 1 + high) A). With a dual clip c, it is at most c |A|."""
    ratio = log_ratio.clamp(max=20).exp()  # rho, kept finite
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


def ratio_stats(log_ratio: Tensor, cfg: Config) -> LossTerms:
    """How far the agent has moved: whether rho is outside the clip, and rho - 1 - log rho."""
    log_ratio = log_ratio.detach()
    change = log_ratio.clamp(max=20).expm1()  # rho - 1
    outside = (change < -cfg.clip) | (change > (cfg.clip_high or cfg.clip))
    return {"clip_fraction": outside, "approx_kl": change - log_ratio}


def ppo_loss(out: ForwardPass, value_head: Any, cfg: Config) -> LossTerms:
    """The clipped surrogate, with one ratio a turn, plus the value loss. Every term is [turns]."""
    log_ratio = out.logprobs() - out.old_logprobs()  # [tokens]
    weight = torch.where(out.in_thought, cfg.thought_weight, 1.0)  # or thoughts drown the action
    log_ratio = out.by_turn(weight * log_ratio)  # [turns]
    policy = surrogate(log_ratio, floats(turn.advantage for turn in out.turns), cfg)

    state = out.hidden[out.first].float()  # [turns, width], at the last token of each prompt
    value = value_head(state.detach() if cfg.detach_value else state)  # [turns]
    old_value = floats(turn.value for turn in out.turns)
    target = floats(turn.value_target for turn in out.turns)
    critic = value_loss(value, old_value, target, cfg.value_clip)

    loss = policy + cfg.value_weight * critic
    return ratio_stats(log_ratio, cfg) | {"policy_loss": policy, "value_loss": critic, "loss": loss}


def grpo_loss(out: ForwardPass, reference_pass: ForwardPass | None, cfg: Config) -> LossTerms:
    """The clipped surrogate, with one ratio a token, plus a KL to the reference. All is [tokens]."""
    logprobs = out.logprobs()  # [tokens]
    log_ratio = logprobs - out.old_logprobs()
    advantage = floats(turn.advantage for turn in out.turns)[out.turn]  # a token takes its turn's
    policy = surrogate(log_ratio, advantage, cfg)
    terms = ratio_stats(log_ratio, cfg) | {"policy_loss": policy, "loss": policy}

    if reference_pass:  # there is none at --reference-weight 0
        terms["reference_kl"] = reference_kl(reference_pass.logprobs() - logprobs)
        terms["loss"] = policy + cfg.reference_weight * terms["reference_kl"]
    return terms


def opd_loss(out: ForwardPass, teacher_pass: ForwardPass, cfg: Config) -> LossTerms:
    """On-policy distillation: KL(agent || teacher), in which no reward enters. It is [tokens].

    `sampled` is the surrogate with A = log p_teacher - log p_old. The others differentiate the KL.
    """
    if cfg.estimator == "sampled":
        old = out.old_logprobs()
        kl = old - teacher_pass.logprobs()
        return {"loss": surrogate(out.logprobs() - old, -kl, cfg), "kl": kl}
    top_kl = functools.partial(score.top_kl, k=cfg.top_k)
    kl = out.against(teacher_pass, top_kl if cfg.estimator == "topk" else score.reverse_kl)
    return {"loss": kl, "kl": kl.detach()}


def loss_terms(learner: Learner, out: ForwardPass, cfg: Config, frozen_pass: Any = None) -> LossTerms:
    """The algorithm's loss, with the teacher's term under --placement loss."""
    if cfg.has_critic:
        terms = ppo_loss(out, learner.value_head, cfg)
    elif cfg.distils:
        terms = opd_loss(out, frozen_pass, cfg)
    else:
        terms = grpo_loss(out, frozen_pass, cfg)

    if cfg.guides_by_loss and learner.teacher:
        terms["thought_kl"] = like_loss(guidance.thought_kl(out, learner.teacher, cfg), out, cfg)
        terms["loss"] = terms["loss"] + cfg.beta * terms["thought_kl"]
    return terms


def like_loss(per_turn: Tensor, out: ForwardPass, cfg: Config) -> Tensor:
    """[turns] -> the loss's shape, which is [turns] with a critic, and otherwise [tokens]."""
    return per_turn if cfg.has_critic else per_turn[out.turn]


# The update, from the inside out: a micro-batch, a minibatch, an iteration.


def losses(learner: Learner, rows: list[Row], cfg: Config) -> LossTerms:
    """Run the agent on a micro-batch, and sum each term of its loss, weighted by `turn.weight`.

    A distillation also writes its KL on each turn, for TurnOPD's controllers.
    """
    frozen = learner.teacher if cfg.distils else learner.reference
    with torch.no_grad():  # first, so that its activations are gone before the agent's are kept
        frozen_pass = ForwardPass(frozen, rows, Sampling.of(cfg)) if frozen else None
    out = ForwardPass(learner.agent, rows, Sampling.of(cfg))
    if not out.turns[0].logprobs:  # only before the first step, so this is the agent that played
        out.store_as_old()
    terms = loss_terms(learner, out, cfg, frozen_pass)
    if cfg.distils:
        for turn, token_kl in zip(out.turns, out.split(terms.pop("kl")), strict=True):
            turn.token_kl, turn.kl = token_kl, mean(token_kl)
    weight = like_loss(floats(turn.weight for turn in out.turns), out, cfg)
    return {name: (weight * term).sum() for name, term in terms.items()}


def backward(learner: Learner, rows: list[Row], targets: list[Row], cfg: Config) -> dict[str, float]:
    """Accumulate the gradient of a minibatch's mean loss. Returns each term's mean.

    Every sum is divided by the whole minibatch's weight, so it does not matter how it is split.
    """
    total_weight = sum(t.weight * (1 if cfg.has_critic else t.tokens) for t in turns_of(rows)) or 1.0
    stats: dict[str, Any] = defaultdict(float)
    written = ["kl", "token_kl"] if cfg.distils else []  # what `losses` will write on the turns
    written += [] if rows[0].turns[0].logprobs else ["logprobs", "entropy"]
    batches = micro_batches(rows, cfg.token_budget, learner.agent)
    for batch, factor in batches:
        sums = losses(learner, batch, cfg)
        terms = {name: term * (factor / total_weight) for name, term in sums.items()}
        (learner.loss_scale * terms["loss"]).backward()
        for name, term in terms.items():
            stats[name] += term.detach()
    score.all_gather_fields(rows, batches, written)

    # SFT guidance and the corrector add a cross-entropy on their target thoughts.
    for loss in score.cross_entropy(learner.agent, targets, cfg.token_budget):
        (learner.loss_scale * cfg.sft_weight * loss).backward()
        stats["target_loss"] += loss.detach()

    means = parallel.all_reduce(torch.stack(list(stats.values()))) / parallel.WORLD  # [terms]
    return dict(zip(stats, means.tolist(), strict=True))


def minibatches(episodes: list[Episode], cfg: Config, rng: random.Random) -> Iterator[list[Row]]:
    """Shuffle the rows for each epoch, and cut them into minibatches. All ranks draw the same."""
    if cfg.compares_groups:
        units = [rows_of(group) for group in groups_of(episodes)]
    elif cfg.whole_episodes:  # their turns then share a prefix
        units = [episode.rows for episode in episodes]
    else:
        units = [[row] for row in rows_of(episodes)]
    count = min(cfg.minibatches, len(units))
    for _ in range(cfg.epochs):
        order = rng.sample(units, len(units))
        for i in range(count):
            yield [row for unit in order[i::count] for row in unit]


def advantages(learner: Learner, episodes: list[Episode], cfg: Config) -> dict[str, float]:
    """Fill in the advantages, and measure how much of the signal is the teacher's, or rounding."""
    rows, estimate = rows_of(episodes), ADVANTAGES[cfg.algo]
    estimate(episodes, dataclasses.replace(cfg, beta=0.0))
    unguided = np.array([turn.advantage for turn in turns_of(rows)])
    metrics = estimate(episodes, cfg)
    guided = np.array([turn.advantage for turn in turns_of(rows)])

    terms_of = functools.partial(loss_terms, learner, cfg=cfg)
    if cfg.guidance == "kl":
        teachers, rewards = math.hypot(*(guided - unguided)), math.hypot(*unguided)
        if cfg.guides_by_loss and learner.teacher:
            teachers, rewards = diagnostics.gradient_norms(learner.agent, rows, terms_of, cfg)
        metrics["teacher_share"] = teachers / (teachers + rewards) if teachers > 0 else 0.0
    if learner.agent.dtype != torch.float32 and not cfg.scores_in_update:
        outside = diagnostics.rounding_clip_fraction(learner.agent, rows, terms_of, cfg)
        metrics["rounding_clip_fraction"] = outside
    return metrics


def update(
    learner: Learner, episodes: list[Episode], targets: list[Row], cfg: Config, lr_scale: float = 1
) -> dict[str, float]:
    """Train on episodes that `score_rollouts` has seen, unless `cfg.scores_in_update`. Returns metrics."""
    episodes = [episode for episode in episodes if episode.rows]  # some may have failed
    metrics = {"lr": cfg.lr * lr_scale}
    if not cfg.distils:
        episodes = [episode for episode in episodes if not episode.info.get("unscored")]
        if not episodes:
            raise UserError("no reward function gave a verdict on any episode of this iteration")
        metrics |= advantages(learner, episodes, cfg)

    learner.prepare(lr_scale)
    rng = random.Random(seed_of(cfg.seed, "minibatches", learner.agent.version))
    batches, steps = list(minibatches(episodes, cfg, rng)), []
    if learner.agent.dtype != torch.float32:  # rounding depends on the batch, so score these in their own
        for turn in turns_of(batches[0]):
            turn.logprobs = []
    for rows in progress("update", batches):
        drawn = rng.choices(targets, k=len(rows)) if targets else []  # a target thought for each row
        steps.append(learner.step(functools.partial(backward, learner, rows, drawn, cfg)))
    metrics["entropy"] = mean(turn.entropy for turn in turns_of(rows_of(episodes)))
    return metrics | learner.finish(steps)


def main(flags: dict[str, Any]) -> dict[str, Any]:
    cfg = settings.resolve("ppo", flags)
    folders.check_new(cfg.out)
    needs_teacher = cfg.distils or flags.get("placement") == "loss"
    if needs_teacher and not cfg.outside_teacher:
        raise UserError("this update needs --teacher M, or rollouts that guidance.py has guided")
    if "teacher" in flags and not (cfg.distils or cfg.guides_by_loss):
        raise UserError("ppo.py takes --teacher only under --algo opd or --placement loss")
    if not cfg.train:
        say("warning: these are an evaluation's rollouts; rollout.py --train plays by training's rules")

    agent = load.trainable(cfg.model, cfg)
    learner = Learner(agent, cfg)
    episodes, targets = records.load(cfg.rollouts, agent.chat.fingerprint)
    if (saved := Path(cfg.model, "learner")).is_dir():
        weights.restore(learner.state(), saved)
    gap = score.score_rollouts(agent, learner.value_head, episodes, cfg)
    score.warn_if_off_policy(gap, agent)

    if cfg.reference_weight:
        learner.reference = load.frozen(cfg.reference or cfg.model, cfg)
    if cfg.distils or (cfg.guides_by_loss and cfg.outside_teacher):
        learner.teacher = load.teacher(agent, cfg)
    if cfg.guides_by_loss and learner.teacher:  # its hidden states are too large to be stored
        stored = mean(turn.kl for turn in turns_of(rows_of(episodes)))
        now = guidance.kl_guidance(agent, learner.teacher, episodes, cfg)
        learner.teacher.offload()  # the update needs only its head
        if stored and "teacher" not in flags and not math.isclose(now, stored, rel_tol=0.1, abs_tol=1e-4):
            say(f"warning: K is {now:.3g}, not guidance.py's {stored:.3g}; has the teacher changed?")

    metrics = update(learner, episodes, targets, cfg)
    with runs.output(cfg, cfg.out) as folder:
        agent.write(folder)
        weights.write_shards(learner.state().items(), folder / "learner" if folder else None)
    return {**metrics, "logprob_gap": gap, "out": cfg.out}


if __name__ == "__main__":
    parallel.launch("ppo", main)
