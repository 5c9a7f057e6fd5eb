"""--preflight passes on a sound run, names each fault, and leaves nothing behind. test_vllm.py runs it on two ranks."""

import contextlib
import copy
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from helpers import LEVER, ROOT, argv, environment, stage, torchrun

from envs import UserError
from gtr_turbo import diagnostics, samplers
from gtr_turbo.config import Config

TOOL = '''
def note(number: int) -> str:
    """Note a number.

    Args:
        number: Any.
    """
    with open(__file__ + ".called", "w") as file:
        print(number, end="", file=file)
    return "noted"
'''


def flags(folder, **more):
    return {"task": LEVER, "model": "nano", "preflight": True, "eval_episodes": 4, "out": folder / "runs/new"} | more


@pytest.mark.parametrize("more", [{}, {"lora_rank": 4, "guidance": "sft"}, {"algo": "grpo", "group_size": 4}])
def test_a_sound_run_passes_and_leaves_nothing(tmp_path, capsys, more):
    found = stage("train", **flags(tmp_path, **more))
    said = capsys.readouterr().err
    assert all(f"| {check:9} ok" in said for check in ("sync", "log-probs", "update", "disk"))
    assert found["projected_seconds"] == sum(found["seconds"].values()) > 0 and not list(tmp_path.iterdir())


def test_a_run_that_has_begun_lends_its_warm_start_and_is_not_touched(base, tmp_path):
    given = {"task": LEVER, "model": base, "sft_steps": 0, "iterations": 1, "out": tmp_path / "run"}
    stage("train", **given)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert stage("train", **given, preflight=True)["seconds"]["sft"] == 0
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_a_sampler_with_stale_weights_is_found(tmp_path, monkeypatch):
    serving, first = samplers.Transformers.serving, []

    @contextlib.contextmanager
    def stale(self, policy):
        first.append(first[0] if first else copy.deepcopy(policy.net.state_dict()))
        now = copy.deepcopy(policy.net.state_dict())
        policy.net.load_state_dict(first[0])
        with serving(self, policy) as sampler:
            yield sampler
        policy.net.load_state_dict(now)

    monkeypatch.setattr(samplers.Transformers, "serving", stale)
    with pytest.raises(UserError, match="preflight, sync: the sampler is"):
        stage("train", **flags(tmp_path))
    assert not list(tmp_path.iterdir())


def test_a_dead_rank_is_found(tmp_path):
    command = [
        sys.executable,
        *torchrun(2),
        "train.py",
        *argv(**flags(tmp_path, task=LEVER.replace("Lever", "Mortal"))),
    ]
    done = subprocess.run(command, cwd=ROOT, env=environment(), capture_output=True, text=True, timeout=300)
    assert done.returncode and re.search("another rank has died|lost contact with another rank", done.stderr)
    assert "Run the same command" not in done.stderr


def test_too_little_disk_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**6))
    with pytest.raises(UserError, match="preflight, disk: the run needs"):
        stage("train", **flags(tmp_path))


def test_the_tools_of_a_task_are_called(tmp_path, text_model):
    (tmp_path / "sums.jsonl").write_text("".join(f'{{"question": "{n}?", "answer": 1}}\n' for n in range(9)))
    (tmp_path / "mine.py").write_text(TOOL)
    task = {"task": "dataset", "data": tmp_path / "sums.jsonl", "task_option": {"tools": f"{tmp_path}/mine.py:note"}}
    stage("train", **flags(tmp_path, **task, model=text_model, max_new_tokens=2, episodes=8, lora_rank=0))
    assert (tmp_path / "mine.py.called").read_text() == "1"


def test_the_projection_by_hand():
    cfg = Config(sft_steps=100, iterations=10, epochs=4, episodes=50, eval_episodes=100, eval_every=4, save_minutes=5)
    trial = {"rollout": 10, "score": 1, "guidance": 2, "update": 3, "merge": 3, "save": 6}
    trial |= {"start": 40, "evaluate": 20}
    whole = diagnostics.projected(cfg, 0.5, trial)
    assert whole == {"sft": 50, "rollout": 100, "score": 10, "guidance": 20, "update": 120, "merge": 30} | {
        "start": 40,
        "evaluate": 20 * (1 + 2 * 3),  # the warm start, and then agent and teacher at 4, 8 and 10
        "save": 6 * (2 + 510 / 300),
    }
