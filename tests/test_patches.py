"""The worked changes of docs/hacking.md apply to today's code, and do what they say."""

import shutil
import subprocess

import pytest
import torch
from helpers import LEVER, ROOT, argv, metrics, python, tensors

PATCHES = sorted(ROOT.glob("examples/*.patch"))


@pytest.mark.parametrize("patch", PATCHES, ids=lambda patch: patch.stem)
def test_a_patch_is_small(patch):
    counts = subprocess.run(["git", "apply", "--numstat", patch], capture_output=True, text=True, check=True, cwd="/")
    added = [int(line.split()[0]) for line in counts.stdout.splitlines()]
    assert 1 <= len(added) <= 2 and sum(added) <= 20


def test_the_patches_apply_and_run(base, tmp_path):
    """One run has them all, since each new process costs seconds."""
    fork, run = tmp_path / "fork", tmp_path / "run"
    shutil.copytree(ROOT / "envs", fork / "envs")
    for source in ROOT.glob("*.py"):
        shutil.copy(source, fork)
    assert len(PATCHES) == 3
    for patch in PATCHES:
        subprocess.run(["git", "apply", patch], cwd=fork, check=True)
    flags = {"task": LEVER, "model": base, "sft_steps": 0, "iterations": 1, "minibatches": 4, "out": run}
    flags |= {"method": "dare", "density": 0.25, "placement": "loss", "beta": 0, "value_weight": 0, "state_weight": 7}
    python(fork / "train.py", *argv(**flags))
    line = metrics(run)[1]

    # DARE of one checkpoint keeps a quarter of its delta, four times as large.
    name = "model.layers.0.mlp.up_proj.weight"
    agent, teacher = (tensors(run / part)[name] - tensors(base)[name] for part in ("agent", "teacher"))
    kept = teacher != 0
    assert kept.float().mean() == pytest.approx(0.25, abs=0.02)
    torch.testing.assert_close(teacher[kept], 4 * agent[kept], atol=1e-6, rtol=0)

    assert line["state_distance"] > 1e-5
    assert line["loss"] == pytest.approx(line["policy_loss"] + 7 * line["state_distance"], abs=1e-6)

    assert 0 < line["thought_tokens"] < line["reply_tokens"]
    python(fork / "report.py", run)
    assert "thought_tokens" in (run / "report.html").read_text()
