"""Settings follow one rule, and can be seen."""

import contextlib
import json
import re

import pytest
from helpers import LEVER, QUIZ, argv, stage, without_torch

import envs
from envs import UserError
from gtr_turbo import cli, config, metrics, records
from gtr_turbo.settings import resolve


def printed(name, capsys, **flags):
    """{flag: (value, source)}"""
    with pytest.raises(SystemExit, match="0"):
        cli.flags(name, None, [*argv(**flags), "--print-config"])
    rows = re.findall(r"^  --(\S+) +(.+?)  +(.+)$", capsys.readouterr().out, re.MULTILINE)
    return {flag: (value, source) for flag, value, source in rows}


def test_each_layer_is_named(capsys):
    found = printed("train", capsys, task="points24", model="nano", algo="grpo", group_size=7, seed=3)
    assert found["seed"] == ("3", "flag") and found["weight-decay"] == ("0.01", "default")
    assert found["episodes"] == ("384", "recipe")  # though groups of 7 do not divide it
    assert printed("sft", capsys, task="points24", model="a/b", out="x")["sft-steps"] == ("782", "recipe")


def test_the_printed_settings_are_those_that_a_run_uses(base, rollouts, tmp_path, capsys):
    stage("train", task=LEVER, model=base, sft_steps=0, iterations=0, seed=4, out=tmp_path / "first")
    flags = {"task": LEVER, "from_": tmp_path / "first", "iterations": 0, "out": tmp_path / "second"}
    before = printed("train", capsys, **flags)
    assert before["seed"] == ("4", "inherited") and not (tmp_path / "second").exists()
    stage("train", **flags)
    saved = json.loads((path := tmp_path / "second" / "config.json").read_text())
    used = {config.dashed(name)[2:]: repr(value) for name, value in saved["settings"].items()}
    assert len(before) > 55 and {flag: value for flag, (value, _) in before.items()}.items() <= used.items()

    saved["settings"]["gamma"] = 0.5  # as if the default had changed since
    path.write_text(json.dumps(saved))
    assert printed("train", capsys, **flags)["gamma"] == ("0.5", "inherited")

    found = printed("ppo", capsys, rollouts=rollouts, model=base, out="x")
    assert found["minibatches"] == ("2", "inherited")
    with pytest.raises(UserError, match="beta is for --placement reward; give a --beta"):
        stage("ppo", rollouts=rollouts, model=base, placement="advantage", out="x")


@pytest.mark.parametrize("name", cli.REQUIRED)
def test_every_command_prints_its_settings_without_its_required_flags(name, capsys):
    found = printed(name, capsys)
    assert {config.dashed(flag)[2:] for flag in cli.REQUIRED[name]} <= set(found)
    with pytest.raises(SystemExit, match="1"):
        cli.flags(name, None, [])
    assert "the following arguments are required" in capsys.readouterr().err


def test_without_a_task_the_other_layers_still_show(capsys):
    found = printed("train", capsys, algo="grpo", model="nano")
    assert found["group-size"] == ("8", "default") and found["sft-batch"] == ("32", "default")


@pytest.mark.parametrize(
    ("flags", "unused"),
    [
        ({"guidance": "none"}, "teacher scope estimator beta placement method density weighting"),
        ({"algo": "grpo"}, "gamma gae-lambda value-lr value-clip"),
        ({"teacher": "static"}, "method density weighting"),
        ({"method": "linear"}, "density"),
        ({"sft_steps": 0}, "demos"),
    ],
)
def test_settings_that_a_run_will_not_use_are_left_out(capsys, flags, unused):
    usual = printed("train", capsys, task="points24", model="nano")
    assert set(unused.split()) <= set(usual) - set(printed("train", capsys, task="points24", model="nano", **flags))
    assert not {"top-k", "schedule", "corrector", "reference-weight"} & set(usual)


def other_values(name, now):
    """Values that a flag could give a setting, in place of the one that it has."""
    if choices := config.FIELDS[name].metadata["choices"]:
        return [choice for choice in choices if choice != now]
    others = {bool: [not now], int: [2, 24, 64], float: [0.375, 1.5], str: ["other"], dict: [{"key": "value"}]}
    return [value for value in others[type(now)] if value != now]


@pytest.mark.parametrize("model", ["nano", "a/b"])
@pytest.mark.parametrize("algo", config.ALGORITHMS)
@pytest.mark.parametrize("task", ["points24", "vstar", "search"])
def test_no_flag_changes_another_setting(task, algo, model, tmp_path, monkeypatch):
    """But for those that choose a recipe or its section, and --from, whose job it is."""
    monkeypatch.chdir(tmp_path)
    given, tried = {"task": task, "algo": algo, "model": model}, set()
    before = vars(resolve("train", given))
    for name in {name for names in cli.topics("train").values() for name in names} - {*given, "from_", "placement"}:
        for value in other_values(name, before[name]):
            with contextlib.suppress(UserError):  # a refusal is not silent
                after = vars(resolve("train", given | {name: value}))
                assert {key for key in before if after[key] != before[key]} == {name}
                tried.add(name)
    assert len(tried) > 40 and {"grad_clip", "group_size", "lora_rank"} <= tried


@pytest.mark.parametrize(
    ("model", "placement", "beta"),
    [
        ("a/b", "loss", 30),
        ("a/b", "advantage", 100),
        ("a/b", "reward", 1),
        ("nano", "loss", 3),
        ("nano", "advantage", 10),
    ],
)
def test_each_placement_has_its_own_beta(model, placement, beta):
    assert resolve("train", {"task": "points24", "model": model, "placement": placement}).beta == beta


def test_an_estimator_that_would_change_nothing_is_refused():
    with pytest.raises(UserError, match="--estimator does not change training"):
        resolve("train", {"task": "points24", "estimator": "k3"})


@pytest.mark.parametrize("name", ["episodes", "eval_episodes", "group_size", "sft_batch", "epochs"])
def test_a_size_that_no_memory_holds_is_refused_at_once(name, capsys):
    with pytest.raises(SystemExit, match="1"):
        cli.flags("train", None, argv(task="points24", **{name: 10**9}))
    assert "is out of range" in capsys.readouterr().err


def test_the_warm_start_has_a_clip_of_its_own(capsys):
    found = printed("train", capsys, task="points24", grad_clip=0.25)
    assert (found["grad-clip"], found["sft-clip"]) == (("0.25", "flag"), ("1.0", "default"))
    with pytest.raises(SystemExit, match="1"):
        cli.flags("train", None, argv(task="points24", sft_clip=0))
    assert "--sft-clip 0.0 is out of range" in capsys.readouterr().err


@pytest.mark.parametrize("model", ["nano", "a/b"])
@pytest.mark.parametrize("algo", config.ALGORITHMS)
def test_no_default_overrides_a_recipe(algo, model, monkeypatch):
    monkeypatch.setattr(envs.find("points24"), "recipe", {"temperature": 0.5, "context": 999})
    monkeypatch.setattr(envs.find("points24"), "nano_recipe", {})
    cfg = resolve("train", {"task": "points24", "algo": algo, "model": model})
    assert (cfg.temperature, cfg.context) == (0.5, 999)


def test_another_algorithm_on_a_runs_model_has_its_own_constants_and_a_named_split_is_played_whole(tmp_path):
    stored = resolve("train", {"task": QUIZ, "model": "nano", "algo": "ppo", "eval_episodes": 2, "seed": 4})
    (tmp_path / "config.json").write_text(json.dumps({"format": 2, "settings": vars(stored)}))
    model = {"model": str(tmp_path / "base")}
    cfg = resolve("rollout", model | {"algo": "grpo", "train": True})
    assert (cfg.reference_weight, cfg.guidance, cfg.seed) == (0.01, "none", 4)
    assert resolve("rollout", model | {"algo": "opd", "train": True}).estimator == "topk"
    assert [resolve("rollout", model | more).episodes for more in ({}, {"group_size": 2})] == [2, 10]


def test_numberline_takes_an_adapter(capsys):
    assert printed("train", capsys, task="numberline", lora_rank=4)["lora-rank"] == ("4", "flag")


def test_the_warm_start_takes_the_flags_that_its_messages_name(capsys):
    found = printed("sft", capsys, task="points24", max_new_tokens=99, env_timeout=7)
    assert (found["max-new-tokens"], found["env-timeout"]) == (("99", "flag"), ("7.0", "flag"))


def test_printing_needs_no_torch():
    assert without_torch("train.py", "--task", "points24", "--print-config").stdout.startswith("what to run:\n  --task")


@pytest.mark.parametrize("more", [{}, {"eval_seed": 7, "eval_temperature": 1.5}, {"task": QUIZ}])
def test_the_evaluator_repeats_a_runs_own_evaluation(base, tmp_path, more):
    flags = {"task": LEVER, "model": base, "sft_steps": 0, "iterations": 1, "seed": 3, "eval_episodes": 4} | more
    last = stage("train", **flags, out=tmp_path / "run")
    again = stage("rollout", model=tmp_path / "run/agent", out=tmp_path / "again")
    assert all(again[name] == last[f"eval_{name}"] for name in ("ends", "success", "return"))
    episodes, _ = records.load(tmp_path / "again", records.read_header(tmp_path / "again")["tokenizer"])
    assert metrics.outcomes(episodes) == json.loads((tmp_path / "run/evaluation.json").read_text())["success"]


@pytest.mark.parametrize("option", ["taught", "held_out"])
def test_a_runs_model_keeps_the_split_of_its_hands(tmp_path, option):
    stored = config.Config(task="points24", model="nano", task_option={"taught": "0.5", "held_out": "0.5"})
    (tmp_path / "config.json").write_text(json.dumps({"format": 2, "settings": vars(stored)}))
    (tmp_path / "base").mkdir()
    teacher = {"teacher": str(tmp_path / "base"), "task_option": stored.task_option}
    resolve("train", teacher | {"task": "points24"})
    with pytest.raises(UserError, match="was trained with another"):
        resolve("train", teacher | {"task": "points24", "task_option": stored.task_option | {option: "0.2"}})
    for name, source in (("train", {"from_": str(tmp_path)}), ("rollout", {"model": str(tmp_path / "base")})):
        resolve(name, source | {"task": "points24", "task_option": {option: "0.50", "size": "56"}})
        with pytest.raises(UserError, match=f"give --task-option {option}=0.5"):
            resolve(name, source | {"task": "points24", "task_option": {option: "0.2"}})
