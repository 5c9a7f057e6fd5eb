"""No secret is in what a run writes or says, a model's folder holds only the model, and a run stands on its own."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import transformers
from helpers import LEVER, ROOT, metrics, process, stage
from toy import Lever

import envs
from envs import UserError
from envs.common import secrets, validation
from envs.data import tools
from gtr_turbo import weights

SECRET, NEWER = "only-for-this-test-1", "only-for-this-test-2"
TASK = f"{ROOT}/tests/package/test_leaks.py:Judged"


class Judged(Lever):
    """It needs its key."""

    def __init__(self, api_key=""):
        assert api_key.startswith("only-for"), api_key
        self.words = "xy"


def holding(folder, text):
    return [path for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    ("option", "hidden"),
    [
        ("api_key=abc", True), ("password=a b", True), ("judge_token=12345678", True), ("OPENAI_KEY=abcdefgh", True),
        ("retriever=https://me:pw@host/x", True), ("url=https://host/?a=1&apikey=abc", True),
        ('kwargs={"auth": "Bearer abcdefgh"}', True), ("api_key=env:MINE", False),
        ("judge=sk-" + "a" * 20, True), ("api_key_judge=Zq", True),
        ("headers=Authorization: Bearer Zq81madeUP", True), ("headers=x-api-key: abc", True), ("bearer=abc", True),
        ("headers=Accept: */*, Authorization: Basic abcdefgh", True), ("api_keys=a,b", True),
        ("hf_token=Zq81madeUPkey77xx", True), ("url=https://host/a?sig=abc", True), ("max_tokens=5", False),
        ("answer_key=solution", False), ("system=Find the key.", False), ("stop_token=<|im_end|>", False),
        ("tokenizer=Qwen/Qwen2.5-7B", False), ("key_file=keys/judge-2024.txt", False),
        ("key=red", False), ("max_tokens=10000000", False), ("retriever=http://127.0.0.1:8000", False),
        ("system=Guess the password: one word.", False), ("api_key_file=/run/key", False),
    ],
)  # fmt: skip
def test_an_option_that_is_plainly_a_secret_is_refused_and_not_repeated(option, hidden):
    name, value = option.split("=", 1)
    assert secrets.is_secret(name, value) == hidden
    if hidden:
        with pytest.raises(UserError, match=f"{name}=env:VARIABLE") as refusal:
            envs.make("points24", **{name: value})
        assert value not in str(refusal.value)


def test_a_password_in_the_environment_changes_no_text(tmp_path, monkeypatch):
    monkeypatch.setenv("POSTGRES_PASSWORD", "postgres")
    assert validation.jsonable({"kind": "postgres"}) == {"kind": tools.shown(["postgres"], 99).text}


def test_a_run_holds_no_secret_and_resumes_even_if_an_earlier_release_stored_it(base, tmp_path, monkeypatch):
    flags = {"task": TASK, "model": base, "sft_steps": 0, "out": tmp_path / "run"}
    with pytest.raises(UserError, match="env:VARIABLE"):
        stage("train", **flags, task_option={"api_key": SECRET}, iterations=1)
    monkeypatch.setenv("JUDGE", SECRET)
    stage("train", **flags, task_option={"api_key": "env:JUDGE"}, iterations=1)
    assert holding(tmp_path, "env:JUDGE") and not holding(tmp_path, SECRET)

    (path := tmp_path / "run/config.json").write_text(path.read_text().replace("env:JUDGE", SECRET))
    monkeypatch.setenv("JUDGE", NEWER)
    stage("train", **flags, task_option={"api_key": "env:JUDGE"}, iterations=2)
    assert len(metrics(tmp_path / "run")) == 3 and not holding(tmp_path, "only-for")


def test_rollouts_hold_no_secret_and_a_later_stage_says_how_to_give_it(base, tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE", SECRET)
    stage("rollout", task=TASK, task_option={"api_key": "env:JUDGE"}, model=base, train=True, out=tmp_path / "played")
    flags = {"rollouts": tmp_path / "played", "model": base, "guidance": "corrector", "out": tmp_path / "guided"}
    monkeypatch.delenv("JUDGE")
    with pytest.raises(UserError, match="set JUDGE"):
        stage("guidance", **flags)
    monkeypatch.setenv("JUDGE", SECRET)
    assert stage("guidance", **flags)["turns"] and not holding(tmp_path, SECRET)


def test_a_traceback_shows_no_escape_code(tmp_path):
    code = "import toy\nclass Mine(toy.Lever):\n  def __init__(self, token=''): raise ValueError(chr(27) + token)"
    (tmp_path / "mine.py").write_text(code)
    said = process("play.py", "--task", f"{tmp_path}/mine.py:Mine", "--task-option", "token=red").stderr
    assert said.endswith("ValueError: \\x1bred\n")


def test_play_names_a_folder_that_it_cannot_write(tmp_path):
    (tmp_path / "file").touch()
    out = tmp_path / "file/out"
    said = process("play.py", "--task", LEVER, "--out", out).stderr
    assert said == f"error: cannot write to --out {out}: Not a directory\n"


@pytest.mark.parametrize("rank", [0, 2])
def test_only_what_the_model_needs_is_written_and_others_can_read_it(base, tmp_path, rank):
    model = shutil.copytree(base, tmp_path / "model")
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates/short.jinja").write_text("short")
    for name in ("credentials.json", "notes.txt", "upload.py", "token.json"):
        (model / name).write_text('"private words"')
    before = os.umask(0o027)
    try:
        run = tmp_path / "out/run"
        stage("train", task=LEVER, model=model, sft_steps=0, iterations=1, lora_rank=rank, keep_every=1, out=run)
        stage("merge", base=model, checkpoints=[run / "agent"], out=tmp_path / "out/merged")
    finally:
        os.umask(before)
    assert not holding(tmp_path / "out", "private words")
    for folder in (run / "agent", run / "teacher", run / "checkpoints/0001", tmp_path / "out/merged"):
        assert transformers.AutoTokenizer.from_pretrained(folder).chat_template["short"] == "short"
        assert {path.stat().st_mode & 0o777 for path in folder.glob("*.safetensors")} == {0o640}


def test_remote_code_is_kept_with_what_it_imports(tmp_path):
    files = {"mine.py": "from .layers import A", "layers.py": "", "words.py": "'w.txt'", "w.txt": "", "upload.py": ""}
    files["config.json"] = json.dumps({"auto_map": {"AutoModel": "mine.Mine"}})
    files["tokenizer_config.json"] = json.dumps({"auto_map": {"AutoTokenizer": ["words.Words", None]}})
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert set(map(str, weights.side_files(tmp_path))) == files.keys() - {"upload.py"}


def test_a_run_outlives_its_model_on_another_file_system(base, tmp_path, monkeypatch):
    def across(*_):
        raise OSError("Invalid cross-device link")

    monkeypatch.setattr(Path, "hardlink_to", across)
    model, run = shutil.copytree(base, tmp_path / "model"), tmp_path / "run"
    flags = {"task": LEVER, "model": model, "sft_steps": 0, "out": run}
    stage("train", **flags, iterations=1)
    model.rename(tmp_path / "moved")
    assert stage("train", **flags, iterations=2)["iteration"] == 2

    (run / "base/model.safetensors").unlink()
    (run / "base/model.safetensors").symlink_to(model / "model.safetensors")  # as an earlier release did
    with pytest.raises(UserError, match="which is gone") as refusal:
        stage("train", **flags, iterations=3)
    advice = str(refusal.value).partition("run: ")[2].replace("NEW_FOLDER", str(tmp_path / "moved"))
    subprocess.run(advice, shell=True, check=True)
    assert stage("train", **flags, iterations=3)["iteration"] == 3
