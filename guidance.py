"""What the teacher says about each turn: a KL to its thoughts, or a target thought of its own.

    python guidance.py --rollouts played --model agent --teacher merged --out guided
    python guidance.py --rollouts played --model agent --teacher merged --out guided --guidance sft
    python guidance.py --rollouts played --model agent --out guided --guidance corrector

The teacher sees the agent's picture and prompt, and never judges the action. The output is rollouts for ppo.py.
"""

import config

if __name__ == "__main__":
    config.flags("guidance", __doc__)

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
from chat import Chat
from config import Config, seed_of
from corrector import Endpoint, by_solver, connect
from envs import Task, UserError
from envs.pool import Pool
from episodes import Episode, Row, Turn, mean, rows_of, turns_of
from model import Policy
from sampler import Sampler
from score import Sampling, Scores, annotate, review, warn_if_off_policy

TEACHER_TEMPERATURES = [min(0.2 * 1.1**retry, 0.9) for retry in range(4)]  # a malformed reply is tried again, hotter


def reverse_kl(agent: Tensor, teacher: Tensor) -> Tensor:
    """KL(agent || teacher) = sum_v p_agent (log p_agent - log p_teacher), from log-probs of shape [tokens, vocab]."""
    return (agent.exp() * (agent - teacher)).sum(-1)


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


def kl_guidance(agent: Policy, teacher: Policy, episodes: list[Episode], cfg: Config) -> float:
    """Fill in each turn's K, from one pass of the teacher over the agent's own tokens. Returns its mean.

    The agent's side comes from `review`. Only the estimators that need its whole distribution run it again.
    """
    sampling = Sampling.of(cfg)

    def compute(rows: list[Row]) -> dict[str, list]:
        theirs = Scores(teacher, rows, sampling)
        if cfg.estimator in ("exact", "forward"):
            ours = Scores(agent, rows, sampling)
            left, right = (ours, theirs) if cfg.estimator == "exact" else (theirs, ours)
            terms = left.reduce(lambda logp, part: reverse_kl(logp, right.log_softmax(part)))
        else:
            old = torch.tensor([logprob for turn in theirs.turns for logprob in turn.logprobs], device=parallel.DEVICE)
            terms = token_kl(cfg.estimator, old - theirs.logprobs())
        guided = theirs.in_thought | (cfg.scope == "reply")
        terms = torch.where(guided, terms, 0)
        average = theirs.by_turn(terms) / theirs.by_turn(guided.float()).clamp(min=1)  # 0 for an empty thought
        return {"kl": turn_kl(cfg.estimator, average).tolist(), "token_kl": theirs.split(terms)}

    annotate("guide", rows_of(episodes), cfg.token_budget, compute)
    return mean(turn.kl for turn in turns_of(rows_of(episodes)))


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
    endpoint: Endpoint | None, pool: Pool, chat: Chat, episodes: list[Episode]
) -> tuple[list[Row], dict[str, int]]:
    """Targets for the thoughts that the corrector rejects, and what asking cost. No endpoint means the solver."""
    mine = parallel.share(episodes)
    turns = [[(row, turn) for row in episode.rows for turn in row.turns] for episode in mine]
    prompts = [[row.prompt(turn) for row, turn in pairs] for pairs in turns]
    replies = [[chat.decode(row.ids[turn.start : turn.end]) for row, turn in pairs] for pairs in turns]
    counts: Counter[str] = Counter()
    if endpoint:
        pairs = zip(chain(*prompts), chain(*replies), strict=True)
        cases = [(chat.decode(prompt.ids), [p.image for p in prompt.pictures], reply) for prompt, reply in pairs]
        corrections, counts = endpoint.correct(cases)
    else:
        replays = pool.run([(0, by_solver, (episode.seed, said)) for episode, said in zip(mine, replies, strict=True)])
        corrections = [
            c
            for r, said in zip(replays, replies, strict=True)
            for c in (r if isinstance(r, list) else [None] * len(said))
        ]
    order, found = [episode.index for episode, said in zip(mine, replies, strict=True) for _ in said], []
    for index, prompt, correction in zip(order, chain(*prompts), corrections, strict=True):
        if correction:
            ids = chat.answer(correction[0])
            start, end = (at and at + len(chat.lead) for at in correction[1])
            found.append((index, target(prompt, ids, chat.span(ids, (start, end)), "thought")))
    targets = [row for _, row in sorted(parallel.gather(found), key=lambda pair: pair[0]) if row]
    everyone = parallel.gather([counts])
    return targets, {name: sum(count[name] for count in everyone) for name in counts}


def check_teacher(cfg: Config, chat: Chat) -> None:
    """A teacher from outside scores the agent's ids, so it must read them alike."""
    if not cfg.outside_teacher:
        return
    other = Chat(weights.Checkpoint(cfg.teacher).base(), cfg)
    if other.fingerprint != chat.fingerprint:
        raise UserError(f"the teacher {cfg.teacher} has another tokenizer than the model")
    if chat.sees and not (
        other.sees and all(other.layout(size) == chat.layout(size) for size in [(56, 56), (1000, 700)])
    ):
        raise UserError(f"the teacher {cfg.teacher} processes pictures differently from the model")


def main(given: dict[str, Any]) -> dict[str, Any]:
    cfg = records.settings(given)
    weights.check_new(cfg.out)
    if cfg.guidance == "none" or (cfg.guidance != "corrector" and "teacher" not in given):
        raise UserError("guidance.py needs --teacher M, such as merge.py's output, or --guidance corrector")
    endpoint, agent = connect(cfg), model.load_frozen(cfg.model, cfg)
    episodes, targets = records.load(cfg.rollouts, agent.chat.fingerprint)
    summary: dict[str, Any] = {"teacher_kl": None, "turns": len(turns_of(rows_of(episodes))), "out": cfg.out}
    if cfg.guidance == "corrector":
        new, counts = corrector_guidance(endpoint, cfg.make_pool(train=True), agent.chat, episodes)
        targets, summary = targets + new, summary | counts
    else:
        teacher = model.load_teacher(cfg.teacher, cfg)
        check_teacher(dataclasses.replace(cfg, teacher=str(teacher.base.resolve())), agent.chat)
    if cfg.guidance == "kl":
        summary["logprob_gap"] = review(agent, None, episodes, cfg)
        warn_if_off_policy(summary["logprob_gap"], agent)
        summary["teacher_kl"] = kl_guidance(agent, teacher, episodes, cfg)
    elif cfg.guidance == "sft":
        sampler = samplers.choose(cfg)(teacher, cfg)
        with sampler.serving(teacher):
            targets += sft_guidance(sampler, agent.chat, cfg.make_env(train=True), episodes, cfg, "by hand")
    with weights.atomic(cfg.out) as folder:
        records.save(
            folder, {"tokenizer": agent.chat.fingerprint, "settings": dataclasses.asdict(cfg)}, episodes, targets
        )
    return summary | {"targets": len(targets)}


if __name__ == "__main__":
    parallel.launch("guidance", main)
