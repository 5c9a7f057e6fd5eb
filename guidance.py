"""What the teacher says about each turn: a KL to its thoughts, or a target thought of its own.

    python guidance.py --rollouts played --model agent --teacher merged --out guided
    python guidance.py --rollouts played --model agent --teacher merged --out guided --guidance sft
    python guidance.py --rollouts played --model agent --out guided --guidance corrector

The teacher sees the agent's picture and prompt, and never judges the action. The output is rollouts for ppo.py.
"""

import cli

if __name__ == "__main__":
    cli.flags("guidance", __doc__)

import dataclasses
from collections import Counter
from itertools import chain
from typing import Any

import torch
from torch import Tensor

import episodes as records
import model
import parallel
import sampler as samplers
import weights
from chat import Chat, check_teacher
from config import Config, seed_of
from corrector import Endpoint, by_solver, connect
from envs import Task, UserError
from envs.pool import Fault, Pool
from episodes import Episode, Row, Turn, mean, rows_of, turns_of
from model import Policy
from sampler import Sampler
from score import (
    Sampling,
    Scores,
    in_chunks,
    log_softmax,
    micro_batches,
    publish,
    reverse_kl,
    review,
    warn_if_off_policy,
)

TEACHER_TEMPERATURES = [min(0.2 * 1.1**retry, 0.9) for retry in range(4)]  # a malformed reply is tried again, hotter


def token_kl(estimator: str, x: Tensor) -> Tensor:
    """A token's term, from x = log p_agent - log p_teacher of the sampled token."""
    if estimator == "token-clip":
        return x.clamp(0, 10)
    if estimator == "k3":
        x = x.clamp(min=-20)  # e^-x must stay finite
        return (-x).exp() + x - 1
    return x


def turn_kl(estimator: str, average: Tensor) -> Tensor:
    """K, from the mean of a turn's terms."""
    return average.clamp(min=0) if estimator == "clip" else average.abs() if estimator == "abs" else average


def guided_tokens(scores: Scores, cfg: Config) -> Tensor:
    """[tokens]: whether each reply token is one that the teacher guides."""
    return scores.in_thought | (cfg.scope == "reply")


class Lesson:
    """What the teacher would have said at each guided token of an iteration, for --placement loss.

    Its distributions are too large to keep. So its last hidden states wait on the host, and only its head runs again.
    """

    def __init__(self) -> None:
        self.states: dict[int, Tensor] = {}  # by id(turn): [guided tokens, width]

    def note(self, theirs: Scores, guided: Tensor) -> None:
        """Keep the teacher's states from one micro-batch."""
        self.teacher = theirs.policy
        counts = theirs.by_turn(guided.long()).tolist()  # [turns]
        self.states |= zip(map(id, theirs.turns), theirs.hidden[guided].cpu().split(counts), strict=True)

    def publish(self, turns: list[Turn]) -> None:
        """Give every rank all the states, since any turn may fall to it in a minibatch."""
        mine = [(i, self.states[id(turn)].clone()) for i, turn in enumerate(turns) if id(turn) in self.states]
        self.states = {id(turns[i]): states for i, states in parallel.gather(mine)}

    def kl(self, scores: Scores, cfg: Config) -> Tensor:
        """[turns]: KL(agent || teacher) over the whole vocabulary at temperature 1, averaged over guided tokens."""
        guided = guided_tokens(scores, cfg)
        ours = scores.hidden[guided]  # [guided tokens, width]
        theirs = torch.cat([self.states[id(turn)] for turn in scores.turns]).to(parallel.DEVICE)
        self.teacher.head.to(parallel.DEVICE)  # a teacher from outside waits on the host

        def of_tokens(part: slice) -> Tensor:
            with torch.no_grad():
                taught = log_softmax(self.teacher, theirs[part], Sampling(), None)  # [part, vocab]
            return reverse_kl(log_softmax(scores.policy, ours[part], Sampling(), None), taught)

        by_token = in_chunks(of_tokens, len(ours), scores.policy.chat.vocab)  # [guided tokens]
        by_turn = by_token.new_zeros(len(scores.turns)).index_add(0, scores.turn[guided], by_token)
        return by_turn / scores.by_turn(guided.float()).clamp(min=1)  # 0 for an empty thought


@torch.no_grad()
def kl_guidance(
    agent: Policy, teacher: Policy, episodes: list[Episode], cfg: Config, lesson: Lesson | None = None
) -> float:
    """Fill in each turn's K and any lesson, from one pass of the teacher over the agent's tokens. Returns K's mean.

    The agent's side comes from `review`. Only the estimators that need its whole distribution run it again.
    """
    rows, sampling = rows_of(episodes), Sampling.of(cfg)
    batches = micro_batches(rows, cfg.token_budget)
    for batch, _ in parallel.progress("guide", batches):
        theirs = Scores(teacher, batch, sampling)
        if cfg.estimator == "exact":
            terms = Scores(agent, batch, sampling).against(theirs, reverse_kl)
        elif cfg.estimator == "forward":
            terms = theirs.against(Scores(agent, batch, sampling), reverse_kl)
        else:
            terms = token_kl(cfg.estimator, theirs.old_logprobs() - theirs.logprobs())
        guided = guided_tokens(theirs, cfg)
        terms = torch.where(guided, terms, 0)
        average = theirs.by_turn(terms) / theirs.by_turn(guided.float()).clamp(min=1)  # 0 for an empty thought
        theirs.record(kl=turn_kl(cfg.estimator, average).tolist(), token_kl=theirs.split(terms))
        if lesson:
            lesson.note(theirs, guided)
    publish(rows, batches, "kl", "token_kl")
    if lesson:
        lesson.publish(turns_of(rows))
    return mean(turn.kl for turn in turns_of(rows))


def target(prompt: Row, reply: list[int], thought: tuple[int, int], scope: str) -> Row | None:
    """A row whose only turn is the guided part of a reply. What follows the thought is dropped, and so masked."""
    start, end = thought if scope == "thought" else (0, len(reply))
    at = len(prompt.ids)
    return Row(prompt.ids + reply[:end], prompt.pictures, [Turn(at + start, at + end)]) if end > start else None


def sft_guidance(
    sampler: Sampler, chat: Chat, task: Task, episodes: list[Episode], cfg: Config, stream: object
) -> list[Row]:
    """The teacher, which the sampler is serving, answers each prompt by itself. Its thoughts are the targets."""
    prompts = [row.prompt(turn) for row in rows_of(episodes) for turn in row.turns]
    waiting, answered = list(parallel.share(range(len(prompts)))), []
    for attempt, temperature in enumerate(TEACHER_TEMPERATURES):
        sampling = dataclasses.replace(Sampling.of(cfg), temperature=temperature)
        seeds = [seed_of(cfg.seed, "teacher", stream, i, attempt) for i in waiting]
        asked, waiting = waiting, []
        for i, (ids, _) in zip(asked, sampler.generate([prompts[i] for i in asked], seeds, sampling), strict=True):
            action, thought = task.parse(chat.decode(ids))
            if action is None:
                waiting.append(i)
            else:
                answered.append((i, ids, chat.span(ids, thought)))
    rows = (target(prompts[i], ids, thought, cfg.scope) for i, ids, thought in sorted(parallel.gather(answered)))
    return [row for row in rows if row]


def corrector_guidance(
    endpoint: Endpoint | None, pool: Pool, chat: Chat, episodes: list[Episode], cfg: Config
) -> tuple[list[Row], dict[str, int]]:
    """Targets for the thoughts that the corrector rejects, and counts. No endpoint means the task's solver."""
    mine = parallel.share(episodes)
    replies = [[chat.decode(ids) for ids in episode.replies] for episode in mine]
    prompts = [(e.index, row.prompt(turn)) for e in mine for row in e.rows for turn in row.turns]
    counts = Counter(corrector_tokens=0, corrector_skipped=0)
    if endpoint:
        seen = [(chat.decode(prompt.ids), [picture.image for picture in prompt.pictures]) for _, prompt in prompts]
        corrections, counts = endpoint.correct([(*s, reply) for s, reply in zip(seen, chain(*replies), strict=True)])
    else:
        slots, corrections = len(pool.workers) or 1, []
        replays = pool.run([(i % slots, by_solver, (e.seed, e.options, replies[i])) for i, e in enumerate(mine)])
        for replay, said in zip(replays, replies, strict=True):
            corrections += [None] * len(said) if isinstance(replay, Fault) else replay
            counts["corrector_skipped"] += len(said) * isinstance(replay, Fault)
    found = []
    for (index, prompt), correction in zip(prompts, corrections, strict=True):
        if correction and len(ids := chat.answer(correction[0])) > cfg.max_new_tokens:  # the agent could never say it
            counts["corrector_skipped"] += 1
        elif correction:
            start, end = (at and at + len(chat.lead) for at in correction[1])
            found.append((index, target(prompt, ids, chat.span(ids, (start, end)), "thought")))
    totals = {name: sum(parallel.gather([count])) for name, count in counts.items()}
    return [row for _, row in sorted(parallel.gather(found), key=lambda pair: pair[0]) if row], totals


def sampler_for(teacher: Policy, cfg: Config) -> Sampler:
    """A sampler for a teacher from a folder. vLLM would round an fp32 merge to 16 bits, so `auto` avoids that."""
    if teacher.deltas() and cfg.sampler != "transformers":
        cli.say("warning: vLLM rounds this teacher to 16 bits, and loses a part of its delta; --dtype float32 keeps it")
        if cfg.sampler == "auto":
            cfg = dataclasses.replace(cfg, sampler="transformers")
    return samplers.choose(cfg, bool(teacher.lora))(teacher, cfg)


def main(given: dict[str, Any]) -> dict[str, Any]:
    cfg = records.settings(given)
    weights.check_new(cfg.out)
    if cfg.guidance == "none" or (cfg.guidance != "corrector" and "teacher" not in given):
        raise UserError("guidance.py needs --teacher M, such as merge.py's output, or --guidance corrector")
    endpoint, agent = connect(cfg), model.load_frozen(cfg.model, cfg)
    episodes, targets = records.load(cfg.rollouts, agent.chat.fingerprint)
    summary: dict[str, Any] = {"teacher_kl": None, "turns": len(turns_of(rows_of(episodes))), "out": cfg.out}
    if cfg.guidance == "corrector":
        new, counts = corrector_guidance(endpoint, cfg.make_pool(train=True), agent.chat, episodes, cfg)
        targets, summary = targets + new, summary | counts
    else:
        check_teacher(cfg, agent.chat)
        teacher = model.load_teacher(cfg.teacher, cfg)
    if cfg.guidance == "kl":
        summary["logprob_gap"] = review(agent, None, episodes, cfg)
        warn_if_off_policy(summary["logprob_gap"], agent)
        summary["teacher_kl"] = kl_guidance(agent, teacher, episodes, cfg)
    elif cfg.guidance == "sft":
        sampler = sampler_for(teacher, cfg)
        with sampler.serving(teacher):
            targets += sft_guidance(sampler, agent.chat, cfg.make_env(train=True), episodes, cfg, "by hand")
    with weights.atomic(cfg.out) as folder:
        records.save(
            folder, {"tokenizer": agent.chat.fingerprint, "settings": dataclasses.asdict(cfg)}, episodes, targets
        )
    if cfg.guidance == "sft":
        sampler.close()
    return summary | {"targets": len(targets)}


if __name__ == "__main__":
    parallel.launch("guidance", main)
