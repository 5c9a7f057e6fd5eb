"""What docs/runs.md does with a trained agent, on the runs that it describes."""

import json

import pytest
import torch
import transformers
from helpers import LEVER, ROOT, metrics, stage, tensors

TALLER = f"{ROOT}/examples/taller.py:Taller"


def run_the_manuals_block(marked_by):
    blocks = (ROOT / "docs/runs.md").read_text().split("```")
    (code,) = [block.removeprefix("python") for block in blocks if marked_by in block]
    exec(code, found := {})
    return found


def test_the_example_trains_and_the_manuals_five_lines_ask_its_agent_about_a_picture(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    stage("train", task=TALLER, model="nano", sampler="transformers")
    assert metrics("runs/taller")[-1]["eval_success"] > 0.9

    stage("play", task=TALLER, episodes=1, out="runs/bars")
    (expert,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("reply")]
    run_the_manuals_block("pipeline(")
    assert json.loads(capsys.readouterr().out) == json.loads(expert.removeprefix("reply"))


@pytest.fixture(scope="module")
def project(base, tmp_path_factory):
    """A folder with a LoRA run, which has been renamed to runs/mine."""
    folder = tmp_path_factory.mktemp("project")
    stage("train", task=LEVER, model=base, sft_steps=0, iterations=1, lora_rank=4, lr=0.01, out=folder / "runs/old")
    (folder / "runs/old").rename(folder / "runs/mine")
    return folder


@pytest.mark.quick
@pytest.mark.parametrize("name", ["agent", "checkpoints/0001"])
def test_a_renamed_lora_run_keeps_its_base_and_its_recipe(project, tmp_path, name):
    assert stage("rollout", task=LEVER, model=project / "runs/mine" / name, out=tmp_path / "out")["episodes"] == 12


def test_the_manuals_line_opens_a_renamed_lora_run(project, base, monkeypatch):
    monkeypatch.chdir(project)
    found = run_the_manuals_block("PeftModel.from_pretrained")
    stage("merge", base="runs/mine/base", checkpoints=["runs/mine/agent"], method="linear", out="whole")
    wanted = transformers.AutoModelForImageTextToText.from_pretrained("whole").state_dict()
    torch.testing.assert_close(found["model"].merge_and_unload().state_dict(), wanted)
    assert any(not torch.equal(x, tensors(base)[name]) for name, x in tensors("whole").items())
