"""The page about a run, and its dashboards."""

import html
import json
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from helpers import LEVER, ROOT, metrics, python, stage
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

import report
from gtr_turbo.metrics import scalars

HOSTILE = '"><script>alert(1)</script><img src=x onerror=alert(1)>'


@pytest.fixture(scope="module")
def folders(base, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    for name, flags in {"a": {}, "b": {"seed": 1}, "c": {"guidance": "none"}}.items():
        stage("train", task=LEVER, model=base, sft_steps=0, eval_episodes=4, out=root / name, **flags)
    return [root / name for name in "abc"]


@pytest.mark.quick
def test_seeds_share_a_band_and_methods_do_not(folders):
    groups = report.grouped([report.read_run(folder) for folder in folders])
    assert {label: len(runs) for label, runs in groups.items()} == {"guidance kl": 2, "guidance none": 1}
    a, b = (metrics(folder)[2]["entropy"] for folder in folders[:2])
    assert report.curve(groups["guidance kl"], "entropy")[-1] == pytest.approx((2, min(a, b), (a + b) / 2, max(a, b)))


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
    assert len(re.findall("<svg", page)) == 15


def test_a_single_run_has_intervals_prompts_and_its_warnings(folders, tmp_path):
    run = report.read_run(folders[0])
    assert "Pull." in run["samples"]["last"][0]["turns"][0]["prompt"]
    run["lines"][2] |= {"eval_success": 0.5, "eval_ends": {"done": 100, "error": 7}, "warnings": ["it <drifts>"]}
    assert report.curve([run], "eval_success")[-1] == pytest.approx((2, 0.4038, 0.5, 0.5962), abs=1e-4)
    assert "iteration 2: it &lt;drifts&gt;" in report.page([run]) and ">eval_return<" in report.page([run])


@given(st.floats(-1e6, 1e6), st.floats(0, 1e3), st.integers(0, 30))
def test_no_axis_repeats_a_label_or_counts_iterations_in_fractions(low, spread, last):
    svg = report.chart("t", "iteration", [([(0, low, low, low), (last, low, low, low + spread)], "red", False)])
    across, up = re.findall(r'y="216"[^>]*>([^<]*)<', svg), re.findall(r'"end">([^<]*)<', svg)
    assert len(set(across)) == len(across) > 1 and len(set(up)) == len(up) > 1 and all(map(str.isdecimal, across))


def test_rollouts_can_be_read_and_have_a_page(base, tmp_path):
    stage("rollout", task=LEVER, model=base, episodes=4, out=tmp_path / "out")
    turn = json.loads((tmp_path / "out/episodes.jsonl").read_text().splitlines()[0])["rows"][0]["turns"][0]
    assert "Pull." in turn["prompt"] and json.loads(turn["text"])["action"] == turn["action"]
    page = (tmp_path / python("report.py", tmp_path / "out")["out"]).read_text()
    assert "over 4 episodes" in page and html.escape(turn["text"]) in page


def test_the_old_page_stays_if_the_disk_fills(folders, tmp_path):
    out = tmp_path / "page.html"
    before = (tmp_path / python("report.py", folders[0], "--out", out)["out"]).read_text()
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
    lines = [{"iteration": 0, "eval_success": 0.1, "seconds": {"evaluate": 600}}]
    for i, (kl, survivors) in enumerate(profiles, start=1):
        by_turn = {"kl": kl, "survivors": survivors, "loss_share": kl, "repeats": kl}
        lines.append({"iteration": i, "cap": len(kl), "by_turn": by_turn, "seconds": {"update": 30, "evaluate": 9}})
    lines[-1]["eval_success"] = 0.9
    (tmp_path / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)))
    (tmp_path / "config.json").write_text('{"settings": {"task": "t"}}')
    runs = [report.read_run(tmp_path)]
    assert [point[2] for point in report.turn_curve(runs, "kl", 0)] == pytest.approx([0.3, 0.2, 0.6])
    assert [point[2] for point in report.turn_curve(runs, "survivors", 0)] == [4, 2, 1]
    assert [point[2] for point in report.turn_curve(runs, "survivors", 1)] == [4, 1]
    assert [(point[0], point[2]) for point in report.curve(runs, "eval_success", "minutes")] == [(0, 0.1), (1.5, 0.9)]
    assert all(f">{title}<" in report.page(runs) for title in ("cap", "KL", "survivors", "share of the loss"))
