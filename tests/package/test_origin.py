"""Runs that share a warm start and their deals, and what a run records of its code."""

import hashlib
import json
import shutil

import pytest
from helpers import LEVER, ROOT, metrics, stage
from package.test_resume import assert_same_run

import train
from envs import UserError
from gtr_turbo import arms, runs

WARM = {"model": "nano", "sft_steps": 3, "seed": 5, "task_option": {"words": "q"}}
SMALL = {"task": LEVER, "episodes": 4, "iterations": 1}


@pytest.fixture
def first(tmp_path):
    stage("train", **SMALL | WARM | {"iterations": 0}, out=tmp_path / "first")
    return tmp_path / "first"


def test_a_run_from_another_equals_one_with_its_own_warm_start_and_outlives_it(first, tmp_path):
    flags = SMALL | {"lr": 0.01, "final_lr": 1.0}
    stage("train", **flags, from_=first, out=tmp_path / "second")
    assert (tmp_path / "second/base/model.safetensors").samefile(first / "base/model.safetensors")
    shutil.rmtree(first)
    stage("train", **flags | {"iterations": 2}, from_=first, out=tmp_path / "second")
    stage("train", **flags | {"iterations": 2}, **WARM, out=tmp_path / "alone")
    assert_same_run(tmp_path / "alone", tmp_path / "second")
    assert len(arms.arms_of([arms.read(tmp_path / name) for name in ("alone", "second")])) == 1


def test_what_would_change_the_warm_start_is_refused(first, tmp_path):
    with pytest.raises(UserError, match="has --sft-steps 3, not 4"):
        stage("train", **SMALL, sft_steps=4, from_=first, out=tmp_path / "second")
    with pytest.raises(UserError, match="holds no run whose warm start has finished"):
        stage("train", **SMALL, from_=first / "base", out=tmp_path / "second")
    assert not (tmp_path / "second").exists()


def test_eval_seed_deals_the_same_problems_to_runs_of_any_seed(base, tmp_path, monkeypatch):
    dealt, summarise = [], train.metrics.summarise
    monkeypatch.setattr(train.metrics, "summarise", lambda es: dealt.append([e.seed for e in es]) or summarise(es))
    for i, seeds in enumerate([{"seed": 1}, {"seed": 2}, {"seed": 2, "eval_seed": 1}]):
        stage(
            "train", task=LEVER, model=base, sft_steps=0, iterations=0, eval_episodes=3, out=tmp_path / str(i), **seeds
        )
    assert dealt[0] == dealt[2] != dealt[1]


def test_a_run_records_each_version_of_its_code_and_its_best_iteration(base, tmp_path, monkeypatch, capsys):
    task, hashes = tmp_path / "task.py", []
    for iterations, note in enumerate(["", "", "# edited"], start=1):
        task.write_text((ROOT / "tests/toy.py").read_text() + note)
        hashes.append(hashlib.sha256(task.read_bytes()).hexdigest())
        flags = {"model": base, "sft_steps": 0, "episodes": 2, "eval_episodes": 8, "eval_temperature": 1}
        summary = stage("train", task=f"{task}:Lever", **flags, iterations=iterations, out=tmp_path / "run")
    assert capsys.readouterr().err.count("the task's file has changed") == 1
    assert json.loads((tmp_path / "run/config.json").read_text())["code"] == [
        {"from_iteration": 0, "commit": runs.commit(), "task_sha256": hashes[0], "inputs": {}},
        {"from_iteration": 3, "commit": runs.commit(), "task_sha256": hashes[2], "inputs": {}},
    ]
    successes = [line["eval_success"] for line in metrics(tmp_path / "run")]
    assert (summary["best_iteration"], summary["best_eval_success"]) == (
        successes.index(max(successes)),
        max(successes),
    )
