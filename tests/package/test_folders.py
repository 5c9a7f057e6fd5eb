"""We delete or replace only what we made."""

import os
import shutil

import pytest
from helpers import LEVER, assert_same_weights, page_of, stage

import rollout
from envs import UserError
from gtr_turbo import parallel, records


def test_a_file_that_appears_in_out_survives_and_so_does_the_work(base, tmp_path, monkeypatch):
    out, play = tmp_path / "out", rollout.rollout

    def meanwhile(*arguments, **options):
        out.mkdir()
        (out / "notes.txt").write_text("mine")
        return play(*arguments, **options)

    monkeypatch.setattr(rollout, "rollout", meanwhile)
    with pytest.raises(UserError, match="the result is in") as error:
        stage("rollout", task=LEVER, model=base, episodes=2, out=out)
    assert os.listdir(out) == ["notes.txt"] and records.read_header(str(error.value).split()[-1])


def test_a_users_own_config_is_no_run(tmp_path):
    (tmp_path / "config.json").write_text(mine := '{"settings": {}}')
    with pytest.raises(UserError, match="holds no run"):
        stage("train", task=LEVER, out=tmp_path)
    assert (tmp_path / "config.json").read_text() == mine


def test_two_stages_with_one_out_both_keep_their_work(tmp_path):
    with pytest.raises(UserError, match="the result is in"), parallel.atomic(tmp_path / "out", new=True) as first:
        (first / "work").write_text("first")
        with parallel.atomic(tmp_path / "out", new=True) as second:
            (second / "work").write_text("second")
    assert sorted(path.read_text() for path in tmp_path.rglob("work")) == ["first", "second"]


def test_a_users_files_in_a_run_and_beside_its_models_are_left_alone(base, tmp_path):
    flags = {"task": LEVER, "model": base, "sft_steps": 0, "episodes": 4, "out": tmp_path}
    stage("train", **flags, iterations=1)
    mine = ["notes.txt", "state/.DS_Store", "agent/README.md", "teacher/eval/a", "samples/notes.json"]
    for path in (tmp_path / name for name in mine):
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    stage("train", **flags, iterations=2)
    stage("train", **flags, iterations=3)
    assert all((tmp_path / name).read_text() == "mine" for name in mine) and page_of(tmp_path)
    assert [path.parent.name for path in tmp_path.glob("state/*/*.safetensors")] == ["0003"]


def test_a_run_without_a_warm_start_links_its_base(base, tmp_path):
    source = shutil.copytree(base, tmp_path / "model") / "model.safetensors"
    flags = {"task": LEVER, "model": source.parent, "sft_steps": 0, "episodes": 4, "out": tmp_path / "run"}
    stage("train", **flags, iterations=1)
    assert (tmp_path / "run/base/model.safetensors").samefile(source)
    assert_same_weights(source.parent, base)
    source.unlink()
    assert stage("train", **flags, iterations=2)["iteration"] == 2
    shutil.copy(tmp_path / "run/agent/model.safetensors", tmp_path / "run/base")  # in place, as cp would
    with pytest.raises(UserError, match="has changed since"):
        stage("train", **flags, iterations=3)


def test_a_second_warm_start_is_announced(base, tmp_path, capsys):
    stage("sft", task=LEVER, model=base, sft_steps=1, out=tmp_path / "out")
    assert "give --sft-steps 0" in capsys.readouterr().err
