"""Runs that share a warm start and their deals, and what a run records of its code."""

import hashlib
import json
import shutil

import pytest
from helpers import LEVER, ROOT, assert_same_run, stage

import train
from envs import UserError
from gtr_turbo import experiments, runs
from gtr_turbo.config import Config

WARM = {"model": "nano", "sft_steps": 3, "seed": 5, "task_option": {"words": "q"}}
SMALL = {"task": LEVER, "episodes": 4, "iterations": 1}


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    stage("train", **SMALL | WARM | {"iterations": 0}, out=(out := tmp_path_factory.mktemp("first")))
    return out


def test_a_run_from_another_equals_one_with_its_own_warm_start_and_outlives_it(first, tmp_path):
    first = shutil.copytree(first, tmp_path / "first")
    flags = SMALL | {"lr": 0.01, "final_lr": 1.0}
    stage("train", **flags, from_=first, out=tmp_path / "second")
    assert (tmp_path / "second/base/model.safetensors").samefile(first / "base/model.safetensors")
    shutil.rmtree(first)
    stage("train", **flags | {"iterations": 2}, from_=first, out=tmp_path / "second")
    stage("train", **flags | {"iterations": 2}, **WARM, out=tmp_path / "alone")
    assert_same_run(tmp_path / "alone", tmp_path / "second")
    assert not experiments.mismatch(*(experiments.read(tmp_path / name) for name in ("alone", "second")))


def test_what_would_change_the_warm_start_is_refused(first, tmp_path):
    with pytest.raises(UserError, match="has --sft-steps 3, not 4"):
        stage("train", **SMALL, sft_steps=4, from_=first, out=tmp_path / "second")
    with pytest.raises(UserError, match="holds no run whose warm start has finished"):
        stage("train", **SMALL, from_=first / "base", out=tmp_path / "second")
    assert not (tmp_path / "second").exists()


def test_from_is_not_ignored_where_out_holds_another_run(first, tmp_path):
    stage("train", **SMALL | WARM | {"iterations": 0, "seed": 6}, out=tmp_path / "other")
    for source in (first, tmp_path / "absent"):
        with pytest.raises(UserError, match="another warm start than --from"):
            stage("train", **SMALL, task_option=WARM["task_option"], from_=source, out=tmp_path / "other")


def test_eval_seed_deals_the_same_problems_to_runs_of_any_seed(base, tmp_path, monkeypatch):
    dealt, summarise = [], train.metrics.summarise
    monkeypatch.setattr(train.metrics, "summarise", lambda es: dealt.append([e.seed for e in es]) or summarise(es))
    for i, seeds in enumerate([{"seed": 1}, {"seed": 2}, {"seed": 2, "eval_seed": 1}]):
        stage(
            "train", task=LEVER, model=base, sft_steps=0, iterations=0, eval_episodes=3, out=tmp_path / str(i), **seeds
        )
    assert dealt[0] == dealt[2] != dealt[1]


def test_an_edited_task_is_refused_unless_told_and_each_version_is_recorded(base, tmp_path):
    task = tmp_path / "task.py"
    task.write_text((ROOT / "tests/toy.py").read_text())
    flags = {"task": f"{task}:Lever", "model": base, "sft_steps": 0, "episodes": 2, "out": tmp_path / "run"}
    stage("train", **flags, iterations=1)
    stage("train", **flags, iterations=2)
    hashes = [hashlib.sha256(task.read_bytes()).hexdigest()]
    task.write_text(task.read_text() + "# edited")
    hashes.append(hashlib.sha256(task.read_bytes()).hexdigest())
    with pytest.raises(UserError, match="the task's file has other contents"):
        stage("train", **flags, iterations=3)
    stage("train", **flags, iterations=3, changed_data=True)
    code = json.loads((tmp_path / "run/config.json").read_text())["code"]
    assert [(one["from_iteration"], one["task_sha256"]) for one in code] == [(0, hashes[0]), (3, hashes[1])]


@pytest.mark.parametrize(("checkpoints", "best"), [([], 3), (["0002"], 2), (["0001", "0002"], 1)])
def test_the_best_iteration_is_one_whose_model_was_kept(tmp_path, checkpoints, best):
    lines = [{"iteration": i, "eval_success": success} for i, success in enumerate([0.1, 0.9, 0.8, 0.2])]
    (tmp_path / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)))
    for name in checkpoints:
        (tmp_path / "checkpoints" / name).mkdir(parents=True)
    assert runs.Run(Config(out=str(tmp_path))).best()["best_iteration"] == best
