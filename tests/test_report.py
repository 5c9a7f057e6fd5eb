"""Comparing runs, the page and the figures about them, and their dashboards."""

import csv
import html
import json
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from statistics import mean

import pytest
from helpers import LEVER, ROOT, metrics, python, stage
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

import report
from envs import UserError
from gtr_turbo import arms, charts
from gtr_turbo.metrics import scalars

HOSTILE = '"><script>alert(1)</script><img src=x onerror=alert(1)>'


@pytest.fixture(scope="module")
def folders(base, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    for name, flags in {"a": {}, "b": {"seed": 1}, "c": {"guidance": "none"}}.items():
        stage("train", task=LEVER, model=base, sft_steps=0, eval_episodes=4, out=root / name, **flags)
    return [root / name for name in "abc"]


def arms_in(*folders):
    return arms.arms_of([arms.read(folder) for folder in folders])


def made_up(folder, seed, wins, more=None, **settings):
    """A run of one iteration, whose evaluation won the deals that `wins` marks with 1."""
    lines = [{"iteration": i, "eval_success": i * mean(wins), "seconds": {"update": 6}} for i in (0, 1)]
    lines[1] |= more or {}
    folder.mkdir()
    (folder / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)))
    (folder / "config.json").write_text(
        json.dumps({"settings": {"task": "t", "seed": seed, "iterations": 1} | settings})
    )
    deals = {f"{seed}-{i}": x for i, x in enumerate(wins)}
    (folder / "evaluation.json").write_text(json.dumps({"iteration": 1, "success": deals}))
    return folder


@pytest.fixture
def made_up_arms(tmp_path):
    ppo = {2: [1, 0, 0, 0], 3: [1, 1, 0, 0], 4: [0, 0, 0, 0]}
    kl = {4: [1, 1, 1, 0], 2: [1, 1, 0, 0], 3: [1, 1, 1, 1], 5: [0, 0, 0, 0]}
    runs = [made_up(tmp_path / f"ppo-{seed}", seed, wins, guidance="none", beta=seed) for seed, wins in ppo.items()]
    return arms_in(*runs, *(made_up(tmp_path / f"$kl_{seed}", seed, wins, {"mine": 7}) for seed, wins in kl.items()))


@pytest.mark.quick
def test_seeds_share_a_band_and_methods_do_not(folders):
    guided, alone = arms_in(*folders)
    assert [(arm.label, len(arm.trials)) for arm in (guided, alone)] == [("guidance kl", 2), ("guidance none", 1)]
    a, b = (metrics(folder)[2]["entropy"] for folder in folders[:2])
    assert charts.curve(guided, "entropy")[-1] == pytest.approx((2, min(a, b), (a + b) / 2, max(a, b)))
    assert mean(alone.outcomes({0}).values()) == metrics(folders[2])[2]["eval_success"]
    assert arms.difference(alone, guided).over_deals and not arms.difference(alone, guided).over_seeds


@pytest.mark.quick
def test_a_difference_is_paired_by_seed_and_has_students_interval(made_up_arms):
    """The seeds gain 1/4, 2/4 and 3/4, and half of the 12 deals gain 1. From a table: t(2) = 4.303, t(11) = 2.201."""
    ppo, kl = made_up_arms
    found = arms.difference(kl, ppo)
    assert (ppo.label, kl.label, found.mean, found.by_seed) == ("ppo", "$kl", 0.5, [0.25, 0.5, 0.75])
    seeds, deals = 4.303 * 0.25 / 3**0.5, 2.201 * (3 / 11) ** 0.5 / 12**0.5
    assert found.over_seeds == pytest.approx((0.5 - seeds, 1), abs=1e-3)
    assert found.over_deals == pytest.approx((0.5 - deals, 0.5 + deals), abs=1e-3)
    assert arms.table(made_up_arms)[2][3:] == ["+50.0", "-12.1 to +100.0", "+16.8 to +83.2"]


def test_an_unfinished_run_is_marked_and_left_out_of_the_difference(made_up_arms, tmp_path):
    (cut := tmp_path / "ppo-4/metrics.jsonl").write_text(cut.read_text().splitlines()[0])
    ppo, kl = arms_in(*sorted(tmp_path.glob("ppo-*")), *tmp_path.glob("$kl_*"))
    assert arms.difference(kl, ppo).by_seed == [0.25, 0.5]
    assert arms.table([ppo, kl])[1][2] == "25.0, 50.0, 0.0 so far"


def test_runs_that_were_evaluated_on_other_data_are_neither_pooled_nor_subtracted(tmp_path):
    runs = [made_up(tmp_path / name, 0, [1, 0], eval_data=f"{name}.jsonl") for name in "ab"]
    first, second = arms_in(*runs)
    assert arms.difference(second, first) is None


def test_rollouts_on_a_file_that_was_rewritten_between_them_are_kept_apart(base, tmp_path):
    for name in "ab":
        (data := tmp_path / "test.jsonl").write_text(json.dumps({"question": f"{name}?", "answer": name}))
        stage("rollout", task="dataset", data=data, model=base, max_new_tokens=2, out=tmp_path / name)
    first, second = arms_in(tmp_path / "a", tmp_path / "b")
    assert arms.difference(second, first) is None


def test_rollouts_take_the_arm_and_seed_of_the_run_whose_agent_played(folders, tmp_path):
    outs = [tmp_path / str(i) for i in range(3)]
    flags = {"task": LEVER, "episodes": 6, "seed": 9}
    a, _, c = (stage("rollout", model=run / "agent", out=out, **flags) for run, out in zip(folders, outs, strict=True))
    guided, alone = arms_in(*outs)
    assert [trial.seed for trial in guided.trials] == [0, 1]
    assert arms.difference(alone, guided).mean == pytest.approx(c["success"] - a["success"])
    assert "Final success minus guidance kl" in report.page([guided, alone])


@pytest.mark.parametrize(
    ("kind", "start"), [("pdf", b"%PDF"), ("png", b"\x89PNG"), ("svg", b"<?xml"), ("csv", b"arm,")]
)
def test_each_kind_of_file_is_written_and_may_be_written_again(made_up_arms, tmp_path, kind, start):
    for _ in range(2):
        report.write(made_up_arms, out := tmp_path / f"figure.{kind}", ["eval_success"])
    assert out.read_bytes().startswith(start)


def test_a_forkers_new_number_is_drawn_and_tabled(made_up_arms, tmp_path):
    assert ">mine<" in (page := report.page(made_up_arms)) and ">$kl</text>" in page
    rows = list(csv.DictReader(report.numbers(made_up_arms).splitlines()))
    assert len(rows) == 14 and (rows[7]["run"], rows[7]["eval_success"], rows[7]["mine"]) == ("$kl_4", "0.75", "7")
    with pytest.raises(UserError, match=r"no run has logged yours.* mine"):
        report.write(made_up_arms, tmp_path / "figure.pdf", ["yours"])


def test_the_page_is_self_contained_and_model_text_stays_text(folders, tmp_path):
    run = shutil.copytree(folders[0], tmp_path / "run")
    samples = json.loads((run / "samples" / "last.json").read_text())
    turn = samples[0]["turns"][0]
    assert len(turn["token_kl"]) == len(turn["tokens"]) and any(turn["token_kl"])
    turn["tokens"][0] = turn["action"] = HOSTILE
    (run / "samples" / "last.json").write_text(json.dumps(samples))
    page = (run / python("report.py", run, *folders[1:])["out"]).read_text()

    tags, texts = [], []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), texts.append
    parser.feed(page)
    assert texts.count(HOSTILE) == 2 and "script" not in dict(tags)
    sources = [value for _, attributes in tags for name, value in attributes if name in ("src", "href", "onerror")]
    assert sources and all(source.startswith("data:image/png") for source in sources)
    assert all(f">{name}<" in page for name, _ in scalars(metrics(run)[2]))


def test_a_single_run_has_intervals_prompts_and_its_warnings(folders, tmp_path):
    assert "Pull." in arms.read(folders[0]).samples["last iteration"][0]["turns"][0]["prompt"]
    more = {"eval_ends": {"done": 93, "error": 7}, "warnings": ["it <drifts>"]}
    (arm,) = arms_in(made_up(tmp_path / "run", 0, [0, 1], more))
    assert charts.curve(arm, "eval_success")[-1] == pytest.approx((1, 0.4038, 0.5, 0.5962), abs=1e-4)
    assert "iteration 1: it &lt;drifts&gt;" in (page := report.page([arm])) and "40.4% to 59.6%" in page


def test_rollouts_can_be_read_and_have_a_page(base, tmp_path):
    stage("rollout", task=LEVER, model=base, episodes=4, out=tmp_path / "out")
    turn = json.loads((tmp_path / "out/episodes.jsonl").read_text().splitlines()[0])["rows"][0]["turns"][0]
    assert "Pull." in turn["prompt"] and json.loads(turn["text"])["action"] == turn["action"]
    page = (tmp_path / python("report.py", tmp_path / "out")["out"]).read_text()
    assert "<td>episodes<td>4<" in page and html.escape(turn["text"]) in page


def test_the_old_report_stays_if_the_disk_fills(folders, tmp_path):
    report.write(arms_in(folders[0]), out := tmp_path / "numbers.csv", [])
    before = out.read_text()
    full = ["prlimit", "--fsize=1000", sys.executable, ROOT / "report.py", *folders, "--out", out]
    assert "error:" in subprocess.run(full, capture_output=True, text=True).stderr
    assert out.read_text() == before and list(tmp_path.iterdir()) == [out]


def test_a_file_that_is_not_a_report_is_not_overwritten(folders):
    before = (folders[0] / "metrics.jsonl").read_text()
    command = [sys.executable, ROOT / "report.py", folders[0], "--out", folders[0] / "metrics.jsonl"]
    assert "not overwritten" in subprocess.run(command, capture_output=True, text=True).stderr
    assert (folders[0] / "metrics.jsonl").read_text() == before


def test_tensorboard_gets_every_number(folders):
    events = EventAccumulator(str(folders[0] / "tensorboard"), {"tensors": 0}).Reload()
    found = {
        (tag, e.step): float(make_ndarray(e.tensor_proto))
        for tag in events.Tags()["tensors"]
        for e in events.Tensors(tag)
    }
    wanted = {(name, line["iteration"]): value for line in metrics(folders[0]) for name, value in scalars(line)}
    assert found == pytest.approx(wanted, rel=1e-6) and ("seconds/update", 2) in found


def test_wandb_offline_gets_every_number(base, tmp_path, monkeypatch):
    import wandb

    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CACHE_DIR": str(tmp_path)}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    try:
        stage("train", task=LEVER, model=base, sft_steps=0, wandb="test", out=tmp_path / "run")
    finally:
        wandb.teardown()  # its service would outlive the test
    (log,) = (tmp_path / "run" / "wandb").glob("offline-run-*/*.wandb")
    logged, line = log.read_bytes(), metrics(tmp_path / "run")[2]
    assert all(name.encode() in logged for name, _ in scalars(line)) and repr(line["entropy"]).encode() in logged


def test_a_distillations_curves_by_turn_and_time_without_evaluations(tmp_path):
    profiles = [([0.4, 0.2, 0.6], [4, 4, 2]), ([0.2], [4]), ([0.1, 0.3], [4, 1])]
    lines = [{"iteration": 0, "eval_success": 0.1, "seconds": {"sft": 60, "evaluate": 600}}]
    for i, (kl, survivors) in enumerate(profiles, start=1):
        by_turn = {"kl": kl, "survivors": survivors, "loss_share": kl, "repeats": kl}
        lines.append({"iteration": i, "cap": len(kl), "by_turn": by_turn, "seconds": {"update": 30, "evaluate": 9}})
    lines[-1]["eval_success"] = 0.9
    (tmp_path / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)))
    (tmp_path / "config.json").write_text('{"settings": {"task": "t"}}')
    (arm,) = arms_in(tmp_path)
    assert [point[2] for point in charts.turn_curve(arm, "kl", 0)] == pytest.approx([0.3, 0.2, 0.6])
    assert [point[2] for point in charts.turn_curve(arm, "survivors", 0)] == [4, 2, 1]
    assert [point[2] for point in charts.turn_curve(arm, "survivors", 1)] == [4, 1]
    assert [(point[0], point[2]) for point in charts.curve(arm, "eval_success", "minutes")] == [(0, 0.1), (1.5, 0.9)]
    page = report.page([arm])
    assert all(f">{title}<" in page for title in ("cap", "KL", "survivors", "share of the loss"))
