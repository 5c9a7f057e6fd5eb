"""What the teacher says about each turn: a KL to its own thoughts, or a target thought to imitate.

In:   episodes, the agent that played them, and a teacher.
Out:  the same episodes, with a KL on each turn or target thoughts beside them, for ppo.py.

    python guidance.py --rollouts played --model agent --teacher merged --out guided
    python guidance.py --rollouts played --model agent --teacher merged --out guided --guidance sft
    python guidance.py --rollouts played --model agent --out guided --guidance corrector

The teacher sees the agent's picture and prompt. It guides the thought, and never the action.
"""

from gtr_turbo import cli

if __name__ == "__main__":
    cli.flags("guidance", __doc__)

import dataclasses
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from envs import Task, UserError
from envs.common import validation
from envs.common.pool import Fault, Pool
from gtr_turbo import folders, load, parallel, records, runs, samplers, score, settings
from gtr_turbo.chat import Chat
from gtr_turbo.cli import progress
from gtr_turbo.config import Config, seed_of
from gtr_turbo.corrector import Correction, Endpoint, by_solver, connect
from gtr_turbo.policy import Policy
from gtr_turbo.records import Episode, Row, Turn, mean, rows_of, turns_of
from gtr_turbo.samplers import Sampler
from gtr_turbo.score import ForwardPass, Sampling, micro_batches, reverse_kl

TEACHER_TEMPERATURES = [0.2 * 1.1**retry for retry in range(4)]  # a malformed reply is tried again

# The paper's KL guidance: one number K a turn, which ppo.py takes from the reward or the advantage.


def turn_kl(x: Tensor, out: ForwardPass, cfg: Config) -> Tensor:
    """K = max(0, mean(x)) over a turn's thought, or another --estimator: [tokens] -> [turns].

    x = log p_agent - log p_teacher, at each token that the agent sampled. No thought gives K = 0.
    """

    def average(per_token: Tensor) -> Tensor:
        return out.mean_by_turn(per_token, guided_tokens(out, cfg))

    if cfg.estimator == "clip":  # the paper's
        return average(x).clamp(min=0)
    if cfg.estimator == "token-clip":  # that of the authors' code
        return average(x.clamp(0, 10))
    if cfg.estimator == "abs":
        return average(x).abs()
    if cfg.estimator == "k3":
        x = x.clamp(min=-20)  # e^-x must stay finite
        return average((-x).exp() + x - 1)
    return average(x)  # raw; and exact and forward, whose x is a KL over the vocabulary already


def guided_tokens(out: ForwardPass, cfg: Config) -> Tensor:
    """[tokens]: whether each reply token is one that the teacher guides."""
    return out.in_thought if cfg.scope == "thought" else torch.ones_like(out.in_thought)


@torch.no_grad()
def kl_guidance(agent: Policy, teacher: Policy, episodes: list[Episode], cfg: Config) -> float:
    """Run the teacher over the agent's tokens, and write K on each turn. Returns its mean."""
    rows, sampling = rows_of(episodes), Sampling.of(cfg)
    batches = micro_batches(rows, cfg.token_budget, teacher)
    for batch, _ in progress("guide", batches):
        teacher_pass = ForwardPass(teacher, batch, sampling)
        turns = teacher_pass.turns
        if cfg.estimator == "exact":  # these two need the agent's whole distribution
            x = ForwardPass(agent, batch, sampling).against(teacher_pass, reverse_kl)
        elif cfg.estimator == "forward":
            x = teacher_pass.against(ForwardPass(agent, batch, sampling), reverse_kl)
        else:
            agent_logprobs = teacher_pass.old_logprobs()  # as stored on the turns
            x = agent_logprobs - teacher_pass.logprobs()  # [tokens]

        guided = guided_tokens(teacher_pass, cfg)  # [tokens]
        kls = turn_kl(x, teacher_pass, cfg).tolist()  # [turns]
        token_kls = teacher_pass.split(torch.where(guided, x, 0))
        for turn, kl, token_kl in zip(turns, kls, token_kls, strict=True):
            turn.kl, turn.token_kl = kl, token_kl

        # A KL in the loss needs the teacher's distributions. Its hidden states are far smaller.
        if cfg.guides_by_loss:
            counts = teacher_pass.by_turn(guided.long()).tolist()
            states = teacher_pass.hidden[guided].to("cpu", teacher.dtype).split(counts)
            for turn, its_states in zip(turns, states, strict=True):
                turn.teacher_states = its_states.clone()  # a view would be pickled with its batch

    score.all_gather_fields(rows, batches, ["kl", "token_kl", "teacher_states"])
    return mean(turn.kl for turn in turns_of(rows))


# KL guidance as a term of the loss (--placement loss). This form is ours, and not the paper's.


def thought_kl(out: ForwardPass, teacher: Policy, cfg: Config) -> Tensor:
    """[turns]: KL(agent || teacher) over the vocabulary at temperature 1, averaged over a thought.

    Only the teacher's head runs, on the states that `kl_guidance` left on each turn.
    """
    agent, guided = out.policy, guided_tokens(out, cfg)
    teacher.head.to(parallel.DEVICE)  # a teacher from outside waits on the host
    agent_states = out.hidden[guided]  # [guided tokens, width]
    teacher_states = torch.cat([turn.teacher_states for turn in out.turns]).to(parallel.DEVICE)

    def kl_of(part: slice) -> Tensor:
        with torch.no_grad():
            teacher_logprobs = score.log_softmax(teacher, teacher_states[part], Sampling(), None)
        agent_logprobs = score.log_softmax(agent, agent_states[part], Sampling(), None)
        return reverse_kl(agent_logprobs, teacher_logprobs)  # [part, vocab] -> [part]

    by_token = score.in_chunks(kl_of, len(agent_states), agent.chat.vocab)  # [guided tokens]
    return out.mean_by_turn(by_token.new_zeros(len(guided)).masked_scatter(guided, by_token), guided)


# Guidance by target thoughts, on which the update takes a cross-entropy.


def target(prompt: Row, reply: list[int], thought: tuple[int, int], scope: str) -> Row | None:
    """Make a row to imitate, whose one turn is the guided part of a reply. None if that is empty."""
    start, end = thought if scope == "thought" else (0, len(reply))
    if end <= start:
        return None
    at = len(prompt.ids)
    return Row(prompt.ids + reply[:end], prompt.pictures, [Turn(at + start, at + end)])


def sft_guidance(
    sampler: Sampler, chat: Chat, task: Task, episodes: list[Episode], cfg: Config, iteration: int | str
) -> list[Row]:
    """Let the teacher, which the sampler serves, answer the agent's prompts. Returns its thoughts."""
    prompts = [row.prompt(turn) for row in rows_of(episodes) for turn in row.turns]
    waiting = list(parallel.shard(range(len(prompts))))  # those without a well-formed answer yet
    answered = []
    for attempt, temperature in enumerate(TEACHER_TEMPERATURES):
        asked, waiting = waiting, []
        sampling = dataclasses.replace(Sampling.of(cfg), temperature=temperature)
        seeds = [seed_of(cfg.seed, "teacher", iteration, i, attempt) for i in asked]
        replies = sampler.generate([prompts[i] for i in asked], seeds, sampling)
        for i, (ids, _) in zip(asked, replies, strict=True):
            text = chat.read(prompts[i], ids)
            action, thought = validation.parse(task, text)
            if action is None:
                waiting.append(i)
            else:
                answered.append((i, ids, chat.span(ids, text, thought)))

    answered = sorted(parallel.all_gather(answered))
    rows = [target(prompts[i], ids, thought, cfg.scope) for i, ids, thought in answered]
    return [row for row in rows if row]


def corrections_of(
    endpoint: Endpoint | None, pool: Pool, chat: Chat, episodes: list[Episode]
) -> tuple[list[Correction], Counter[str]]:
    """A correction for each turn, or None where its thought stands; and counts of the work."""

    def replies_of(episode: Episode) -> list[str]:
        return [chat.read(row.prompt(t), row.ids[t.start : t.end]) for row in episode.rows for t in row.turns]

    if endpoint:
        prompts = [row.prompt(turn) for row in rows_of(episodes) for turn in row.turns]
        replies = [reply for episode in episodes for reply in replies_of(episode)]
        pictures = [[picture.image for picture in prompt.pictures] for prompt in prompts]
        texts = [chat.decode(prompt.ids) for prompt in prompts]
        return endpoint.correct(list(zip(texts, pictures, replies, strict=True)))

    # The task's solver needs the env's state, so each episode is played again.
    slots, corrections = len(pool.workers) or 1, []
    counts = Counter(corrector_tokens=0, corrector_skipped=0)
    calls = [(i % slots, by_solver, (e.seed, e.options, replies_of(e))) for i, e in enumerate(episodes)]
    for episode, replay in zip(episodes, pool.run(calls), strict=True):
        if isinstance(replay, Fault):
            counts["corrector_skipped"] += len(episode.turns)
            replay = [None] * len(episode.turns)
        corrections += replay
    return corrections, counts


def corrector_guidance(
    endpoint: Endpoint | None, pool: Pool, chat: Chat, episodes: list[Episode], cfg: Config
) -> tuple[list[Row], dict[str, int]]:
    """GTR: an outside model, or the task's solver, rewrites the thoughts that it rejects."""
    mine = list(parallel.contiguous_shard(episodes))
    corrections, counts = corrections_of(endpoint, pool, chat, mine)
    prompts = [row.prompt(turn) for row in rows_of(mine) for turn in row.turns]

    found = []
    for prompt, correction in zip(prompts, corrections, strict=True):
        if not correction:
            continue
        reply, thought = correction
        ids = chat.encode_reply(reply)
        if len(ids) > cfg.max_new_tokens:  # the agent could never say it
            counts["corrector_skipped"] += 1
            continue
        found.append(target(prompt, ids, chat.span(ids, reply, thought), "thought"))

    totals = {name: sum(parallel.all_gather([count])) for name, count in counts.items()}
    return [row for row in parallel.all_gather(found) if row], totals


class Guides(NamedTuple):
    """What guidance may draw on. What its kind does not need may be None."""

    teacher: Any
    sampler: Any
    pool: Any
    endpoint: Endpoint | None


def guide(
    agent: Policy, guides: Guides, episodes: list[Episode], cfg: Config, iteration: int | str
) -> tuple[dict[str, Any], list[Row]]:
    """Guide episodes that `score_rollouts` has seen. Returns metrics, and new target thoughts."""
    metrics: dict[str, Any] = {"teacher_kl": None}
    targets: list[Row] = []
    if cfg.guidance == "kl":
        metrics["teacher_kl"] = kl_guidance(agent, guides.teacher, episodes, cfg)
    elif cfg.guidance == "sft":
        with guides.sampler.serving(guides.teacher) as sampler:
            targets = sft_guidance(sampler, agent.chat, guides.pool.rules, episodes, cfg, iteration)
            metrics["teacher_serving_error"] = sampler.error
    elif cfg.guidance == "corrector":
        targets, counts = corrector_guidance(guides.endpoint, guides.pool, agent.chat, episodes, cfg)
        metrics |= counts
    return metrics | {"targets": len(targets)}, targets


def main(flags: dict[str, Any]) -> dict[str, Any]:
    cfg = settings.resolve("guidance", flags)
    folders.check_new(cfg.out)
    by_teacher = cfg.guidance in ("kl", "sft")
    if cfg.guidance == "none" or (by_teacher and "teacher" not in flags):
        raise UserError("guidance.py needs --teacher M, such as a merge, or --guidance corrector")

    endpoint, agent = connect(cfg), load.frozen(cfg.model, cfg)
    episodes, targets = records.load(cfg.rollouts, agent.chat.fingerprint)
    teacher: Any = load.teacher(agent, cfg) if by_teacher else None
    sampler = samplers.for_policy(teacher, cfg) if cfg.guidance == "sft" else None
    pool = None if cfg.guidance == "kl" else cfg.make_pool(train=True)

    summary: dict[str, Any] = {"turns": len(turns_of(rows_of(episodes)))}
    if cfg.guidance == "kl":
        summary["logprob_gap"] = score.score_rollouts(agent, None, episodes, cfg)
        score.warn_if_off_policy(summary["logprob_gap"], agent)
    metrics, new = guide(agent, Guides(teacher, sampler, pool, endpoint), episodes, cfg, "by hand")

    with runs.output(cfg, cfg.out) as folder:
        header = {"tokenizer": agent.chat.fingerprint, "settings": vars(cfg)}
        records.save(folder, header, episodes, targets + new)
    if sampler:  # last, since closing vLLM ends the ranks' process group
        sampler.close()
    return summary | metrics | {"targets": len(targets + new), "out": cfg.out}


if __name__ == "__main__":
    parallel.launch("guidance", main)
