"""A user's own task, growing conversations, text-only models and worker processes."""

import dataclasses
import os
import signal
import time

import pytest
import torch
import toy
from helpers import LEVER, ROOT, TALK, nudge, play, settings, stage

import envs
from envs import UserError
from envs.common.pool import Fault, Pool
from envs.common.validation import start
from gtr_turbo import load
from gtr_turbo.metrics import summarise
from gtr_turbo.records import Episode, Row, Turn
from gtr_turbo.score import ForwardPass, Sampling, score_rollouts

EXAMPLE = ROOT / "examples" / "taller.py"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[picture]), {}", "[picture])", r"Taller.reset must return \(Observation, dict\), not Observation"),
        ("[picture])", "picture)", "a list of PIL images"),
        ("True, False, {", "True, {", r"Taller.step must return \(Observation, reward, terminated"),
        ('{"success": right}', "{}", 'must put "success"'),
        ("def step(", "def stop(", "must define step"),
        (", options: dict | None = None", "", "Taller.reset must take"),
        ('"action": self.answer', '"act": self.answer', "demonstrate: it must give None, or a reply that parses"),
        ("Taller(Task)", "Taller", "no subclass of envs.Task named Taller"),
        ('"sft_steps"', '"sft_stops"', "unknown setting 'sft_stops'"),
        ("left, right = ", "left, right = 1 / 0 + ", "cannot start an episode: ZeroDivisionError"),
    ],
)
def test_a_task_that_breaks_the_interface_is_told_how(tmp_path, old, new, message):
    assert old in EXAMPLE.read_text()
    (tmp_path / "task.py").write_text(EXAMPLE.read_text().replace(old, new))
    with pytest.raises(UserError, match=message):
        stage("train", task=f"{tmp_path}/task.py:Taller", model="nano", sampler="transformers", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_conversation_scored_as_one_row_equals_scoring_turn_by_turn(base):
    cfg = settings(base, task=TALK, repetition_penalty=1.2)
    policy = nudge(load.trainable(base, cfg))
    episodes, sampling = play(policy, cfg), Sampling.of(cfg)
    assert (
        all(len(e.rows) == 1 and len(e.turns) == 4 for e in episodes)
        and score_rollouts(policy, None, episodes, cfg) < 1e-3
    )
    for (row,) in (episode.rows for episode in episodes):
        alone = [Row(row.ids[: turn.end], row.pictures[: turn.pictures], [turn]) for turn in row.turns]
        wanted = torch.cat([ForwardPass(policy, [one], sampling).logprobs() for one in alone])
        torch.testing.assert_close(ForwardPass(policy, [row], sampling).logprobs(), wanted, atol=2e-5, rtol=0)


@pytest.fixture(scope="module")
def talker(base, tmp_path_factory):
    out = tmp_path_factory.mktemp("talk") / "base"
    stage("sft", task=TALK, model=base, sft_steps=20, out=out)
    return out


@pytest.mark.parametrize("how", ["kl", "sft", "corrector"])
def test_conversations_train(talker, tmp_path, how):
    summary = stage("train", task=TALK, model=talker, sft_steps=0, guidance=how, out=tmp_path)
    assert summary["turns"] == 4 and summary["logprob_gap"] < 1e-3 and (summary["teacher_kl"] or summary["targets"]) > 0


@pytest.mark.parametrize("task", ["points24", "ezpoints", "numberline", "blackjack"])
def test_a_text_only_model_trains_on_the_text_form(text_model, tmp_path, task):
    flags = {"task": task, "task_option": {"text": True}, "model": text_model, "lora_rank": 4, "context": 1024}
    sizes = {"sft_steps": 2, "sft_batch": 2, "iterations": 1, "epochs": 1, "episodes": 2, "eval_episodes": 0}
    summary = stage("train", **flags, **sizes, max_new_tokens=4, sampler="transformers", out=tmp_path)
    assert summary["logprob_gap"] < 1e-3


def test_workers_play_the_same_episodes(base):
    cfg = settings(base)
    policy = load.frozen(base, cfg)
    assert play(policy, dataclasses.replace(cfg, env_workers=3)) == play(policy, cfg)


def test_a_worker_that_dies_or_stalls_loses_only_its_own_episodes(monkeypatch):
    pool = Pool(LEVER, {}, 2.0, workers=2)
    reset = [(slot, start, (0, {})) for slot in range(3)]
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    dead, fine, lost = pool.run([(0, toy.call, (os._exit, 1)), *reset[1:]])
    assert isinstance(dead, Fault) and isinstance(lost, Fault) and fine.text.startswith("Pull.")
    stalled, *others = pool.run([(0, toy.call, (time.sleep, 60)), *reset[1:]])
    assert "TimeoutError" in stalled.message and others == [fine, fine]


def test_a_worker_outlives_a_schedulers_signal(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    signals = [(0, toy.call, (signal.raise_signal, number)) for number in (signal.SIGTERM, signal.SIGUSR1)]
    assert Pool(LEVER, {}, 2.0, workers=1).run(signals) == [None, None]


def test_gym_success_follows_the_envs_threshold():
    env = envs.make("gym", id="CartPole-v1", size="28")
    env.reset(seed=0)
    while not (step := env.step("0"))[2]:
        pass
    assert step[1] == 1 and not step[4]["success"]  # it fell, on a positive reward
    env = envs.make("gym", id="CartPole-v1", size="28", kwargs='{"max_episode_steps": 4}', solved="4")
    env.reset(seed=0)
    assert [env.step(action)[4]["success"] for action in "0101"] == [False, False, False, True]


def test_the_action_must_come_last_so_that_no_thought_escapes_guidance():
    replies = ['{"thoughts": "x", "action": "a"}', '{"action": "a", "thoughts": "x"}', '{"action": " "}']
    assert [envs.Task().parse(reply)[0] for reply in replies] == ["a", None, None]


def test_episodes_whose_last_info_has_no_kind_are_not_left_out():
    won, lost = (Episode(0, 0, 0, 0, [Row([1], [], [Turn(0, 1)])], end="done") for _ in range(2))
    won.success, won.info = 1.0, {"kind": "red"}
    assert summarise([won, lost])["by_kind"] == {"red": 1, "unknown": 0}
