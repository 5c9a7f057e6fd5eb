"""Both ways to install, each into an empty folder, and each way to call the result from outside the checkout."""

import json
import os
import subprocess
import sys

import pytest
from helpers import ROOT, torchrun


def call(*words, cwd, **env):
    done = subprocess.run(list(map(str, words)), cwd=cwd, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_install(source, tmp_path):
    pip, site = [sys.executable, "-m", "pip", "--quiet"], tmp_path / "site"
    if source == "wheel":
        call(*pip, "wheel", "--no-deps", ROOT, cwd=tmp_path)
    elif not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    package = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{ROOT.resolve().as_uri()}"
    call(*pip, "install", "--no-deps", "--target", site, package, cwd=tmp_path)
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"gtr_turbo", "bin"}

    here = {"cwd": tmp_path, "PYTHONPATH": str(site), "OMP_NUM_THREADS": "1"}
    (tmp_path / "model.py").write_text("raise SystemExit('the working folder shadowed the package')")
    for name in ["train", "sft", "rollout", "guidance", "ppo", "merge", "report"]:
        assert "--out" in call(site / "bin" / "gtr-turbo", name, "--help", **here)
        assert "--out" in call(sys.executable, "-m", "gtr_turbo", name, "--help", **here)
    launcher = [site / "bin" / "gtr-turbo"] if source == "wheel" else [sys.executable, *torchrun(2), "-m", "gtr_turbo"]
    flags = "--task points24 --model nano --sft-steps 2 --iterations 1 --episodes 2 --eval-episodes 0"
    assert json.loads(call(*launcher, "train", *flags.split(), **here))["iteration"] == 1
    assert (tmp_path / "runs" / "points24" / "teacher" / "config.json").exists()
