"""What a run asks of its machine before it starts: a GPU that works."""

import pytest
import torch
from helpers import LEVER, stage

from envs import UserError
from gtr_turbo import parallel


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
