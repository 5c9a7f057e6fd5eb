"""The commands of docs/gpu.md, at nano's size."""

import json
import os
import subprocess
import sys
from pathlib import Path

from helpers import LEVER, ROOT, environment, metrics, python


def test_the_gpu_check_runs_at_nano_size():
    sizes = ["--episodes", 2, "--sft-steps", 2, "--sft-batch", 2, "--lora-rank", 4, "--eval-episodes", 0]
    assert python("bench/gpu.py", "--shape", "nano", *sizes, "--task-option", "size=56")["projected_seconds"] > 0


def test_the_script_for_a_night_shares_warm_starts_and_ends_with_the_figure(tmp_path):
    command = [ROOT / "examples/compare.sh", tmp_path, "--task", LEVER, "--iterations", "1", "--eval-episodes", "4"]
    env = environment(SEEDS="1", RANKS="1", PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    gain = metrics(tmp_path / "kl-1")[1]["eval_success"] - metrics(tmp_path / "ppo-1")[1]["eval_success"]
    assert json.loads(done.stdout.splitlines()[-1])["differences"]["kl"]["mean"] == gain
    assert (tmp_path / "kl-1/base/model.safetensors").samefile(tmp_path / "ppo-1/base/model.safetensors")
    assert (tmp_path / "figure.pdf").read_bytes().startswith(b"%PDF")
