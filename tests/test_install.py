"""Each way to install, into an empty environment, and each way to call the result from outside the checkout."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from helpers import ROOT, torchrun

TASK = """
from config import STEPS
from model import EPISODES

from envs.points24 import Points24


class Mine(Points24):
    nano_recipe = Points24.nano_recipe | {"sft_steps": STEPS, "sft_batch": 2, "episodes": EPISODES}
"""


def call(*words, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(list(map(str, words)), cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def install(source, folder):
    """Make an environment that borrows this one's libraries, and install into it."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    if source == "wheel":
        call(sys.executable, "-m", "pip", "--quiet", "wheel", "--no-deps", ROOT, cwd=folder)
    elif source == "git" and not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    package = {"wheel": folder.glob("*.whl"), "git": [f"git+{ROOT.resolve().as_uri()}"], "editable": ["-e", ROOT]}
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin" / "python", "--quiet"]
    call(*pip, "install", "--no-deps", *package[source], cwd=folder)
    added = {path.name for path in site.iterdir() if path.suffix not in (".dist-info", ".pth")}
    assert added == {"gtr_turbo"} or (source == "editable" and not added)
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))


@pytest.mark.parametrize("source", ["git", *(pytest.param(x, marks=pytest.mark.slow) for x in ("wheel", "editable"))])
def test_an_install_runs_the_main_job_from_another_folder(source, tmp_path):
    install(source, tmp_path / "venv")
    command, python = tmp_path / "venv/bin/gtr-turbo", tmp_path / "venv/bin/python"
    (work := tmp_path / "work").mkdir()
    for name in ("rollout", "ppo"):
        (work / f"{name}.py").write_text("raise SystemExit('the working folder shadowed a script')")
    for name in ["train", "sft", "rollout", "guidance", "ppo", "merge", "report", "play"]:
        assert "--out" in call(command, name, "--help", cwd=work)
    assert "--out" in call(python, "-m", "gtr_turbo", "train", "--help", cwd=work)

    # A user's task, whose neighbours have names that a trainer might want for itself.
    (work / "task.py").write_text(TASK)
    (work / "config.py").write_text("STEPS = 2")
    (work / "model.py").write_text("EPISODES = 3")
    flags = "--task task.py:Mine --model nano --sampler transformers --eval-episodes 0 --env-workers 1"
    last = json.loads(call(command, "train", *flags.split(), "--iterations", 1, cwd=work))
    assert (last["iteration"], last["episodes"]) == (1, 3) and (work / "runs/mine/teacher/config.json").exists()
    if source == "git":
        ranks = [python, *torchrun(2), "-m", "gtr_turbo"]
        assert json.loads(call(*ranks, "train", *flags.split(), "--iterations", 2, cwd=work))["iteration"] == 2
