"""Runs go on after a stop, exactly; and faults never reach the weights."""

import dataclasses
import itertools
import json
import math
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest
import torch
from helpers import (
    LEVER,
    ROOT,
    argv,
    assert_same_run,
    assert_same_weights,
    edit_json,
    environment,
    metrics,
    play,
    python,
    settings,
    stage,
    torchrun,
)

import ppo
import rollout
import sft
import train
from envs import UserError
from gtr_turbo import config, load, runs
from gtr_turbo.learner import Learner
from gtr_turbo.metrics import summarise
from gtr_turbo.score import score_rollouts
from gtr_turbo.settings import resolve


@pytest.mark.parametrize(  # a teacher's history is kept one way for adapters, and another for whole models
    ("how", "lora_rank"), [("kl", 0), ("kl", 4), ("sft", 0), ("sft", 4), ("corrector", 0), ("none", 4)]
)
def test_resuming_is_bit_identical(base, tmp_path, monkeypatch, lora_rank, how):
    flags = {"task": LEVER, "model": base, "sft_steps": 0, "iterations": 4, "lora_rank": lora_rank, "guidance": how}
    flags["episodes"] = 6
    stage("train", **flags, eval_episodes=2, out=tmp_path / "calm")
    finish = runs.Run.finish

    def die_before_committing_3(run, *given):
        if run.iteration == 2:
            raise KeyboardInterrupt
        finish(run, *given)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runs.Run, "finish", die_before_committing_3)
        stage("train", **flags, eval_episodes=2, out=tmp_path / "stopped")
    (tmp_path / "stopped").rename(tmp_path / "moved")
    stage("train", **flags, eval_episodes=2, out=tmp_path / "moved")
    assert_same_run(tmp_path / "calm", tmp_path / "moved")
    assert [path.name for path in tmp_path.glob("moved/state/*")] == ["0004"]
    assert len(list(tmp_path.glob("moved/checkpoints/*"))) == (4 if lora_rank else 0)


@pytest.mark.parametrize(("minutes", "saved"), [(0, [1, 2, 3, 4, 5, 6]), (2.5, [1, 4, 6]), (60, [1, 6])])
def test_the_state_is_saved_by_the_clock_and_at_both_ends(base, tmp_path, monkeypatch, minutes, saved):
    played, found, iterate, write = [], [], train.Trainer.iterate, runs.weights.write_shards
    clock = SimpleNamespace(monotonic=lambda: 60.0 * len(played), perf_counter=time.perf_counter)  # a minute each
    monkeypatch.setattr(runs, "time", clock)
    monkeypatch.setattr(train.Trainer, "iterate", lambda trainer, i: played.append(i) or iterate(trainer, i))

    def noting_states(tensors, folder):
        if folder.parent.name == "state":
            found.append(len(played))
        write(tensors, folder)

    monkeypatch.setattr(runs.weights, "write_shards", noting_states)
    stage("train", task=LEVER, model=base, sft_steps=0, episodes=2, iterations=6, save_minutes=minutes, out=tmp_path)
    assert found == saved


@pytest.mark.parametrize(
    ("number", "module", "during", "kept"),
    [(signal.SIGUSR1, rollout, "rollout", 2), (signal.SIGTERM, ppo, "update", 3)],
)
def test_a_schedulers_signal_saves_what_is_finished(base, tmp_path, monkeypatch, number, module, during, kept):
    flags = {"task": LEVER, "model": base, "sft_steps": 0, "episodes": 4, "iterations": 4, "save_minutes": 60}
    stage("train", **flags, out=tmp_path / "calm")
    work, calls = getattr(module, during), itertools.count(1)

    def signalled_in_iteration_3(*given):
        if next(calls) == 3:
            signal.raise_signal(number)
        return work(*given)

    monkeypatch.setattr(module, during, signalled_in_iteration_3)
    with pytest.raises(KeyboardInterrupt):
        stage("train", **flags, out=tmp_path / "run")
    assert os.listdir(tmp_path / "run/state") == [f"{kept:04}"] and len(metrics(tmp_path / "run")) == kept + 1
    stage("train", **flags, out=tmp_path / "run")
    assert_same_run(tmp_path / "calm", tmp_path / "run")


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_warm_start_that_is_stopped_resumes_bit_for_bit(tmp_path, monkeypatch, lora_rank):
    flags = {"task": LEVER, "model": "nano", "sft_steps": 6, "iterations": 0, "lora_rank": lora_rank}
    stage("train", **flags, out=tmp_path / "calm")
    cross_entropy, steps = sft.cross_entropy, []

    def signalled_in_step_4(*given):
        steps.append(None)
        if len(steps) == 4:
            signal.raise_signal(signal.SIGTERM)
        return cross_entropy(*given)

    monkeypatch.setattr(sft, "cross_entropy", signalled_in_step_4)
    with pytest.raises(KeyboardInterrupt):
        stage("train", **flags, out=tmp_path / "run")
    (tmp_path / "run/notes.txt").touch()
    shutil.copytree(tmp_path / "run", tmp_path / "other")
    stage("train", **flags, out=tmp_path / "run")
    assert len(steps) == 6 and not list(tmp_path.glob("run/.base*"))
    assert_same_weights(tmp_path / "run/base", tmp_path / "calm/base")
    stage("train", **flags, sft_lr=1e-3, out=tmp_path / "other")  # another warm start begins afresh
    assert len(steps) == 12 and not list(tmp_path.glob("other/.base*"))


def test_a_run_cut_short_by_a_flag_takes_its_recipes_length_without_it(base, tmp_path):
    flags = {"task": LEVER, "model": base, "sft_steps": 0, "episodes": 2, "out": tmp_path}
    stage("train", **flags, iterations=0, eval_seed=7)
    assert stage("train", **flags)["iteration"] == 2
    assert json.loads((tmp_path / "config.json").read_text())["settings"]["eval_seed"] == 7


def test_a_command_that_lacks_a_flag_of_the_run_is_refused(base, tmp_path):
    flags = {"task": LEVER, "model": base, "sft_steps": 0, "iterations": 0, "out": tmp_path}
    given = {"guidance": "none", "task_option": {"words": "z"}}
    stage("train", **flags, **given)
    for name in given:
        with pytest.raises(UserError, match="repeat its flags"):
            stage("train", **flags, **{name: given[name]})


def test_a_run_resumes_when_its_whole_project_has_moved(base, tmp_path, monkeypatch):
    shutil.copytree(base, tmp_path / "here/model")
    shutil.copy(ROOT / "tests/toy.py", tmp_path / "here/moving.py")
    flags = {"task": "moving.py:Lever", "model": "model", "sft_steps": 0, "episodes": 2}
    monkeypatch.chdir(tmp_path / "here")
    stage("train", **flags, iterations=1)
    monkeypatch.chdir((tmp_path / "here").rename(tmp_path / "there"))
    shutil.rmtree("model")
    assert stage("train", **flags, iterations=2)["iteration"] == 2


def test_a_run_keeps_the_defaults_that_it_began_with(base, tmp_path, monkeypatch, capsys):
    flags = {"task": LEVER, "model": base, "sft_steps": 0, "episodes": 4, "final_lr": 1.0}
    stage("train", **flags, out=tmp_path / "calm")
    stage("train", **flags, iterations=1, out=tmp_path / "run")
    stored = json.loads((tmp_path / "run/config.json").read_text())
    del stored["given"], stored["settings"]["cosine_share"], stored["settings"]["save_minutes"]  # older runs have none
    (tmp_path / "run/config.json").write_text(json.dumps(stored))
    monkeypatch.setitem(config.NANO_PPO, "gamma", 0.5)
    monkeypatch.setitem(config.NANO, "cosine_share", 0.5)
    stage("train", **flags, iterations=2, out=tmp_path / "run")
    assert_same_run(tmp_path / "calm", tmp_path / "run")
    assert "keeping the run's own --cosine-share 1.0, --gamma 1.0\n" in capsys.readouterr().err


@pytest.fixture(scope="module")
def shared_start(base, tmp_path_factory):
    flags = {"task": LEVER, "model": str(base), "sft_steps": 0, "iterations": 0, "out": tmp_path_factory.mktemp("run")}
    stage("train", **flags)
    return flags


@pytest.fixture
def started(shared_start, tmp_path):
    """The flags of a run in tmp_path, which stopped before its first iteration."""
    return shared_start | {"out": shutil.copytree(shared_start["out"], tmp_path, dirs_exist_ok=True)}


def test_a_run_does_not_keep_the_settings_that_concern_its_machine(started, monkeypatch):
    monkeypatch.setitem(config.NANO, "token_budget", 999)
    assert resolve("train", started).token_budget == 999


def test_a_run_that_has_only_its_warm_start_is_bound_only_to_what_made_that(started, tmp_path):
    (tmp_path / "metrics.jsonl").unlink()
    with pytest.raises(UserError, match="has --context 2048, not 1024"):
        stage("train", **started, context=1024)
    assert stage("train", **started, beta=2)["iteration"] == 0


def start(launcher, flags, until):
    """Start train.py, and read its progress up to a text."""
    command = [sys.executable, *launcher, "train.py", *flags]
    process = subprocess.Popen(command, cwd=ROOT, env=environment(), stderr=subprocess.PIPE, text=True)
    assert any(until in line for line in process.stderr)
    return process


@pytest.mark.slow
def test_two_ranks_survive_a_dead_rank_and_sigterm_and_go_on_as_one(base, tmp_path):
    flags = argv(task=LEVER, model=base, sft_steps=0, iterations=6, shard=True, guidance="sft")
    python(*torchrun(2), "train.py", *flags, "--out", tmp_path / "calm")
    flags += ["--out", str(tmp_path / "stopped")]

    launcher = start(torchrun(2), flags, "iteration 1/")
    next(rank for rank in psutil.Process(launcher.pid).children() if rank.environ()["RANK"] == "1").kill()
    assert "the same command" in launcher.communicate(timeout=120)[1] and launcher.returncode != 0

    launcher = start(torchrun(2), flags, "turns/s")
    ranks = psutil.Process(launcher.pid).children()
    launcher.terminate()
    assert "the same command" in launcher.communicate(timeout=120)[1]
    assert not psutil.wait_procs(ranks, timeout=30)[1] and len(metrics(tmp_path / "stopped")) < 7

    python(*torchrun(2), "train.py", *flags)
    assert_same_run(tmp_path / "calm", tmp_path / "stopped")

    summary = stage(
        "train", task=LEVER, model=base, sft_steps=0, iterations=8, guidance="sft", out=tmp_path / "stopped"
    )
    assert [line["iteration"] for line in metrics(tmp_path / "stopped")] == list(range(9))
    assert summary["lr"] == pytest.approx(1e-5 + (1e-3 - 1e-5) * (1 + math.cos(math.pi * 7 / 8)) / 2)


def test_ctrl_c_says_how_to_go_on_and_a_folder_in_use_is_refused(base, tmp_path):
    flags = {"task": LEVER, "model": base, "sft_steps": 0, "iterations": 1000, "out": tmp_path}
    process = start([], argv(**flags), "iteration 1/")
    try:
        with pytest.raises(UserError, match="another run is using"):
            stage("train", **flags)
    finally:
        process.send_signal(signal.SIGINT)
    said = process.communicate(timeout=60)[1]
    assert "the same command" in said and "Traceback" not in said and process.returncode != 0


@pytest.mark.parametrize(
    "change", [{"task_option": {"words": "z"}}, {"model": "nano"}, {"guidance": "none"}, {"beta": 2}]
)
def test_a_changed_setting_is_refused_by_name(started, tmp_path, change):
    before = (tmp_path / "config.json").read_text()
    with pytest.raises(UserError, match=f"has --{next(iter(change)).replace('_', '-')} "):
        stage("train", **started | change)
    assert (tmp_path / "config.json").read_text() == before


def test_a_run_of_a_later_release_is_refused(started, tmp_path):
    edit_json(tmp_path / "config.json", format=runs.FORMAT + 1)
    with pytest.raises(UserError, match="newer than this code"):
        stage("train", **started)


def test_a_teacher_in_a_folder_named_merged_is_not_the_merged_teacher(started, base, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("project"))
    shutil.copytree(base, "merged")
    with pytest.raises(UserError, match=r"has --teacher merged, not /.*/merged"):
        stage("train", **started, teacher="./merged")


def test_a_run_that_has_lost_any_part_is_refused_and_left_alone(base, tmp_path):
    run = tmp_path / "run"
    flags = {"task": LEVER, "model": base, "sft_steps": 0, "episodes": 4, "lora_rank": 4, "guidance": "sft", "out": run}
    stage("train", **flags)
    for part in ("metrics.jsonl", "base", "state/0002", "checkpoints/0001", "dagger/0001"):
        lost = (run / part).rename(tmp_path / "lost")
        before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
        with pytest.raises(UserError, match=part):
            stage("train", **flags | {"model": f"{base}/"}, iterations=3)
        assert {path: path.read_bytes() for path in run.rglob("*") if path.is_file()} == before, part
        lost.rename(run / part)


def test_a_failed_write_leaves_the_last_checkpoint_whole(base, tmp_path):
    flags = {"task": LEVER, "model": base, "sft_steps": 0, "out": tmp_path / "run"}
    stage("train", **flags, iterations=1)
    shutil.copytree(tmp_path / "run", tmp_path / "calm")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4 * 2**20, limits[1]))  # writes stop part-way, as on a full disk
    try:
        with pytest.raises(OSError, match="cannot write"):
            stage("train", **flags, iterations=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path / "run" / "state") == ["0001"]
    for name in ("run", "calm"):
        stage("train", **flags | {"out": tmp_path / name}, iterations=2)
    assert_same_run(tmp_path / "calm", tmp_path / "run")


@pytest.mark.parametrize("fault", [lambda: 1 / 0, lambda: time.sleep(60), lambda: math.nan])
def test_an_env_that_raises_stalls_or_pays_nan_loses_its_episode(base, monkeypatch, fault):
    cfg = settings(base, env_timeout=0.5)
    task, policy, steps = type(cfg.make_env(True)), load.frozen(base, cfg), iter(range(999))
    step = task.step

    def faulty(env, action):
        observation, reward, *rest = step(env, action)
        return observation, fault() if next(steps) in bad else reward, *rest

    monkeypatch.setattr(task, "step", faulty)
    bad = [3]
    summary = summarise(play(policy, cfg))
    assert summary["ends"] == {"done": 11, "error": 1} and summary["episodes"] == 12
    bad = range(999)
    with pytest.raises(UserError, match=r"the env (failed in 12 of 12 episodes|stalls again and again)"):
        play(policy, dataclasses.replace(cfg, env_timeout=0.05))


def test_a_non_finite_gradient_never_reaches_the_weights(base, monkeypatch):
    cfg = settings(base)
    learner = Learner(load.trainable(base, cfg), cfg)
    episodes = play(learner.agent, cfg)
    score_rollouts(learner.agent, learner.value_head, episodes, cfg)
    episodes[0].turns[0].logprobs[0] = math.nan
    assert ppo.update(learner, episodes, [], cfg)["skipped_steps"] == 1
    before = {name: tensor.clone() for name, tensor in (learner.params | learner.state()).items()}
    assert all(tensor.isfinite().all() for tensor in before.values())

    monkeypatch.setattr(ppo, "value_loss", lambda value, *_: value.detach() + math.inf)  # its gradient stays finite
    episodes[0].turns[0].logprobs[0] = 0.0
    with pytest.raises(UserError, match="finite"):
        ppo.update(learner, episodes, [], cfg)
    torch.testing.assert_close(learner.params | learner.state(), before, atol=0, rtol=0)


@pytest.mark.parametrize("reply", ["", "{" * 200, "\x00\ufffd<|image_pad|>", '{"action": ["a"]}'])
@pytest.mark.parametrize("how", ["kl", "sft", "corrector"])
def test_empty_endless_and_malformed_replies_never_stop_a_run(base, tmp_path, monkeypatch, reply, how):
    def generate(sampler, prompts, seeds, sampling):
        ids = sampler.policy.chat.encode_reply(reply)[: sampling.max_new_tokens]
        return [(ids, [0.0] * len(ids)) for _ in prompts]

    monkeypatch.setattr(train.samplers.Transformers, "generate", generate)
    summary = stage(
        "train", task=LEVER, model=base, sft_steps=0, episodes=2, max_new_tokens=40, guidance=how, out=tmp_path
    )
    assert (summary["iteration"], summary["format_rate"], summary["skipped_steps"]) == (2, 0, 0)
