"""What the teacher says about each turn: a KL to its own thoughts, or a target thought to imitate.

In:   episodes, the agent that played them, and a teacher.
Out:  the same episodes, with a KL on each turn, or with target thoughts beside them. They go to ppo.py.

    python guidance.py --rollouts played --model agent --teacher merged --out guided
    python guidance.py --rollouts played --model agent --teacher merged --out guided --guidance sft
    python guidance.py --rollouts played --model agent --out guided --guidance corrector

The teacher sees the agent's picture and prompt. It guides the thought, and leaves the action to the reward.
"""

from gtr_turbo import cli

if __name__ == "__main__":
    cli.flags("guidance", __doc__)

import contextlib
import dataclasses
from collections import Counter
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from envs import Task, UserError
from envs.common import validation
from envs.common.pool import Fault, Pool
from gtr_turbo import folders, holdout, load, parallel, records, samplers, score, settings, weights
from gtr_turbo.chat import Chat
from gtr_turbo.config import Config, seed_of
from gtr_turbo.console import progress
from gtr_turbo.corrector import Endpoint, by_solver, connect
from gtr_turbo.policy import Policy
from gtr_turbo.records import Episode, Row, Turn, mean, rows_of, turns_of
from gtr_turbo.samplers import Sampler
from gtr_turbo.score import ForwardPass, Sampling, micro_batches, reverse_kl

TEACHER_TEMPERATURES = [min(0.2 * 1.1**retry, 0.9) for retry in range(4)]  # a malformed reply is tried again, hotter

# KL guidance, in the paper's form: one number K for each turn, which ppo.py takes from the reward or the advantage.


def turn_kl(x: Tensor, scores: ForwardPass, cfg: Config) -> Tensor:
    """K = max(0, mean(x)) over a turn's thought, or another --estimator of it: [tokens] -> [turns].

    x = log p_agent - log p_teacher, at each token that the agent sampled. An empty thought has K = 0.
    """

    def average(per_token: Tensor) -> Tensor:
        return scores.mean_by_turn(per_token, guided_tokens(scores, cfg))

    if cfg.estimator == "clip":  # the paper's
        return average(x).clamp(min=0)
    if cfg.estimator == "token-clip":  # that of the authors' code
        return average(x.clamp(0, 10))
    if cfg.estimator == "abs":
        return average(x).abs()
    if cfg.estimator == "k3":
        x = x.clamp(min=-20)  # e^-x must stay finite
        return average((-x).exp() + x - 1)
    return average(x)  # raw; and exact and forward, whose x is a KL over the whole vocabulary already


def guided_tokens(scores: ForwardPass, cfg: Config) -> Tensor:
    """[tokens]: whether each reply token is one that the teacher guides."""
    if cfg.scope == "reply":
        return torch.ones_like(scores.in_thought)
    return scores.in_thought


@torch.no_grad()
def kl_guidance(agent: Policy, teacher: Policy, episodes: list[Episode], cfg: Config) -> float:
    """Run the teacher over the agent's tokens, and write K on each turn. Returns its mean.

    The agent's log-probs come from `score_rollouts`. Only the estimators that need its whole distribution run it again.
    """
    rows, sampling = rows_of(episodes), Sampling.of(cfg)
    batches = micro_batches(rows, cfg.token_budget, teacher)
    for batch, _ in progress("guide", batches):
        theirs = ForwardPass(teacher, batch, sampling)
        if cfg.estimator == "exact":
            x = ForwardPass(agent, batch, sampling).against(theirs, reverse_kl)
        elif cfg.estimator == "forward":
            x = theirs.against(ForwardPass(agent, batch, sampling), reverse_kl)
        else:
            x = theirs.old_logprobs() - theirs.logprobs()

        guided = guided_tokens(theirs, cfg)  # [tokens]
        kls = turn_kl(x, theirs, cfg)  # [turns]
        for turn, kl, token_kl in zip(theirs.turns, kls.tolist(), theirs.split(torch.where(guided, x, 0)), strict=True):
            turn.kl, turn.token_kl = kl, token_kl

        # The loss form needs the teacher's distributions. They are too large to keep, so its hidden states stand in.
        if cfg.guides_by_loss:
            counts = theirs.by_turn(guided.long()).tolist()
            for turn, states in zip(theirs.turns, theirs.hidden[guided].cpu().split(counts), strict=True):
                turn.teacher_states = states.clone()  # a view would take the whole batch along to other ranks

    score.all_gather_fields(rows, batches, ["kl", "token_kl", "teacher_states"])
    return mean(turn.kl for turn in turns_of(rows))


# KL guidance as a term of the loss (--placement loss). This form is ours, and not the paper's.


def thought_kl(scores: ForwardPass, teacher: Policy, cfg: Config) -> Tensor:
    """[turns]: KL(agent || teacher) over the whole vocabulary at temperature 1, averaged over the guided tokens.

    Only the teacher's head runs, on the states that `kl_guidance` left on each turn.
    """
    agent, guided = scores.policy, guided_tokens(scores, cfg)
    teacher.head.to(parallel.DEVICE)  # a teacher from outside waits on the host
    ours = scores.hidden[guided]  # [guided tokens, width]
    theirs = torch.cat([turn.teacher_states for turn in scores.turns]).to(parallel.DEVICE)  # [guided tokens, its width]

    def kl_of(part: slice) -> Tensor:
        with torch.no_grad():
            taught = score.log_softmax(teacher, theirs[part], Sampling(), None)  # [part, vocab]
        return reverse_kl(score.log_softmax(agent, ours[part], Sampling(), None), taught)

    by_token = score.in_chunks(kl_of, len(ours), agent.chat.vocab)  # [guided tokens]
    by_turn = by_token.new_zeros(len(scores.turns)).index_add(0, scores.turn[guided], by_token)
    return by_turn / scores.by_turn(guided.float()).clamp(min=1)  # 0 for an empty thought


# Guidance by target thoughts, on which the update takes a cross-entropy.


def target(prompt: Row, reply: list[int], thought: tuple[int, int], scope: str) -> Row | None:
    """Make a row to imitate, whose one turn is the guided part of a reply. None if that part is empty."""
    start, end = thought if scope == "thought" else (0, len(reply))
    if end <= start:
        return None
    at = len(prompt.ids)
    return Row(prompt.ids + reply[:end], prompt.pictures, [Turn(at + start, at + end)])


def sft_guidance(
    sampler: Sampler, chat: Chat, task: Task, episodes: list[Episode], cfg: Config, iteration: int | str
) -> list[Row]:
    """Let the teacher, which the sampler is serving, answer each of the agent's prompts. Returns its thoughts."""
    prompts = [row.prompt(turn) for row in rows_of(episodes) for turn in row.turns]
    waiting = list(parallel.shard(range(len(prompts))))  # this rank's prompts that have no well-formed answer yet
    answered = []
    for attempt, temperature in enumerate(TEACHER_TEMPERATURES):
        asked, waiting = waiting, []
        sampling = dataclasses.replace(Sampling.of(cfg), temperature=temperature)
        seeds = [seed_of(cfg.seed, "teacher", iteration, i, attempt) for i in asked]
        for i, (ids, _) in zip(asked, sampler.generate([prompts[i] for i in asked], seeds, sampling), strict=True):
            action, thought = validation.parse(task, text := chat.read(prompts[i], ids))
            if action is None:
                waiting.append(i)
            else:
                answered.append((i, ids, chat.span(ids, text, thought)))
    rows = [target(prompts[i], ids, thought, cfg.scope) for i, ids, thought in sorted(parallel.all_gather(answered))]
    return [row for row in rows if row]


def corrector_guidance(
    endpoint: Endpoint | None, pool: Pool, chat: Chat, episodes: list[Episode], cfg: Config
) -> tuple[list[Row], dict[str, int]]:
    """GTR: an outside model, or else the task's solver, rewrites the thoughts it rejects. Returns those, and counts."""
    mine = parallel.shard(episodes)
    replies = [[chat.read(r.prompt(t), r.ids[t.start : t.end]) for r in e.rows for t in r.turns] for e in mine]
    prompts = [(episode.index, row.prompt(turn)) for episode in mine for row in episode.rows for turn in row.turns]

    # A correction for each turn, or None where the thought stands.
    counts = Counter(corrector_tokens=0, corrector_skipped=0)
    if endpoint:
        seen = [(chat.decode(prompt.ids), [picture.image for picture in prompt.pictures]) for _, prompt in prompts]
        corrections, counts = endpoint.correct([(*s, reply) for s, reply in zip(seen, chain(*replies), strict=True)])
    else:  # the solver needs the env's state, so each episode is played again
        slots, corrections = len(pool.workers) or 1, []
        replays = pool.run([(i % slots, by_solver, (e.seed, e.options, replies[i])) for i, e in enumerate(mine)])
        for replay, said in zip(replays, replies, strict=True):
            if isinstance(replay, Fault):
                counts["corrector_skipped"] += len(said)
                replay = [None] * len(said)
            corrections += replay

    found = []
    for (index, prompt), correction in zip(prompts, corrections, strict=True):
        if not correction:
            continue
        reply, thought = correction
        ids = chat.encode_reply(reply)
        if len(ids) > cfg.max_new_tokens:  # the agent could never say it
            counts["corrector_skipped"] += 1
            continue
        found.append((index, target(prompt, ids, chat.span(ids, reply, thought), "thought")))

    totals = {name: sum(parallel.all_gather([count])) for name, count in counts.items()}
    in_order = sorted(parallel.all_gather(found), key=lambda pair: pair[0])
    return [row for _, row in in_order if row], totals


def main(given: dict[str, Any]) -> dict[str, Any]:
    cfg = settings.resolve("guidance", given)
    folders.check_new(cfg.out)
    if cfg.guidance == "none" or (cfg.guided_by_teacher and "teacher" not in given):
        raise UserError("guidance.py needs --teacher M, such as merge.py's output, or --guidance corrector")
    endpoint, agent = connect(cfg), load.frozen(cfg.model, cfg)
    episodes, targets = records.load(cfg.rollouts, agent.chat.fingerprint)
    summary: dict[str, Any] = {"teacher_kl": None, "turns": len(turns_of(rows_of(episodes)))}
    if cfg.guided_by_teacher:
        teacher = load.teacher(agent, cfg)

    with contextlib.ExitStack() as until_saved:  # closing vLLM ends the ranks' process group, so that comes last
        if cfg.guidance == "kl":
            summary["logprob_gap"] = score.score_rollouts(agent, None, episodes, cfg)
            score.warn_if_off_policy(summary["logprob_gap"], agent)
            summary["teacher_kl"] = kl_guidance(agent, teacher, episodes, cfg)
        elif cfg.guidance == "sft":
            sampler = samplers.for_policy(teacher, cfg)
            with sampler.serving(teacher):
                targets += sft_guidance(sampler, agent.chat, cfg.make_env(train=True), episodes, cfg, "by hand")
                summary["teacher_serving_error"] = sampler.error
            until_saved.callback(sampler.close)
        else:
            corrected, counts = corrector_guidance(endpoint, cfg.make_pool(train=True), agent.chat, episodes, cfg)
            targets += corrected
            summary |= counts

        with weights.atomic(cfg.out, new=True) as folder:
            header = {"tokenizer": agent.chat.fingerprint, "settings": dataclasses.asdict(cfg)}
            records.save(folder, header, episodes, targets)
            holdout.record(cfg, folder)
    return summary | {"targets": len(targets), "out": cfg.out}


if __name__ == "__main__":
    parallel.launch("guidance", main)
