"""The commands of docs/gpu.md and docs/results.md, at nano's size."""

import itertools
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import LEVER, ROOT, environment, metrics, python

import train
from envs import points24
from gtr_turbo import cli, settings

sys.path.append(str(ROOT / "bench"))
import learning
import tables

TINY = ["--sft-steps", "2", "--sft-batch", "2", "--iterations", "1", "--episodes", "2", "--eval-episodes", "2"]


def test_the_gpu_check_runs_at_nano_size():
    sizes = ["--episodes", 2, "--sft-steps", 2, "--sft-batch", 2, "--lora-rank", 4, "--eval-episodes", 0]
    assert python("bench/gpu.py", "--shape", "nano", *sizes, "--task-option", "size=56")["projected_seconds"] > 0


def test_on_eight_80_gb_gpus_the_7b_run_keeps_all_sums_and_moves_no_model_to_the_host():
    found = python("bench/gpu.py", "--ranks", 8, "--dry", 80, "--iterations", 1, "--epochs", 1, "--minibatches", 1)
    moved, adapter = found["GB an iteration"], 1.292  # 28 layers x 128 x 90,112 weights of 4 bytes
    assert found["layers whose sums are kept"] == 25  # rank 0's eighth of 196
    assert max(found["GiB held, without activations"].values()) < 76

    # It writes a checkpoint, the agent, and a state with Adam's two moments. The model has 16.6 GB.
    assert moved["to disk"] == pytest.approx(5 * adapter, rel=0.02) and moved["host to or from GPU"] < 8
    deltas = 13.05  # they are sent twice: to guide, and to be evaluated
    sent = 7 / 8 * (2 * adapter / 2 + 2 * deltas)  # a ring sends the gradient twice, in 16 bits
    assert moved["to other GPUs"] == pytest.approx(sent, rel=0.01)
    assert moved["to other ranks, pickled"] < 1.2  # of which the served teacher is 0.6


def test_the_7b_warm_start_is_taught_about_as_many_solvable_hands_as_the_papers_solves():
    task = settings.resolve("train", {"task": "points24"}, gpu=True).make_env(train=False)
    hands = [tuple(sorted(min(rank, 10) for rank in ranks)) for ranks in itertools.product(range(1, 14), repeat=4)]
    known = [task.kind_of(hand) == "taught" and bool(points24.solve(hand)) for hand in hands]
    assert sum(known) / len(known) == pytest.approx(0.22, abs=0.01)


# examples/compare.sh


def compare(out, *flags, python_in=Path(sys.executable).parent, **variables):
    env = environment(SEEDS="1", RANKS="1", PATH=f"{python_in}:{os.environ['PATH']}", **variables)
    return subprocess.run([ROOT / "examples/compare.sh", out, *flags], env=env, capture_output=True, text=True)


def commands_of(only, out, *flags):
    """The flags of each train.py that the script starts. A stand-in for python prints them."""
    (echo := out / "python").write_text('#!/bin/sh\necho "$@"\n')
    echo.chmod(0o755)
    done = compare(out, *flags, python_in=out, ONLY=only)
    assert done.returncode == 0, done.stderr
    *runs, _ = map(shlex.split, done.stdout.splitlines())
    return {Path(words[-1]).name: cli.flags("train", None, words[1:]) for words in runs}


def test_the_script_for_a_night_shares_warm_starts_and_ends_with_the_figure(tmp_path):
    done = compare(tmp_path, "--task", LEVER, "--iterations", "1", "--eval-episodes", "4")
    assert done.returncode == 0, done.stderr
    gain = metrics(tmp_path / "kl-1")[1]["eval_success"] - metrics(tmp_path / "ppo-1")[1]["eval_success"]
    assert json.loads(done.stdout.splitlines()[-1])["differences"]["kl"]["mean"] == gain
    assert (tmp_path / "kl-1/base/model.safetensors").samefile(tmp_path / "ppo-1/base/model.safetensors")
    assert (tmp_path / "figure.pdf").read_bytes().startswith(b"%PDF")


def test_every_row_and_ablation_of_the_paper_runs(tmp_path, server):
    server.answer = lambda body: {"content": json.dumps({"verdict": "accept"})}
    small = ["--task", LEVER, *TINY, "--epochs", "1", "--sampler", "transformers"]
    commands = commands_of("table", tmp_path, *small)
    commands = commands_of("ablations", tmp_path, *small) | commands
    assert len(commands) == 15
    first = commands.pop("paper-ppo-1")
    for flags in [first, *commands.values()]:
        assert train.main(flags)["iteration"] == 1
    assert {request["model"] for request in server.requests} == {"gpt-4o"}


def test_an_ablation_differs_from_the_papers_recipe_in_one_setting(tmp_path):
    commands = commands_of("ablations", tmp_path, "--task", "points24")
    resolved = {}
    for name, flags in commands.items():
        flags = {flag: value for flag, value in flags.items() if flag not in ("from_", "out")}
        resolved[name] = vars(settings.resolve("train", flags, gpu=True))
    paper = resolved.pop("paper-kl-1")
    stated = {"placement": "advantage", "beta": 1, "lr": 1e-5, "temperature": 0.2, "epochs": 4, "clip": 0.1}
    stated |= {"method": "ties", "density": 0.8, "weighting": "sma", "lora_rank": 128, "repetition_penalty": 1.2}
    assert stated.items() <= paper.items()
    changes = [[(name, value) for name, value in ours.items() if value != paper[name]] for ours in resolved.values()]
    assert {len(change) for change in changes} == {1}
    assert len({change[0] for change in changes}) == len(resolved)


def test_an_unknown_name_is_refused_before_any_run(tmp_path):
    done = compare(tmp_path, "--task", LEVER, ONLY="ppo papers")
    assert done.returncode and "paper-kl" in done.stderr and not any(tmp_path.iterdir())


# The learning results


def test_the_collapse_example_ends_with_a_figure_and_two_thoughts(tmp_path):
    command = [sys.executable, ROOT / "examples/collapse.py", "--out", tmp_path, *TINY]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr
    first, second = re.findall(r"given '(Lead \d Hand \d \d \d \d)', has a false thought", done.stdout)
    assert first == second
    assert (tmp_path / "seed11.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.quick
@pytest.mark.parametrize("row", [row for row in tables.ROWS if "--task dataset" not in tables.ROWS[row]])
def test_a_row_is_a_command_that_train_accepts(row, monkeypatch):
    monkeypatch.chdir(ROOT)
    _, *words = learning.command(row, 1, Path("/nowhere"))
    flags = cli.flags("train", None, words)
    if flags.pop("from_", None):  # the warm start is not there, so take its model by hand
        warm = learning.command(learning.with_needs(row)[0], 1, Path("/nowhere"))
        flags["model"] = cli.flags("train", None, warm[1:]).get("model", "nano")
    assert settings.resolve("train", flags).seed == 1


@pytest.mark.quick
def test_every_stored_result_belongs_to_a_table_and_stands_once():
    lines = [line for file in (ROOT / "bench/results").iterdir() for line in file.read_text().splitlines()]
    stored = learning.stored(ROOT / "bench/results")
    planned = {(row, seed) for table in tables.TABLES.values() for row in table.rows for seed in table.seeds}
    assert len(lines) == len(stored) and stored.keys() <= planned


@pytest.mark.quick
def test_the_reported_settings_are_those_that_won_on_the_tuning_seeds():
    stored = learning.stored(ROOT / "bench/results")

    def winners(rows, methods):
        wins = {row: round(sum(stored[row, seed]["eval_success"][-1] for seed in tables.TUNING), 6) for row in rows}
        return [max((row for row in rows if row.startswith(method)), key=wins.get) for method in methods]

    methods = ["ppo", *tables.METHODS]
    assert winners(tables.GRID, methods) == tables.BEST
    assert winners([row for row in tables.GRID if tables.COLLAPSING in row], methods) == tables.HIGH
    assert winners(tables.HARD_GRID, ["hard-ppo", "hard-loss"]) == tables.TABLES["hard"].rows[:2]
    assert not set(tables.TUNING) & set(tables.REPORTED)


def test_the_runner_stores_what_a_run_logged_and_skips_what_is_stored(tmp_path, monkeypatch, capsys):
    lever = f"train.py --task {LEVER} --sampler transformers --eval-episodes 16"
    monkeypatch.setitem(tables.ROWS, "start", f"{lever} --iterations 0")
    monkeypatch.setitem(tables.ROWS, "run", f"{lever} --from @start --iterations 1")
    monkeypatch.setitem(tables.TABLES, "toy", tables.Table(range(5, 6), ["start", "run"], "turns_played"))
    (tmp_path / "toy.jsonl").write_text('{"row": "start", "seed": 5, "iteration": [0], "eval_success": [0.25]}\n')
    for runs in ("first", "second"):
        monkeypatch.setattr(sys, "argv", ["", "toy", "--results", str(tmp_path), "--runs", str(tmp_path / runs)])
        learning.main()
    assert not (tmp_path / "second").exists()

    before, after = (line["eval_success"] for line in metrics(tmp_path / "first/run-seed5"))
    assert learning.stored(tmp_path)["run", 5]["eval_success"] == [before, after]
    assert f"| {100 * after:.1f} | {100 * (after - 0.25):+.1f} |" in capsys.readouterr().out
