"""Comparing runs, the page and the figures about them, and their dashboards."""

import csv
import html
import json
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from statistics import mean

import pytest
from helpers import LEVER, ROOT, metrics, process, python, stage
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

import report
from envs import UserError
from gtr_turbo.experiments import compare, curve, figure, read
from gtr_turbo.metrics import scalars

HOSTILE = '"><script>alert(1)</script><img src=x onerror=alert(1)>'


@pytest.fixture(scope="module")
def folders(base, tmp_path_factory):
    root, runs = tmp_path_factory.mktemp("runs"), {"kl-0": {}, "kl-1": {"seed": 1}, "ppo-0": {"guidance": "none"}}
    for name, flags in runs.items():
        stage("train", task=LEVER, model=base, sft_steps=0, eval_episodes=4, out=root / name, **flags)
    return [root / name for name in runs]


def compared(*folders):
    return compare([read(folder) for folder in folders])


def made_up(folder, seed, wins, more=None, about=None, **settings):
    """A finished run, whose last evaluation solved the problems that `wins` marks with 1."""
    settings = {"task": "t", "model": "m", "seed": seed, "iterations": 1} | settings
    last = settings["iterations"]
    lines = [{"iteration": i, "eval_success": i / last * mean(wins), "seconds": {"update": 6}} for i in range(last + 1)]
    lines[-1] |= more or {}
    folder.mkdir(parents=True)
    (folder / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)))
    (folder / "config.json").write_text(json.dumps({"format": 1, "settings": settings} | (about or {})))
    problems = {f"{seed}-{i}": x for i, x in enumerate(wins)}
    (folder / "evaluation.json").write_text(json.dumps({"iteration": last, "success": problems}))
    return folder


@pytest.fixture
def two(tmp_path):
    ppo = {2: [1, 0, 0, 0], 3: [1, 1, 0, 0], 4: [0, 0, 0, 0]}
    kl = {4: [1, 1, 1, 0], 2: [1, 1, 0, 0], 3: [1, 1, 1, 1], 5: [0, 0, 0, 0]}
    runs = [made_up(tmp_path / f"ppo-{seed}", seed, wins, guidance="none") for seed, wins in ppo.items()]
    return compared(
        *runs, *(made_up(tmp_path / f"$kl_{seed}", seed, wins, {"mine": seed}) for seed, wins in kl.items())
    )


# Names


@pytest.mark.parametrize(
    ("seeds", "names"),
    [
        ({"kl-1": 1, "kl-2": 2, "ppo_s1": 1, "ppo_seed2": 2}, ["kl", "ppo"]),
        ({"kl/seed1": 1, "kl/seed2": 2, "ppo/1": 1}, ["kl", "ppo"]),
        ({"beta-1": 0, "beta-10": 0}, ["beta-1", "beta-10"]),
        ({"beta-0": 0, "beta-10": 0}, ["beta-0", "beta-10"]),
        ({"beta-1": 1, "beta-10": 1}, ["beta-1", "beta-10"]),
        ({"beta-1-1": 1, "beta-10-1": 1, "points24": 24}, ["beta-1", "beta-10", "points24"]),
    ],
)
def test_an_experiment_is_its_folders_name_without_its_seed(tmp_path, seeds, names):
    assert [e.name for e in compared(*(made_up(tmp_path / name, seed, [1]) for name, seed in seeds.items()))] == names


@pytest.mark.parametrize(
    ("edited", "named"),
    [
        ({"inputs": {"--task-option reward": "b" * 64}}, r"task_option reward is \['bbbbbbbb'\], not \['aaaaaaaa'\]"),
        ({"task_sha256": "b"}, "task file"),
        ({"method_sha256": "b"}, "code"),
    ],
)
def test_runs_with_an_edit_between_them_are_never_averaged(tmp_path, edited, named):
    code = {"task_sha256": "a", "method_sha256": "a", "inputs": {"--task-option reward": "a" * 64}}
    first = made_up(tmp_path / "a-1", 1, [1], about={"code": [code]})
    other, same = (made_up(tmp_path / name, 2, [0], about={"code": [code | edited]}) for name in ("b-2", "a-2"))
    assert [row[:2] for row in report.table(compared(first, other))[1:]] == [["a", "100.0"], ["b", "0.0"]]
    with pytest.raises(UserError, match=f"seeds of 'a', but {named}"):
        compared(first, same)


def test_runs_of_one_name_may_differ_only_in_the_seed_and_the_machine(tmp_path):
    first = made_up(tmp_path / "a-1", 1, [1], lr=0.1)
    assert len(compared(first, made_up(tmp_path / "a-2", 2, [1], lr=0.1, sampler="vllm", token_budget=9))) == 1
    with pytest.raises(UserError, match=r"lr is 0\.2, not 0\.1"):
        compared(first, made_up(tmp_path / "a-3", 3, [1], lr=0.2))
    with pytest.raises(UserError, match="the seed is the same"):
        compared(first, made_up(tmp_path / "again/a-1", 1, [1], lr=0.1))


def test_one_model_by_two_relative_paths_is_one_experiment(tmp_path):
    (tmp_path / "models/m").mkdir(parents=True)
    here = made_up(tmp_path / "a-1", 1, [1], about={"directory": str(tmp_path)}, model="models/m")
    there = made_up(tmp_path / "a-2", 2, [0], about={"directory": str(here)}, model="../models/m")
    assert report.table(compared(here, there))[1:] == [["a", "50.0", "100.0, 0.0"]]


# Means and pairs


@pytest.mark.quick
def test_seeds_share_a_band(folders):
    (guided,) = compared(*folders[:2])
    a, b = (metrics(folder)[2]["entropy"] for folder in folders[:2])
    assert curve(guided, "entropy")[-1] == pytest.approx([2, min(a, b), (a + b) / 2, max(a, b)])
    _, alone = compared(*folders)
    assert mean(alone.runs[0].outcomes.values()) == metrics(folders[2])[2]["eval_success"]
    assert alone.difference.over_problems and not alone.difference.over_seeds


def test_a_count_that_one_seed_lacks_is_zero_there(tmp_path):
    ends = {1: {"done": 25, "truncated": 75}, 2: {"done": 100}}
    (one,) = compared(*(made_up(tmp_path / f"a-{seed}", seed, [1], {"ends": ends[seed]}) for seed in ends))
    assert curve(one, "ends/truncated") == [[1, 0, 37.5, 75]]


@pytest.mark.quick
def test_a_difference_is_paired_by_seed_and_has_students_interval(two):
    """The seeds gain 1/4, 2/4 and 3/4, and half of the 12 problems gain 1. A table has t(2) = 4.303, t(11) = 2.201."""
    found = two[1].difference
    assert (found.mean, found.by_seed) == (0.5, [0.25, 0.5, 0.75])
    seeds, problems = 4.303 * 0.25 / 3**0.5, 2.201 * (3 / 11) ** 0.5 / 12**0.5
    assert found.over_seeds == pytest.approx((0.5 - seeds, 1), abs=1e-3)
    assert found.over_problems == pytest.approx((0.5 - problems, 0.5 + problems), abs=1e-3)
    assert report.table(two)[2][3:] == ["+50.0", "-12.1 to +100.0", "+16.8 to +83.2"]


def test_means_and_curves_are_of_the_seeds_that_are_paired(two, tmp_path):
    assert report.table(two)[2][1:3] == ["75.0", "50.0, 100.0, 75.0, (0.0 unpaired)"]
    (stopped := tmp_path / "ppo-4/metrics.jsonl").write_text(stopped.read_text().splitlines()[0])
    ppo, kl = compared(*tmp_path.glob("ppo-*"), *tmp_path.glob("$kl_*"))
    assert [row[1:4] for row in report.table([ppo, kl])[1:]] == [
        ["37.5", "25.0, 50.0, (0.0 at iteration 0)", ""],
        ["75.0", "50.0, 100.0, (75.0 unpaired), (0.0 unpaired)", "+37.5"],
    ]
    assert curve(kl, "mine") == [[1, 2, 2.5, 3]]

    for folder in (tmp_path / "ppo-3", tmp_path / "ppo-4"):  # now neither is finished
        (path := folder / "config.json").write_text(path.read_text().replace('"iterations": 1', '"iterations": 2'))
    (running,) = compared(tmp_path / "ppo-3", tmp_path / "ppo-4")
    assert curve(running, "eval_success") == [[0, 0, 0, 0]] and report.table([running])[1][1] == ""


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"iterations": 4}, "iterations is 4, not 2"),
        ({"task_option": {"ranks": "5"}}, "task_option is {'ranks': '5'}, not {}"),
        ({"eval_split": "dev"}, "eval_split is dev"),
        ({"about": {"problems": {"part": "a tenth"}}}, "held-out problems"),
        ({"more": {"eval_success": None}}, "no finished seed in common"),  # its last evaluation is of iteration 1
    ],
)
def test_runs_that_took_different_tests_are_not_paired_and_the_table_says_why(tmp_path, changes, why):
    runs = (
        made_up(tmp_path / "a", 0, [1, 0], iterations=2),
        made_up(tmp_path / "b", 0, [1], **{"iterations": 2} | changes),
    )
    found = compared(*runs)
    assert found[1].difference is None and report.table(found)[2][3].startswith(f"not paired: {why}")


def test_runs_that_trained_on_other_data_are_paired_if_they_share_evaluations(tmp_path):
    def run(name, **inputs):
        code = [{"inputs": {f"--{flag.replace('_', '-')}": digest for flag, digest in inputs.items()}}]
        return made_up(tmp_path / name, 0, [1], about={"code": code}, **dict.fromkeys(inputs, f"{name}.csv"))

    found = compared(run("a", data="1", eval_data="2"), run("b", data="3", eval_data="2"), run("c", data="1"))
    assert [bool(e.difference) for e in found[1:]] == [True, False]


def test_rollouts_on_a_file_that_was_rewritten_between_them_are_not_paired(base, tmp_path):
    for name in "ab":
        (data := tmp_path / "test.jsonl").write_text(json.dumps({"question": f"{name}?", "answer": name}))
        stage("rollout", task="dataset", data=data, model=base, max_new_tokens=2, out=tmp_path / name)
    assert compared(tmp_path / "a", tmp_path / "b")[1].unpaired.startswith("eval_data is")


def test_rollouts_take_the_seed_of_the_run_whose_agent_played(folders, tmp_path):
    flags = {"task": LEVER, "episodes": 6, "seed": 9}
    a, _, c = (stage("rollout", model=run / "agent", out=tmp_path / run.name, **flags) for run in folders)
    guided, alone = compared(*(tmp_path / run.name for run in folders))
    assert [run.seed for run in guided.runs] == [0, 1]
    assert alone.difference.mean == pytest.approx(c["success"] - a["success"])
    rows = figure([guided, alone], ["eval_success"]).axes[0].get_yticklabels()
    assert [row.get_text() for row in rows] == ["kl", "ppo"] and "<td>ppo<" in report.page([guided, alone])
    assert "not paired: iterations" in report.page(compared(folders[0], tmp_path / "ppo-0"))
    with pytest.raises(UserError, match="guidance is none, not kl"):
        compared(tmp_path / "kl-1", (tmp_path / "ppo-0").rename(tmp_path / "kl_0"))


# Files


@pytest.mark.parametrize(
    ("kind", "start"), [("pdf", b"%PDF"), ("png", b"\x89PNG"), ("svg", b"<?xml"), ("csv", b"arm,"), ("html", b"<!doc")]
)
def test_each_kind_of_file_is_written_and_may_be_written_again(two, tmp_path, kind, start):
    for _ in range(2):
        report.write(two, out := tmp_path / f"figure.{kind}", ["eval_success"])
    assert out.read_bytes().startswith(start)


def test_the_figure_labels_every_axis_row_and_band(two):
    drawn = figure(two, ["eval_success", "mine"])
    labels = [(axes.get_xlabel().replace("\n", " "), axes.get_ylabel()) for axes in drawn.axes]
    assert labels[:2] == [("iteration", "eval_success"), ("iteration", "mine")]
    assert labels[2][0] == "final eval_success minus ppo, in points"
    assert [row.get_text() for row in drawn.axes[2].get_yticklabels()] == ["$kl"]
    assert [text.get_text() for text in drawn.legends[0].get_texts()] == ["ppo (3 seeds)", "$kl (3 seeds)"]
    assert re.search("(?s)Bands: .*Bars: .*over seeds.*Ticks: ", drawn.legends[0].get_title().get_text())


def test_a_forkers_new_number_is_drawn_and_tabled(two, tmp_path):
    assert ">mine<" in report.page(two)
    rows = list(csv.DictReader(report.numbers(two).splitlines()))
    assert len(rows) == 14 and [rows[11][key] for key in ("run", "eval_success", "mine")] == ["$kl_4", "0.75", "4"]
    with pytest.raises(UserError, match=r"no run has logged yours.* mine"):
        report.write(two, tmp_path / "figure.pdf", ["yours"])


def test_a_name_in_the_csv_is_no_formula_and_a_negative_number_stays_a_number(tmp_path):
    table = report.numbers(compared(made_up(tmp_path / "=1+1", 0, [1], {"@sum": -1})))
    header, _, last = csv.reader(table.splitlines())
    assert last[:2] == ["'=1+1"] * 2 and last[header.index("'@sum")] == "-1"


# The page


def test_the_page_leads_with_a_few_charts_and_then_the_failures_of_the_last_evaluation(folders, base):
    page = report.page(compared(folders[0]))
    top, episodes, rest = page.split("<h2>")
    assert f"<h1>{LEVER} with {base}</h1>" in top and 0 < top.count('<g id="axes_') <= 6
    assert re.search("One value: .*episodes 12,", top) and ">episodes<" not in page
    won = round(4 * metrics(folders[0])[2]["eval_success"])
    assert re.findall("<b>(.*?):", episodes) == ["Failure"] * (4 - won) + ["Success"] * won
    assert "<svg" not in episodes and "<svg" in rest and "<details open" not in rest


def test_a_task_with_no_notion_of_success_has_a_page(tmp_path):
    run = made_up(tmp_path / "a", 0, [1])
    lines = [line | {"eval_success": None, "eval_return": line["iteration"]} for line in metrics(run)]
    (run / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)))
    page = report.page(compared(run))
    assert ">eval_return<" in page and "eval_success" not in page


def test_the_page_is_self_contained_and_model_text_stays_text(folders, tmp_path):
    run = shutil.copytree(folders[0], tmp_path / "kl-0")
    samples = json.loads((run / "samples" / "last.json").read_text())
    turn = samples[0]["turns"][0]
    assert len(turn["token_kl"]) == len(turn["tokens"]) and any(turn["token_kl"])
    turn["tokens"][0] = turn["action"] = samples[0]["diagnosis"] = samples[0]["info"]["error"] = HOSTILE
    (run / "samples" / "last.json").write_text(json.dumps(samples))
    page = (run / python("report.py", run, *folders[1:])["out"]).read_text()

    tags, texts = [], []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), texts.append
    parser.feed(page)
    assert texts.count(HOSTILE) and sum(HOSTILE in text for text in texts) >= 4 and "script" not in dict(tags)
    sources = [value for _, attributes in tags for name, value in attributes if name in ("src", "href", "onerror")]
    assert sources and all(source.startswith("data:image/png") for source in sources)
    assert all(name in page for name, _ in scalars(metrics(run)[2]))


def test_a_single_run_has_intervals_prompts_and_its_warnings(folders, tmp_path):
    assert "Pull." in read(folders[0]).samples["last"][0]["turns"][0]["prompt"]
    more = {"eval_ends": {"done": 93, "error": 7}, "warnings": ["it <drifts>"]}
    (one,) = compared(made_up(tmp_path / "run", 0, [0, 1], more))
    assert curve(one, "eval_success")[-1] == pytest.approx((1, 0.4038, 0.5, 0.5962), abs=1e-4)
    assert "iteration 1: it &lt;drifts&gt;" in (page := report.page([one])) and "40.4 to 59.6" in page


def test_rollouts_can_be_read_and_have_a_page(base, tmp_path):
    stage("rollout", task=LEVER, model=base, episodes=4, out=tmp_path / "out")
    turn = json.loads((tmp_path / "out/episodes.jsonl").read_text().splitlines()[0])["rows"][0]["turns"][0]
    assert "Pull." in turn["prompt"] and json.loads(turn["text"])["action"] == turn["action"]
    page = (tmp_path / python("report.py", tmp_path / "out")["out"]).read_text()
    assert "eval_episodes 4," in page and html.escape(turn["text"]) in page


def test_the_old_report_stays_if_the_disk_fills(folders, tmp_path):
    report.write(compared(folders[0]), out := tmp_path / "numbers.csv", [])
    before = out.read_text()
    full = ["prlimit", "--fsize=1000", sys.executable, ROOT / "report.py", *folders, "--out", out]
    assert "error:" in subprocess.run(full, capture_output=True, text=True).stderr
    assert out.read_text() == before and list(tmp_path.iterdir()) == [out]


def test_a_file_that_is_not_a_report_is_not_overwritten(folders):
    before = (folders[0] / "metrics.jsonl").read_text()
    assert "not overwritten" in process("report.py", folders[0], "--out", folders[0] / "metrics.jsonl").stderr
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
    (tmp_path / "config.json").write_text('{"format": 1, "settings": {"task": "t"}}')
    (one,) = compared(tmp_path)

    def by_turn(name, half):
        return [point[2] for point in curve(one, f"{name}, {half} half of the run", "turn")]

    assert by_turn("kl", "first") == pytest.approx([0.3, 0.2, 0.6])
    assert (by_turn("survivors", "first"), by_turn("survivors", "second")) == ([4, 2, 1], [4, 1, 0])
    assert [(point[0], point[2]) for point in curve(one, "eval_success", "minutes")] == [(0, 0.1), (1.5, 0.9)]
    page = report.page([one])
    assert all(f">{title}" in page for title in ("cap", "kl, first", "survivors, second", "loss_share, first"))
