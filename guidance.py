"""What the teacher says about each turn: a KL to its own thoughts, or a target thought to imitate.

In:   episodes, the agent that played them, and a teacher.
Out:  the same episodes, with a KL on each turn, or with target thoughts beside them. They go to ppo.py.

    python guidance.py --rollouts played --model agent --teacher merged --out guided
    python guidance.py --rollouts played --model agent --teacher merged --out guided --guidance sft
    python guidance.py --rollouts played --model agent --out guided --guidance corrector

The teacher sees the agent's picture and prompt. It guides the thought, and leaves the action to the reward.
"""

import cli

if __name__ == "__main__":
    cli.flags("guidance", __doc__)

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

import episodes as records
import model
import parallel
import sampler as samplers
import score
import weights
from chat import Chat, check_teacher
from config import Config, seed_of
from corrector import Endpoint, by_solver, connect
from envs import Task, UserError, edge
from envs.pool import Fault, Pool
from episodes import Episode, Row, Turn, mean, rows_of, turns_of
from model import Policy
from sampler import Sampler
from score import Sampling, Scores, micro_batches, reverse_kl

TEACHER_TEMPERATURES = [min(0.2 * 1.1**retry, 0.9) for retry in range(4)]  # a malformed reply is tried again, hotter


def guide(
    agent: Policy,
    teacher: Policy | None,
    episodes: list[Episode],
    cfg: Config,
    *,
    serving: Callable[[Policy], AbstractContextManager[Sampler]],
    pool: Callable[[], Pool],
    endpoint: Endpoint | None,
    stream: object,
) -> tuple[list[Row], dict[str, Any]]:
    """Guide the episodes as --guidance says. Returns any target thoughts, and metrics.

    Only the forms that make targets need a sampler (`serving`), envs (`pool`) or an `endpoint`. `stream` seeds samples.
    """
    targets: list[Row] = []
    metrics: dict[str, Any] = {}
    if teacher and cfg.guidance == "kl":
        metrics = {"teacher_kl": kl_guidance(agent, teacher, episodes, cfg)}
    elif teacher and cfg.guidance == "sft":
        with serving(teacher) as sampler:
            targets = sft_guidance(sampler, agent.chat, pool().rules, episodes, cfg, stream)
            metrics = {"teacher_serving_error": sampler.error}
    elif cfg.guidance == "corrector":
        targets, metrics = corrector_guidance(endpoint, pool(), agent.chat, episodes, cfg)
    return targets, {"teacher_kl": None, "targets": len(targets), **metrics}


# KL guidance, in the paper's form: one number K for each turn, which advantages.py takes from reward or advantage.


def token_kl(estimator: str, x: Tensor) -> Tensor:
    """Each token's term of K, from x = log p_agent - log p_teacher of the sampled token. Both are [tokens]."""
    if estimator == "token-clip":
        return x.clamp(0, 10)
    if estimator == "k3":
        x = x.clamp(min=-20)  # e^-x must stay finite
        return (-x).exp() + x - 1
    return x


def turn_kl(estimator: str, average: Tensor) -> Tensor:
    """Each turn's K, from the mean of its tokens' terms. Both are [turns]."""
    if estimator == "clip":
        return average.clamp(min=0)
    if estimator == "abs":
        return average.abs()
    return average


def guided_tokens(scores: Scores, cfg: Config) -> Tensor:
    """[tokens]: whether each reply token is one that the teacher guides."""
    return scores.in_thought | (cfg.scope == "reply")


@torch.no_grad()
def kl_guidance(agent: Policy, teacher: Policy, episodes: list[Episode], cfg: Config) -> float:
    """Run the teacher over the agent's tokens, and write K, and any lesson, on each turn. Returns K's mean.

    The agent's log-probs come from `score.review`. Only the estimators that need its whole distribution run it again.
    """
    rows, sampling = rows_of(episodes), Sampling.of(cfg)
    batches = micro_batches(rows, cfg.token_budget, teacher)
    for batch, _ in parallel.progress("guide", batches):
        theirs = Scores(teacher, batch, sampling)
        if cfg.estimator == "exact":
            terms = Scores(agent, batch, sampling).against(theirs, reverse_kl)
        elif cfg.estimator == "forward":
            terms = theirs.against(Scores(agent, batch, sampling), reverse_kl)
        else:
            terms = token_kl(cfg.estimator, theirs.old_logprobs() - theirs.logprobs())

        guided = guided_tokens(theirs, cfg)  # [tokens]
        counts = theirs.by_turn(guided.long())  # [turns]
        terms = torch.where(guided, terms, 0)  # [tokens]
        kls = turn_kl(cfg.estimator, theirs.by_turn(terms) / counts.clamp(min=1))  # [turns]; 0 for an empty thought
        for turn, kl, token_terms in zip(theirs.turns, kls.tolist(), theirs.split(terms), strict=True):
            turn.kl, turn.token_kl = kl, token_terms

        if cfg.guides_by_loss:
            for turn, states in zip(theirs.turns, theirs.hidden[guided].cpu().split(counts.tolist()), strict=True):
                turn.lesson = Lesson(teacher, states)

    score.publish(rows, batches)
    publish_lessons(teacher, turns_of(rows))
    return mean(turn.kl for turn in turns_of(rows))


# KL guidance as a term of the loss (--placement loss). This form is ours, and not the paper's.


class Lesson(NamedTuple):
    """What the teacher would have said at each guided token of a turn.

    Its distributions are too large to keep. So its last hidden states wait on the host, and only its head runs again.
    """

    teacher: Policy
    states: Tensor  # [guided tokens, width]


def publish_lessons(teacher: Policy, turns: list[Turn]) -> None:
    """Give every rank all the lessons, since any turn may fall to it in a minibatch."""
    mine = [(i, turn.lesson.states.clone()) for i, turn in enumerate(turns) if turn.lesson]  # a view pickles its base
    for i, states in parallel.gather(mine):
        turns[i].lesson = Lesson(teacher, states)


def thought_kl(scores: Scores, cfg: Config) -> Tensor:
    """[turns]: KL(agent || teacher) over the whole vocabulary at temperature 1, averaged over the guided tokens."""
    lessons = [turn.lesson for turn in scores.turns if turn.lesson]
    agent, teacher = scores.policy, lessons[0].teacher
    teacher.head.to(parallel.DEVICE)  # a teacher from outside waits on the host
    guided = guided_tokens(scores, cfg)  # [tokens]
    ours = scores.hidden[guided]  # [guided tokens, width]
    theirs = torch.cat([lesson.states for lesson in lessons]).to(parallel.DEVICE)  # [guided tokens, its width]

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
    sampler: Sampler, chat: Chat, task: Task, episodes: list[Episode], cfg: Config, stream: object
) -> list[Row]:
    """Let the teacher, which the sampler is serving, answer each of the agent's prompts. Returns its thoughts."""
    prompts = [row.prompt(turn) for row in rows_of(episodes) for turn in row.turns]
    waiting = list(parallel.share(range(len(prompts))))  # this rank's prompts that have no well-formed answer yet
    answered = []
    for attempt, temperature in enumerate(TEACHER_TEMPERATURES):
        asked, waiting = waiting, []
        sampling = dataclasses.replace(Sampling.of(cfg), temperature=temperature)
        seeds = [seed_of(cfg.seed, "teacher", stream, i, attempt) for i in asked]
        for i, (ids, _) in zip(asked, sampler.generate([prompts[i] for i in asked], seeds, sampling), strict=True):
            action, thought = edge.parse(task, chat.decode(ids))
            if action is None:
                waiting.append(i)
            else:
                answered.append((i, ids, chat.span(ids, thought)))
    rows = [target(prompts[i], ids, thought, cfg.scope) for i, ids, thought in sorted(parallel.gather(answered))]
    return [row for row in rows if row]


def corrector_guidance(
    endpoint: Endpoint | None, pool: Pool, chat: Chat, episodes: list[Episode], cfg: Config
) -> tuple[list[Row], dict[str, int]]:
    """GTR: an outside model, or else the task's solver, rewrites the thoughts it rejects. Returns those, and counts."""
    mine = parallel.share(episodes)
    replies = [[chat.decode(ids) for ids in episode.replies] for episode in mine]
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
        ids = chat.answer(reply)
        if len(ids) > cfg.max_new_tokens:  # the agent could never say it
            counts["corrector_skipped"] += 1
            continue
        start, end = (at + len(chat.lead) if at else 0 for at in thought)  # the template may open a reply with a space
        found.append((index, target(prompt, ids, chat.span(ids, (start, end)), "thought")))

    totals = {name: sum(parallel.gather([count])) for name, count in counts.items()}
    in_order = sorted(parallel.gather(found), key=lambda pair: pair[0])
    return [row for _, row in in_order if row], totals


def sampler_for(teacher: Policy, cfg: Config) -> Sampler:
    """Start a sampler for a teacher from a folder. vLLM would round an fp32 merge to 16 bits, so `auto` avoids it."""
    if teacher.deltas() and cfg.sampler != "transformers":
        cli.say("warning: vLLM rounds this teacher to 16 bits, and loses a part of its delta; --dtype float32 keeps it")
        if cfg.sampler == "auto":
            cfg = dataclasses.replace(cfg, sampler="transformers")
    return samplers.choose(cfg, bool(teacher.lora))(teacher, cfg)


def main(given: dict[str, Any]) -> dict[str, Any]:
    cfg = records.settings(given)
    weights.check_new(cfg.out)
    if cfg.guidance == "none" or (cfg.guided_by_teacher and "teacher" not in given):
        raise UserError("guidance.py needs --teacher M, such as merge.py's output, or --guidance corrector")
    endpoint, agent, teacher = connect(cfg), model.load_frozen(cfg.model, cfg), None
    episodes, earlier_targets = records.load(cfg.rollouts, agent.chat.fingerprint)
    summary: dict[str, Any] = {"turns": len(turns_of(rows_of(episodes))), "out": cfg.out}
    if cfg.guided_by_teacher:
        check_teacher(cfg, agent.chat)
        teacher = model.load_teacher(cfg.teacher, cfg)
    if cfg.guidance == "kl":  # it compares with the agent's log-probs, which train.py would have by now
        summary["logprob_gap"] = score.review(agent, None, episodes, cfg)
        score.warn_if_off_policy(summary["logprob_gap"], agent)

    with contextlib.ExitStack() as until_saved:  # closing vLLM ends the ranks' process group, so that comes last

        @contextlib.contextmanager
        def serving(policy: Policy) -> Iterator[Sampler]:
            sampler = sampler_for(policy, cfg)
            with sampler.serving(policy):
                yield sampler
            until_saved.callback(sampler.close)

        tools: dict[str, Any] = {"serving": serving, "pool": lambda: cfg.make_pool(train=True), "endpoint": endpoint}
        targets, metrics = guide(agent, teacher, episodes, cfg, **tools, stream="by hand")
        targets = earlier_targets + targets
        with weights.atomic(cfg.out, new=True) as folder:
            header = {"tokenizer": agent.chat.fingerprint, "settings": dataclasses.asdict(cfg)}
            records.save(folder, header, episodes, targets)
    return metrics | summary | {"targets": len(targets)}


if __name__ == "__main__":
    parallel.launch("guidance", main)
