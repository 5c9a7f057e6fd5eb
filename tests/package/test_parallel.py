import subprocess
import sys

import on_ranks
import pytest
import torch
from helpers import LEVER, ROOT, argv, environment, free_port, metrics, python, tensors, torchrun


def test_two_ranks_sharded_or_not_equal_one(base, tmp_path):
    one, two = tmp_path / "one", tmp_path / "two"
    alone, together = on_ranks.work(base, one), python(*torchrun(2), "tests/on_ranks.py", base, two)
    assert together["held"] == 1 and together["encoded"] < 0.7 * alone["encoded"]
    for first, second in together["outside"]:  # the second shows that this test could fail
        assert first == 0 < second
    exact, rounded = (torch.cat([x.flatten() for x in tensors(out / "bfloat16").values()]) for out in (one, two))
    assert 0 < (rounded - exact).norm() < 0.01 * exact.norm()
    for key in ("entropy", "logprob_gap", "grad_norm"):
        assert metrics(one / "one-step")[1][key] == pytest.approx(metrics(two / "one-step")[1][key], abs=1e-4)
    for folder in one.glob("gradient-*"):
        torch.testing.assert_close(tensors(two / folder.name), tensors(folder), atol=1e-6, rtol=1e-3)
    for a, b in zip(metrics(one / "opd")[1:], metrics(two / "opd")[1:], strict=True):
        assert (a["cap"], a["depth"]) == (b["cap"], b["depth"])
        assert a["by_turn"] == {name: pytest.approx(values, rel=0.02) for name, values in b["by_turn"].items()}
    for run in one.glob("run-*"):
        for a, b in zip(metrics(run)[1:], metrics(two / run.name)[1:], strict=True):
            assert all(
                a[key] == pytest.approx(b[key], abs=1e-3)
                for key in ("return", "teacher_kl", "policy_loss", "grad_norm")
            )
        start = tensors(run / "base")
        for part in ("agent", "teacher"):  # Adam magnifies rounding where a gradient is near zero, so compare norms
            a, b = tensors(run / part), tensors(two / run.name / part)
            moved = sum((a[k] - start.get(k, 0)).square().sum() for k in a)  # an adapter is all change
            assert sum((a[k] - b[k]).square().sum() for k in a) < 1e-3 * moved


def test_two_nodes(base, tmp_path):
    port, flags = free_port(), argv(task=LEVER, model=base, sft_steps=0, out=tmp_path)
    commands = [
        [sys.executable, *torchrun(1, port), "--nnodes=2", f"--node_rank={n}", "train.py", *flags] for n in (0, 1)
    ]
    nodes = [
        subprocess.Popen(command, cwd=ROOT, env=environment(), stderr=subprocess.PIPE, text=True)
        for command in commands
    ]
    said = [node.communicate(timeout=600)[1] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], said
    assert "on 2 x" in said[0] and [line["episodes"] for line in metrics(tmp_path)[1:]] == [12, 12]
