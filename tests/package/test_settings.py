"""Settings can be seen: --print-config, the order of --help, and the evaluator's temperature."""

import json
import re
import subprocess
import sys

import pytest
from helpers import LEVER, ROOT, argv, stage

from gtr_turbo import cli
from gtr_turbo import config


def printed(name, capsys, **flags):
    """{flag: (value, source)}"""
    with pytest.raises(SystemExit, match="0"):
        cli.flags(name, None, [*argv(**flags), "--print-config"])
    rows = re.findall(r"^  --(\S+) +(.+?)  +(.+)$", capsys.readouterr().out, re.MULTILINE)
    return {flag: (value, source) for flag, value, source in rows}


def test_each_layer_is_named(capsys):
    found = printed("train", capsys, task="points24", model="nano", algo="grpo", group_size=7, seed=3)
    assert found["seed"] == ("3", "flag")
    assert found["density"] == ("0.8", "default")
    assert found["clip-high"] == ("0.28", "--algo grpo")
    assert found["sft-batch"] == ("32", "nano's defaults")
    assert found["max-new-tokens"] == ("48", "the task's nano_recipe")
    assert found["episodes"] == ("518", "rounded up to whole groups")
    assert printed("sft", capsys, task="points24", model="a/b", out="x")["sft-steps"] == ("782", "the task's recipe")


def test_the_printed_settings_are_those_that_a_run_uses(base, tmp_path, capsys):
    stage("train", task=LEVER, model=base, sft_steps=0, iterations=0, seed=4, out=tmp_path / "first")
    flags = {"task": LEVER, "from_": tmp_path / "first", "iterations": 0, "out": tmp_path / "second"}
    before = printed("train", capsys, **flags)
    assert before["seed"] == ("4", "--from") and not (tmp_path / "second").exists()
    stage("train", **flags)
    saved = json.loads((path := tmp_path / "second" / "config.json").read_text())
    used = {config.dashed(name)[2:]: repr(value) for name, value in saved["settings"].items()}
    assert len(before) > 80 and {flag: value for flag, (value, _) in before.items()}.items() <= used.items()

    saved["settings"]["gamma"] = 0.5  # as if the default had changed since
    path.write_text(json.dumps(saved))
    assert printed("train", capsys, **flags)["gamma"] == ("0.5", "the run's own config.json")

    stage("rollout", task=LEVER, model=base, train=True, out=tmp_path / "played")
    found = printed("ppo", capsys, rollouts=tmp_path / "played", model=base, out="x")
    assert found["minibatches"] == ("2", "stored with the rollouts")


def test_printing_needs_no_torch():
    command = [sys.executable, "-X", "importtime", ROOT / "train.py", "--task", "points24", "--print-config"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.startswith("most used:\n  --task") and " torch\n" not in done.stderr


@pytest.mark.parametrize(("flags", "warns"), [({}, True), ({"train": True}, False), ({"temperature": 1}, False)])
def test_the_evaluator_says_when_its_temperature_is_not_that_of_train_py(base, tmp_path, capsys, flags, warns):
    stage("rollout", task=LEVER, model=base, episodes=1, out=tmp_path / "out", **flags)
    assert ("samples at temperature 1, but train.py evaluates at 0;" in capsys.readouterr().err) == warns
