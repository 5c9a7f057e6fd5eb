"""Bad input gets one plain message and leaves nothing behind. Ordinary files just work."""

import contextlib
import io
import itertools
import os
import re
import shutil

import pytest
from helpers import LEVER, ROOT, edit_json, process, settings, stage
from PIL import Image

import sft
from envs import UserError
from envs.common.files import load_picture
from gtr_turbo.chat import Chat


def refused(name, message, tmp_path, **flags):
    before = set(tmp_path.rglob("*"))
    with pytest.raises((UserError, SystemExit, OSError)) as error, contextlib.redirect_stderr(io.StringIO()) as said:
        stage(name, **{"out": tmp_path / "new" / "out"} | flags)
    assert re.search(message, said.getvalue() if error.type is SystemExit else str(error.value))
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"task": "chess"}, "unknown task 'chess'; choose one of points24"),
        ({"tusk": 1}, "unrecognized arguments: --tusk"),
        ({"density": 0}, r"--density 0.0 is out of range \(0, 1\]"),
        ({"lr": "nan"}, "--lr nan is out of range"),
        ({"episodes": 0}, "--episodes 0 is out of range"),
        ({"guidance": "none", "teacher": "static"}, "--teacher needs --guidance kl or sft"),
        ({"weighting": "sma", "ema_alpha": 0.3}, "--ema-alpha needs --weighting ema"),
        ({"temperature": 0}, "training must sample"),
        ({"task_option": {"colour": 1}}, "no option 'colour'; its options are: size"),
        ({"task_option": {"size": 99999}}, "from 28 to 4096"),
        ({"task_option": {"text": "maybe"}}, "must be true or false"),
        ({"model": "./no/such/folder"}, "does not exist"),
        ({"context": 50}, "--context 50"),
        ({"demos": "absent.jsonl"}, "absent.jsonl"),
    ],
)
def test_bad_flags(tmp_path, flags, message):
    refused(
        "train", message, tmp_path, **{"task": "points24", "model": "nano", "sft_steps": 1, "iterations": 0} | flags
    )


@pytest.mark.parametrize(
    ("role", "algo", "message"),
    [
        ("model", "ppo", "--task-option text=true"),
        ("teacher", "ppo", "another tokenizer"),
        ("teacher", "opd", "another tokenizer"),
    ],
)
def test_a_model_that_does_not_suit_the_run(tmp_path, text_model, role, algo, message):
    test_bad_flags(tmp_path, {role: text_model, "algo": algo}, message)


OTHER_SHAPES = {"num_hidden_layers": 3, "hidden_size": 96, "intermediate_size": 8, "vocab_size": 300}
OTHER_SHAPES |= {"num_attention_heads": 3, "num_key_value_heads": 3}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda m: os.truncate(m / "model.safetensors", 50_000), "model.safetensors is cut off"),
        (lambda m: (m / "model.safetensors").rename(m / "pytorch_model.bin"), "weights must be safetensors"),
        (lambda m: edit_json(m / "config.json", auto_map={"AutoConfig": "code.Config"}), "--trust-remote-code"),
        (lambda m: edit_json(m / "config.json", text_config=OTHER_SHAPES), "the tensor .* has another shape"),
        (lambda m: (m / "config.json").write_text("{"), "config.json is not valid JSON"),
    ],
)
def test_bad_models(base, tmp_path, damage, message):
    damage(broken := shutil.copytree(base, tmp_path / "model"))
    refused("rollout", message, tmp_path, task=LEVER, model=broken)


def test_no_output_overwrites_an_input(base, rollouts, tmp_path):
    copy, played = shutil.copytree(base, tmp_path / "model"), shutil.copytree(rollouts, tmp_path / "played")
    for name, flags in {"train": {"task": LEVER}, "sft": {"task": LEVER}, "ppo": {"rollouts": played}}.items():
        refused(name, "never overwritten", tmp_path, model=copy, out=copy, **flags)
    refused("merge", "never overwritten", tmp_path, base=base, checkpoints=[copy], out=copy)
    refused("guidance", "never overwritten", tmp_path, rollouts=played, model=copy, teacher=copy, out=played)


@pytest.mark.parametrize(
    ("temperature", "change", "message"),
    [
        (0, {}, "are greedy"),
        (1, {"tokenizer": "other"}, "another tokenizer"),
        (1, {"format": 99}, "newer than this code"),
    ],
)
def test_bad_rollouts(base, tmp_path, temperature, change, message):
    stage("rollout", task=LEVER, model=base, temperature=temperature, out=tmp_path / "played")
    edit_json(tmp_path / "played" / "rollouts.json", **change)
    refused("ppo", message, tmp_path, rollouts=tmp_path / "played", model=base)
    refused("guidance", message, tmp_path, rollouts=tmp_path / "played", model=base, teacher=base)


GOOD = '{"picture": "a b.png", "prompt": "Pull é", "reply": "a"}'


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{", "it is not one JSON object"),
        ('{"prompt": "p"}', 'it must have the texts "prompt" and "reply"'),
        (GOOD.replace("a b", "gone"), "cannot read the picture"),
        (GOOD.replace('"a"}', '"a", "Image": "b.png"}'), "it has pictures under both"),
        (GOOD.replace("Pull", "p" * 5000), "it takes 50.. tokens, more than --context"),
    ],
)
def test_a_bad_line_of_demos_is_named(base, tmp_path, line, message):
    Image.new("RGB", (28, 28)).save(tmp_path / "a b.png")
    (tmp_path / "demos.jsonl").write_text(f"{GOOD}\n\n{line}\n")
    refused("sft", f"demos.jsonl, line 3: {message}", tmp_path, task=LEVER, model=base, demos=tmp_path / "demos.jsonl")


def test_demos_with_a_byte_order_mark_crlf_and_blank_lines_read_as_clean_ones(base, tmp_path):
    Image.new("RGB", (28, 28)).save(tmp_path / "a b.png")
    other, found = '{"prompt": "No picture", "reply": "b"}', []
    for text in (f"{GOOD}\n{other}\n", f"\ufeff{GOOD}\r\n\r\n  \r\n{other}"):
        (tmp_path / "my demos.jsonl").write_bytes(text.encode())
        cfg = settings(base, demos=str(tmp_path / "my demos.jsonl"))
        found.append(list(itertools.islice(sft.user_demos(cfg.make_env(True), Chat(base, cfg), cfg), 4)))
    assert found[0] == found[1] and sum(len(row.pictures) for row in found[0]) == 2
    assert stage("sft", task=LEVER, model=base, demos=cfg.demos, sft_steps=30, out=tmp_path / "out")["loss"] < 1


def test_grey_palette_transparent_and_rotated_pictures_read_as_they_look(tmp_path):
    looks = Image.new("RGB", (40, 30), "white")
    looks.paste("black", (0, 0, 10, 10))
    clear = Image.new("RGBA", (40, 30), (0, 0, 0, 0))
    clear.paste("black", (0, 0, 10, 10))
    exif = Image.Exif()
    exif[0x0112] = 6  # show it turned clockwise
    looks.rotate(90, expand=True).save(tmp_path / "rotated.png", exif=exif)
    for image in (looks.convert("L"), looks.convert("P"), clear):
        image.save(tmp_path / f"{image.mode}.png")
    assert [load_picture(path).tobytes() for path in tmp_path.iterdir()] == [looks.tobytes()] * 4
    Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    with pytest.raises(UserError, match="9000 x 9000; the limit"):
        load_picture(tmp_path / "huge.png")


def test_a_mistake_ends_the_command_with_one_line_and_no_traceback(tmp_path):
    done = process(ROOT / "merge.py", "--base", "absent", "--checkpoints", "x", "--out", "out", cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (1, "", "error: the model folder absent does not exist\n")


def test_the_last_message_outruns_a_sigterm():
    code = "import signal, gtr_turbo.cli as c\ntry: c.fail('said')\nfinally: signal.raise_signal(signal.SIGTERM)"
    assert process("-c", code).stderr == "said\n"
