"""What a release offered and stored keeps working. tests/released/README.md says how the examples were made."""

import json
import re
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from helpers import ROOT, metrics, page_of, stage, without_torch

from envs import UserError
from gtr_turbo import migrate

RELEASED = ROOT / "tests" / "released"
FLAGS = {name: flags for name, *flags in map(str.split, (RELEASED / "flags.txt").read_text().splitlines())}


@pytest.mark.parametrize("name", FLAGS)
def test_help_explains_every_released_flag_without_importing_torch(name):
    short = without_torch(f"{name}.py", "--help").stdout
    assert len(short.splitlines()) <= 40  # about one screen
    whole = short if name == "report" else without_torch(f"{name}.py", "--help-all").stdout  # report.py has one flag
    entries = re.split(r"\n  (?=-)", whole)[1:]  # the flags, and then their help after a gap
    explained = [entry for entry in entries if re.search(r"\s{2,}[^\s(]", entry.split("\n\n")[0])]
    assert set(FLAGS[name]) <= set(re.findall(r"(?:^|, )(--[a-z-]+)", "\n".join(explained), re.MULTILINE))


@pytest.fixture(params=["870993b", "f66de9d", "c33694e"])
def stored(request, tmp_path, monkeypatch):
    """A copy of what a release stored, as the working folder."""
    monkeypatch.chdir(folder := shutil.copytree(RELEASED / request.param, tmp_path / request.param))
    shutil.copy(ROOT / "tests/toy.py", "toy.py")
    return folder


def test_a_stored_run_goes_on_as_its_release_did(stored):
    before, command = metrics("run"), json.loads(Path("flags.json").read_text())
    if stored.name == "f66de9d":  # it stored the hash of toy.py, which has been edited since
        command["changed_data"] = True
    last = stage("train", **command | {"iterations": command["iterations"] + 1})
    assert metrics("run")[:-1] == before and page_of(stored / "run")
    for name, theirs in json.loads(Path("next.json").read_text()).items():
        assert last[name] == pytest.approx(theirs, abs=min(1e-4, max(1e-6, 0.01 * abs(theirs)))), name


def test_stored_rollouts_open_and_are_those_of_the_stored_agent(stored):
    page, has_prompts = page_of(stored / "played"), "prompt" in Path("played/episodes.jsonl").read_text()
    assert ("Pull" in page) == has_prompts and "eval_episodes " in page
    assert stage("ppo", rollouts="played", model="run/agent", out="updated")["logprob_gap"] < 1e-4
    guided = stage("guidance", rollouts="played", model="run/agent", teacher="run/base", guidance="kl", out="guided")
    assert guided["logprob_gap"] < 1e-4 and guided["turns"] > 0


@pytest.mark.parametrize("stored", ["c33694e"], indirect=True)
def test_what_a_release_guessed_of_a_reward_becomes_options_or_a_refusal(stored):
    lines, about = metrics("run"), json.loads(Path("run/config.json").read_text())

    def after(**changes):
        Path("run/metrics.jsonl").write_text("\n".join(json.dumps(line | changes) for line in lines))
        return migrate.description(Path("run"))["settings"]["task_option"]

    assert after(scores={"em": 0.5}).items() >= {"success": "em", "solved": "1"}.items()
    assert after(scores={"format": 1, "is_correct": 0})["success"] == "is_correct"
    assert after(scores={"score": 1, "overall": 0, "acc": 0}).items() >= {"success": "acc", "total": "overall"}.items()

    about["settings"]["task_option"], about["code"][-1]["inputs"] = {}, {}
    Path("run/config.json").write_text(json.dumps(about))
    after(checks={"answer_marked": 0.5})
    with pytest.raises(UserError, match=r"no longer reads prose.*--changed-data"):
        stage("train", **json.loads(Path("flags.json").read_text()) | {"task_option": {}})


@pytest.mark.parametrize("stored", ["870993b"], indirect=True)
def test_a_stored_adapter_is_the_same_model_to_us_and_to_peft(stored):
    net = transformers.AutoModelForImageTextToText.from_pretrained("run/base")
    wanted = peft.PeftModel.from_pretrained(net, "run/agent").merge_and_unload().state_dict()
    stage("merge", base="run/base", checkpoints=["run/agent"], method="linear", out="whole")
    torch.testing.assert_close(transformers.AutoModelForImageTextToText.from_pretrained("whole").state_dict(), wanted)
