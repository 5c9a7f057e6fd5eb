import dataclasses
import functools
import math

import pytest
import torch
from helpers import LEVER, nudge, play, settings, stage

import guidance
from gtr_turbo import load, parallel, samplers
from gtr_turbo.config import Config
from gtr_turbo.records import Episode, Row, mean, rows_of, turns_of
from gtr_turbo.score import ForwardPass, Sampling, score_rollouts


@pytest.fixture(scope="module")
def played(base):
    cfg = settings(base, temperature=0.7)
    agent, teacher = load.from_files(base, cfg), nudge(load.trainable(base, cfg))
    episodes = play(agent, cfg)
    episodes[0].turns[0].thought = (0, 0)
    score_rollouts(agent, None, episodes, cfg)
    return agent, teacher, episodes, cfg


def naive_kl(estimator, agent, teacher, ids):
    """From each side's whole distributions over the guided tokens."""
    xs = [(a[i] - t[i]).item() for a, t, i in zip(agent, teacher, ids, strict=True)]
    kl = torch.nn.functional.kl_div
    return {
        "clip": lambda: max(0, mean(xs)),
        "token-clip": lambda: mean(min(max(x, 0), 10) for x in xs),
        "abs": lambda: abs(mean(xs)),
        "k3": lambda: mean(math.exp(-x) + x - 1 for x in xs),
        "raw": lambda: mean(xs),
        "exact": lambda: kl(teacher, agent, log_target=True, reduction="sum").item() / max(1, len(ids)),
        "forward": lambda: kl(agent, teacher, log_target=True, reduction="sum").item() / max(1, len(ids)),
    }[estimator]()


@pytest.mark.parametrize("scope", ["thought", "reply"])
@pytest.mark.parametrize("estimator", ["clip", "token-clip", "abs", "k3", "raw", "exact", "forward"])
@torch.no_grad()
@pytest.mark.quick
def test_estimators_equal_a_naive_loop(played, estimator, scope):
    agent, teacher, episodes, cfg = played
    assert (
        guidance.kl_guidance(agent, teacher, episodes, dataclasses.replace(cfg, estimator=estimator, scope=scope)) != 0
    )
    for row in rows_of(episodes):
        (turn,) = row.turns
        part = slice(*turn.thought) if scope == "thought" else slice(None)
        sides = [ForwardPass(policy, [row], Sampling(0.7)).log_softmax(part) for policy in (agent, teacher)]
        assert turn.kl == pytest.approx(naive_kl(estimator, *sides, row.ids[turn.start :][part]), abs=2e-5)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("estimator", "wanted"),
    [
        ("clip", [0, 6.5, 0]),
        ("token-clip", [0.5, 5.5, 0]),
        ("abs", [1, 6.5, 0]),
        ("k3", [(1 / math.e + math.e**3 - 4) / 2, (math.e**-12 + 11 + 1 / math.e) / 2, 0]),
        ("raw", [-1, 6.5, 0]),
    ],
)
def test_each_estimator_of_the_sampled_tokens_by_hand(played, estimator, wanted):
    """Three turns of three tokens. The first two think for two tokens, and the last has no thought."""
    row = Row([40])
    for thought in [(0, 2), (0, 2), (0, 0)]:
        row.reply([40, 41, 42], thought=thought)
    x = torch.tensor([1.0, -3, 50, 12, 1, -50, 7, 7, 7], device=parallel.DEVICE)
    found = guidance.turn_kl(x, ForwardPass(played[0], [row], Sampling()), Config(estimator=estimator))
    assert found.tolist() == pytest.approx(wanted)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("estimator", "wanted"),
    [("exact", 0.5 * math.log(0.5 / 0.9) + 0.5 * math.log(5)), ("forward", 0.9 * math.log(1.8) + 0.1 * math.log(0.2))],
)
def test_each_estimator_of_the_whole_vocabulary_by_hand(base, estimator, wanted):
    cfg, row = settings(base, estimator=estimator), Row([40])
    row.reply([40, 41, 40], thought=(0, 2))

    def always(*probabilities):
        policy = load.frozen(base, cfg)
        logits = torch.full([policy.chat.vocab], -1e4, device=parallel.DEVICE)
        logits[40:42] = torch.tensor(probabilities).log()
        policy.logits = lambda hidden: logits.expand(len(hidden), -1)
        return policy

    found = guidance.kl_guidance(always(0.5, 0.5), always(0.9, 0.1), [Episode(0, 0, 0, 0, [row])], cfg)
    assert found == pytest.approx(wanted, abs=1e-6)


@pytest.mark.parametrize("estimator", ["clip", "token-clip", "k3"])
@torch.no_grad()
def test_a_turn_keeps_the_log_ratio_of_each_guided_token_whatever_the_estimator(played, estimator):
    agent, teacher, episodes, cfg = played
    guidance.kl_guidance(agent, teacher, episodes, dataclasses.replace(cfg, estimator=estimator))
    for row in rows_of(episodes):
        (turn,) = row.turns
        ours, theirs = (ForwardPass(policy, [row], Sampling(0.7)).logprobs() for policy in (agent, teacher))
        wanted = [x if i in range(*turn.thought) else 0 for i, x in enumerate((ours - theirs).tolist())]
        assert turn.token_kl == pytest.approx(wanted, abs=1e-4)


def test_k_is_computed_on_thought_tokens_only(base):
    cfg = settings(base, estimator="abs")
    agent, teacher = load.from_files(base, cfg), load.from_files(base, cfg)
    episodes = [e for e in play(agent, cfg) if all(turn.action for turn in e.turns)]
    score_rollouts(agent, None, episodes, cfg)
    (a,), (b,) = agent.chat.encode("a"), agent.chat.encode("b")

    def prefer_a(_, __, logits):  # the teacher moves probability from b to a, and from nothing else
        both = logits[:, [a, b]].logsumexp(-1)
        logits[:, a], logits[:, b] = both + math.log(0.99), both + math.log(0.01)

    teacher.head.register_forward_hook(prefer_a)
    assert guidance.kl_guidance(agent, teacher, episodes, cfg) < 1e-5
    assert guidance.kl_guidance(agent, teacher, episodes, dataclasses.replace(cfg, scope="reply")) > 0.1


@pytest.fixture(scope="module")
def thinks_x(tmp_path_factory):
    out = tmp_path_factory.mktemp("teacher") / "x"
    stage("sft", task=LEVER, task_option={"words": "xxxxxxxxy"}, model="nano", out=out)
    return out


@functools.cache
def share_of_x(folder):
    cfg = settings(folder, episodes=200)
    policy = load.from_files(folder, cfg)
    return mean('"x"' in policy.chat.decode(row.ids[row.turns[0].start :]) for row in rows_of(play(policy, cfg)))


@pytest.mark.parametrize(
    "how",
    [{"guidance": "kl", "beta": 10}, {"guidance": "kl", "beta": 10, "placement": "advantage"}, {"guidance": "sft"}],
)
def test_guidance_pulls_thoughts_toward_a_different_teacher(base, thinks_x, tmp_path, how):
    sizes = {"sft_steps": 0, "iterations": 6, "episodes": 48}
    stage("train", task=LEVER, model=base, teacher=thinks_x, **how, **sizes, final_lr=1e-3, out=tmp_path)
    assert share_of_x(base) < 0.62 and share_of_x(tmp_path / "agent") > 0.75


@pytest.mark.quick
def test_sft_targets_hold_the_teachers_thought_and_retries_are_bounded(played):
    agent, _, episodes, cfg = played
    chat, temperatures = agent.chat, []
    rows = rows_of(episodes)

    class Scripted(samplers.Transformers):
        def generate(self, prompts, seeds, sampling):  # the first prompt never parses, and the second only once hotter
            temperatures.append((round(sampling.temperature, 4), len(prompts)))
            bad = 2 if sampling.temperature == 0.2 else 1
            return [
                (chat.encode_reply("?" if i < bad else '{"thoughts": "z", "action": "b"}'), [])
                for i in range(len(prompts))
            ]

    targets = guidance.sft_guidance(Scripted(agent, cfg), chat, cfg.make_env(True), episodes, cfg, 0)
    assert temperatures == [(0.2, len(rows)), (0.22, 2), (0.242, 1), (0.2662, 1)]
    for row, target in zip(rows[1:], targets, strict=True):
        (turn,) = turns_of([target])
        assert target.ids[: turn.start] == row.ids[: row.turns[0].start] and target.pictures == row.pictures
        assert chat.decode(target.ids[turn.start : turn.end]) == '{"thoughts": "z' and turn.end == len(target.ids)
