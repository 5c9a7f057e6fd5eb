"""What a run asks of its machine before it starts: a GPU that works, and room on the disk."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from helpers import LEVER, settings, stage

import disk
from gtr_turbo import parallel
from gtr_turbo import runs
from envs import UserError


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine on which torch cannot use a GPU")
@pytest.mark.parametrize(
    ("answer", "visible", "stops"),
    [
        ("GPU 0: NVIDIA H100 80GB HBM3 (UUID: GPU-0)", "0", True),
        ("Failed to initialize NVML: Driver/library version mismatch", "0", True),
        ("GPU 0: NVIDIA H100 80GB HBM3 (UUID: GPU-0)", "-1", False),
        ("No devices were found", "0", False),
    ],
)
def test_a_gpu_that_torch_cannot_use_stops_the_command(tmp_path, monkeypatch, capsys, answer, visible, stops):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{answer}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(parallel.cli, "flags", lambda stage: {})
    if stops:
        with pytest.raises(SystemExit):
            parallel.explained("train", lambda given: {"ran": True}, "")
        assert "has a GPU that torch" in capsys.readouterr().err
    else:
        assert parallel.explained("train", lambda given: {"ran": True}, "") == {"ran": True}


def test_a_gpu_does_not_go_on_with_the_nano_run_that_a_cpu_began(tmp_path, monkeypatch):
    monkeypatch.setattr(parallel, "GPU", False)
    flags = {"task": LEVER, "sft_steps": 0, "iterations": 0, "out": tmp_path}
    stage("train", **flags)
    monkeypatch.setattr(parallel, "GPU", True)
    with pytest.raises(UserError, match="has --model nano, not Qwen"):
        stage("train", **flags)


@pytest.mark.parametrize("changes", [{"lora_rank": 32}, {"keep_every": 1}, {"algo": "grpo", "group_size": 2}])
def test_the_estimate_of_disk_use_is_near_a_real_runs_peak(base, tmp_path, monkeypatch, changes):
    sizes, finish = [], runs.Run.finish

    def measure():
        files = [path.stat() for path in tmp_path.rglob("*") if path.is_file()]
        sizes.append(sum(file.st_size for file in files if file.st_nlink == 1))

    monkeypatch.setattr(runs.Run, "finish", lambda run, line: measure() or finish(run, line))  # it has two states then
    flags = {"sft_steps": 0, "episodes": 2, "iterations": 3} | changes
    stage("train", task=LEVER, model=base, out=tmp_path, **flags)
    measure()
    assert 0.98 < disk.peak_bytes(disk.shapes_of(str(base)), settings(base, **flags)) / max(sizes) < 1.2


def test_a_run_without_room_stops_before_the_warm_start_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1e7))
    with pytest.raises(UserError, match=r"will need about 0\.0\d GB of disk, and .* has 0\.01 GB free"):
        stage("train", task=LEVER, model="nano", sft_steps=10**6, out=tmp_path / "run")
    assert not list(tmp_path.iterdir())
