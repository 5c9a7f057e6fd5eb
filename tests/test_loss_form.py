"""--placement loss: the exact KL to the teacher, as a term of the loss."""

import dataclasses
import shutil
from types import SimpleNamespace

import pytest
import torch
from helpers import LEVER, TALK, assert_same_weights, metrics, nudge, play, settings, stage

import guidance
import ppo
from envs import UserError
from gtr_turbo import load, score
from gtr_turbo.config import Config
from gtr_turbo.learner import Learner
from gtr_turbo.policy import Policy
from gtr_turbo.records import Episode, Row, Turn, rows_of, turns_of
from gtr_turbo.settings import resolve

pytestmark = pytest.mark.quick


def naive_kl(agent, teacher, row, turn, scope):
    """One turn's mean KL, from a whole forward pass of each model for every token."""
    start, end = turn.thought if scope == "thought" else (0, turn.tokens)
    allowed = [i for i in range(agent.chat.vocab) if i not in agent.chat.banned]
    terms = []
    for at in range(turn.start + start, turn.start + end):
        ids, pictures = torch.tensor([row.ids[:at]]), row.pictures[: turn.pictures]
        positions = agent.positions([row], len(row.ids))[..., :at]
        p, q = (it.head(it.hidden(ids, positions, pictures)[0, -1])[allowed].softmax(-1) for it in (agent, teacher))
        terms.append((p * (p / q).log()).sum())
    return sum(terms) / max(1, len(terms))


@pytest.mark.parametrize("changes", [{}, {"scope": "reply"}, {"algo": "grpo", "group_size": 2, "task": TALK}])
def test_loss_and_gradient_equal_a_naive_loop(base, monkeypatch, changes):
    monkeypatch.setattr(score, "CHUNK_LOGITS", 1000)
    sampling = {"temperature": 0.7, "repetition_penalty": 1.3, "episodes": 2, "token_budget": 100}  # none of it counts
    cfg = settings(base, guidance="kl", placement="loss", beta=3.0, **sampling | changes)
    learner, teacher = Learner(load.trainable(base, cfg), cfg), nudge(load.trainable(base, cfg))
    episodes = play(learner.agent, cfg)
    rows = rows_of(episodes)
    rows[0].turns[0].thought = (0, 0)
    score.score_rollouts(learner.agent, learner.value_head, episodes, cfg)
    guidance.kl_guidance(learner.agent, teacher, episodes, cfg)
    learner.teacher = teacher
    agent = nudge(learner.agent, seed=1)  # it has moved since the teacher's pass

    weight = lambda turn: turn.tokens if cfg.algo == "grpo" else 1  # noqa: E731
    wanted = 3 * sum(weight(t) * naive_kl(agent, teacher, row, t, cfg.scope) for row in rows for t in row.turns)
    unguided = dataclasses.replace(cfg, guidance="none")
    found = ppo.losses(learner, rows, cfg)["loss"] - ppo.losses(learner, rows, unguided)["loss"]
    assert wanted > 0.01 and found.item() == pytest.approx(wanted.item(), rel=1e-3)
    params = list(agent.trainable().values())
    ours, naive = (torch.cat([g.flatten() for g in torch.autograd.grad(x, params)]) for x in (found, wanted))
    assert (ours - naive).norm() < 1e-3 * naive.norm()


@pytest.mark.parametrize("algo", ["ppo", "grpo"])
def test_k_stays_out_of_the_advantages(base, algo):
    cfg = settings(base, algo=algo, group_size=2, guidance="kl", placement="loss")
    episodes, found = play(load.from_files(base, cfg), cfg), []
    for kl in (0.0, 1.0):
        episodes[0].turns[0].kl = kl
        getattr(ppo, f"{algo}_advantages")(episodes, cfg)
        found.append([turn.advantage for turn in turns_of(rows_of(episodes))])
    assert found[0] == found[1]


def test_a_run_passes_the_teacher_once_an_iteration_and_is_drawn_to_it(base, teacher, tmp_path, monkeypatch):
    passes, hidden = [], Policy.hidden

    def counted(policy, *given, **more):
        passes.append(policy.base == teacher)
        return hidden(policy, *given, **more)

    monkeypatch.setattr(Policy, "hidden", counted)
    flags = {"task": LEVER, "model": base, "sft_steps": 0, "iterations": 4, "epochs": 3, "episodes": 6, "lr": 2e-4}
    stage("train", **flags, teacher=teacher, placement="loss", beta=100, out=tmp_path / "run")
    lines = metrics(tmp_path / "run")
    assert sum(passes) == 4 and lines[4]["thought_kl"] < lines[1]["thought_kl"] / 2


def test_by_hand_the_teacher_is_the_one_given_or_the_one_that_guided(base, teacher, rollouts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(teacher, "merged")  # a folder, although that is also the name of a run's own teacher
    stage("guidance", rollouts=rollouts, model=base, teacher="merged", out="guided")
    flags = {"model": base, "placement": "loss", "beta": 1}
    assert stage("ppo", **flags, rollouts=rollouts, teacher=teacher, out="a")["thought_kl"] > 0
    assert stage("ppo", **flags, rollouts="guided", out="b")["thought_kl"] > 1e-3
    assert_same_weights(tmp_path / "a", tmp_path / "b")
    with pytest.raises(UserError, match="needs --teacher"):
        stage("ppo", **flags, rollouts=rollouts, out="c")


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ({}, ("loss", 3, 3)),
        ({"placement": "advantage"}, ("advantage", 10, 3)),
        ({"estimator": "k3", "placement": "advantage", "beta": 10}, ("advantage", 10, 3)),
        ({"placement": "reward", "beta": 2}, ("reward", 2, 3)),
        ({"algo": "grpo", "guidance": "kl"}, ("advantage", 10, 2)),
    ],
)
def test_nanos_default_on_points24_is_for_ppo_alone_and_a_flag_changes_only_its_own_setting(flags, wanted):
    cfg = resolve("train", {"task": "points24"} | flags)
    assert (cfg.placement, cfg.beta, cfg.minibatches) == wanted


def test_by_hand_an_estimator_is_chosen_before_the_placement(rollouts, tmp_path):
    header = shutil.copytree(rollouts, tmp_path / "played") / "rollouts.json"
    header.write_text(header.read_text().replace('"placement": "reward"', '"placement": "loss"'))
    cfg = resolve("guidance", {"rollouts": str(tmp_path / "played"), "estimator": "k3"})
    assert (cfg.placement, cfg.estimator) == ("loss", "k3")


def test_the_teachers_share_of_the_advantages_by_hand():
    """Returns of 1 and 0 give A = +-0.7071. K moves them by 0.3 and 0.4: a norm of 0.5, against one of 1."""
    turns = [Turn(0, 1, reward=1, kl=0.15), Turn(0, 1, reward=0, kl=0.2)]
    episodes = [Episode(i, 0, 0, rows=[Row([0], [], [turn])]) for i, turn in enumerate(turns)]
    cfg = Config(algo="grpo", placement="advantage", beta=2)
    found = ppo.advantages(SimpleNamespace(agent=SimpleNamespace(dtype=torch.float32)), episodes, cfg)
    assert found["teacher_share"] == pytest.approx(0.5 / 1.5, abs=1e-5)


def test_the_teachers_share_of_the_gradient_starts_at_nothing_and_its_odds_grow_as_beta(
    base, teacher, rollouts, tmp_path
):
    flags = {"rollouts": rollouts, "model": base, "placement": "loss"}
    assert stage("ppo", **flags, teacher=base, beta=1, out=tmp_path / "same")["teacher_share"] < 1e-4
    low, high = (stage("ppo", **flags, teacher=teacher, beta=b, out=tmp_path / str(b))["teacher_share"] for b in (1, 5))
    assert low > 0.01 and high / (1 - high) == pytest.approx(5 * low / (1 - low), rel=1e-3)
