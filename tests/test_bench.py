import math

import pytest
import torch
from helpers import python

import merge
from gtr_turbo import config


def test_the_gpu_check_runs_at_nano_size():
    found = python("bench/gpu.py", "--shape", "nano")
    stages = {"sft_step", "rollout", "score", "guidance", "update", "merge", "save", "serve_teacher"}
    assert stages < set(found["seconds"]) and found["shared"]["tokens"] < found["flat"]["tokens"]
    assert found["rounding_clip_fraction"] < 0.5
    assert 0 < found["logprob_gap"] < 0.5 and found["grad_norm"] > 0
    assert math.isfinite(found["shared"]["projected_hours"]["1"])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_the_gpu_selects_the_trim_threshold_that_the_cpu_does():
    delta = torch.randn(1000, 333)
    assert merge.trim_threshold(delta.cuda(), config.Config()) == merge.trim_threshold(delta, config.Config())
