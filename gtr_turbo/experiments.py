"""Experiments, for report.py: reading runs, pairing them by seed, and drawing them.

An experiment is what the user named: runs/kl-1 and runs/kl-2 are two seeds of `kl`.
"""

import io
import math
import os
import re
import textwrap
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean, stdev
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from scipy.special import stdtrit

from envs import UserError
from envs.common import validation
from envs.common.files import load_json, load_lines
from gtr_turbo import config, metrics, migrate, records
from gtr_turbo.metrics import Line, means

Interval = tuple[float, float]
AT_THE_START = ("iteration", "eval_", "teacher_success", "warnings")
NUMBERED = r"[-_./](?:seed[-_=]?|s)?(\d+)$"  # the end of kl-1, kl_s1 or kl/seed1
# Experiments that differ in one of these took different tests, and are not paired.
SAME_TEST = r"task.*|eval_data|eval_split|held-out problems|train|iterations"


@dataclass
class Run:
    """A folder of train.py, or one of rollout.py, which is read as a single evaluation."""

    folder: Path
    seed: int
    settings: dict[str, Any]  # all that bears on its result, but for the seed
    lines: list[Line]  # every number by iteration, under names such as checks/plan_valid
    outcomes: dict[str, float] = field(default_factory=dict)  # of its last evaluation, by problem
    samples: dict[str, list[Line]] = field(default_factory=dict)  # evaluation, first and last
    model: str = ""  # that it started from, or that played

    @property
    def trained(self) -> bool:
        return "minutes" in self.lines[0]

    @property
    def evaluation(self) -> Line:
        """The last line that has a success in evaluation, or an empty one."""
        return next((line for line in reversed(self.lines) if "eval_success" in line), {})

    @property
    def finished(self) -> bool:
        """Whether it was evaluated after its last iteration."""
        return self.evaluation.get("iteration") == self.settings.get("iterations", 0)

    @property
    def by_turn(self) -> list[Line]:
        """A distillation's figures, with a line for each turn: their means in each half-run."""
        profiles = [line["by_turn"] for line in self.lines if "by_turn" in line]
        found = defaultdict(list)
        for i, profile in enumerate(profiles):
            half = "first" if i < len(profiles) / 2 else "second"
            for name, values in profile.items():
                if name in ("survivors", "loss_share"):  # a turn that nobody reached has 0 of these
                    values = values + [0] * (max(len(p[name]) for p in profiles) - len(values))
                for turn, value in enumerate(values):
                    found[turn].append((f"{name}, {half} half of the run", value))
        return [{"turn": turn} | means(pairs) for turn, pairs in found.items()]


@dataclass
class Difference:
    """An experiment's success minus the first one's, with 95% intervals."""

    mean: float
    by_seed: list[float]
    over_seeds: Interval | None  # it holds the noise of training too, so this is the one to report
    over_problems: Interval | None  # for these very models: it holds only the evaluation's noise


@dataclass
class Experiment:
    name: str
    runs: list[Run]  # all that were given
    counted: list[Run] = field(default_factory=list)  # those that its mean and curves are made of
    difference: Difference | None = None
    unpaired: str = ""  # why it has no difference

    def final(self, metric: str) -> list[float]:
        """A metric at the end of each run that counts."""
        return [run.lines[-1][metric] for run in self.counted if metric in run.lines[-1]]


# Reading


def read(folder: Path) -> Run:
    folder = Path(os.path.abspath(folder))  # a link keeps its own name
    try:
        if (folder / "metrics.jsonl").is_file():
            return read_run(folder)
        if (folder / "rollouts.json").is_file():
            return read_rollouts(folder)
    except (KeyError, TypeError) as error:
        raise UserError(f"the files in {folder} are damaged: {error!r}") from None
    raise UserError(f"{folder} has neither a run's metrics.jsonl nor rollouts.json")


def defining(settings: Line, code: list[Line], part: str) -> dict[str, Any]:
    """What bears on a result. Code and data are known by their digests, wherever they lie."""
    ignored = config.marked("local") | {"seed", "eval_seed", "keep_every"}
    found = {name: value for name, value in settings.items() if name not in ignored}

    digests: dict[str, list[str]] = defaultdict(list)  # a run that resumed may have met several
    for version in code:
        met = {"task file": version.get("task_sha256"), **version.get("inputs", {})}
        met["code"] = version.get("method_sha256") or version.get("commit")
        for name, digest in met.items():
            name = name.removeprefix("--").replace("-", "_")
            if digest and digest not in digests[name]:
                digests[name].append(digest)
    found |= digests
    return found | {"eval_data": found["eval_data"] or found["data"], "held-out problems": part}


def read_run(folder: Path) -> Run:
    about = migrate.description(folder)
    lines, minutes = [], 0.0
    for line in validation.jsonable(load_lines(folder / "metrics.jsonl")):
        for ends in {"ends", "eval_ends"} & line.keys():  # a count that is absent is 0
            line[ends] = dict.fromkeys(metrics.ENDS, 0) | line[ends]
        seconds = line["seconds"] | {"sft": 0, "evaluate": 0}  # so that all runs' times compare
        minutes += sum(seconds.values()) / 60
        if line["iteration"] == 0:  # the rest follows the evaluation rules, and would not compare
            line = {k: x for k, x in line.items() if k.startswith(AT_THE_START)}
        lists = {name: line[name] for name in ("warnings", "by_turn") if name in line}
        lines.append(dict(metrics.scalars(line)) | lists | {"minutes": minutes})
    if not lines:
        raise UserError(f"{folder}/metrics.jsonl is empty")

    settings = defining(about["settings"], about["code"], about["problems"].get("part", ""))
    run = Run(folder, about["settings"]["seed"], settings, lines, model=settings["model"])
    for which in ("evaluation", "last", "first"):
        if (path := folder / "samples" / f"{which}.json").is_file():
            run.samples[which] = load_json(path)
    if (path := folder / "evaluation.json").is_file():
        stored = load_json(path)
        if stored["iteration"] == run.evaluation.get("iteration"):
            run.outcomes = stored["success"]
    return run


def read_rollouts(folder: Path) -> Run:
    """Rollouts of a run's model take that run's seed, so that they pair as the runs do."""
    header = records.read_header(folder)
    episodes, _ = records.load(folder, header["tokenizer"])
    if not any(episode.rows for episode in episodes):
        raise UserError(f"{folder} holds no episodes")
    played = migrate.settings(header)
    seed, model = played["seed"], Path(played["model"])
    settings = defining(played, [header], header.get("part", ""))
    settings |= {"iterations": 0, "eval_split": played["eval_split"] or played["split"]}
    if (model.parent / "metrics.jsonl").is_file():
        origin = read_run(model.parent)
        seed, settings["model"] = origin.seed, model.name  # its agent, teacher or base
        settings |= {f"the run's {name}": value for name, value in origin.settings.items()}

    line = {"iteration": 0} | dict(metrics.scalars(metrics.summarise(episodes), "eval_"))
    samples = {"evaluation": metrics.samples(episodes, count=20)}
    return Run(folder, seed, settings, [line], metrics.outcomes(episodes), samples, str(model))


# Comparing


def name_of(run: Run, runs: list[Run]) -> str:
    """Its folder's name, less a last number that is the seed in every folder named like it."""
    if not (number := re.search(NUMBERED, str(run.folder))):
        return run.folder.name
    stem = Path(number.string[: number.start()]).name  # of runs/kl/seed1, it is kl
    for other in runs:
        alike = re.search(f"/{re.escape(stem)}{NUMBERED}", str(other.folder))
        if alike and int(alike[1]) != other.seed:
            return run.folder.name
    return stem


def mismatch(one: Run, other: Run, names: str = ".*") -> str:
    """In words, the first of these settings that two runs have stored, and that differs."""
    for name, ours in one.settings.items():
        if re.fullmatch(names, name) and ours != other.settings.get(name, ours):
            said = f"{name} is {ours}, not {other.settings[name]}"
            return re.sub(r"\b([0-9a-f]{8})[0-9a-f]{32,}", r"\1", said)  # digests, in short
    return ""


def compare(runs: list[Run]) -> list[Experiment]:
    """Group runs by name, in the order given, and pair each experiment with the first."""
    by_name: dict[str, Experiment] = {}
    for run in runs:
        name = name_of(run, runs)
        experiment = by_name.setdefault(name, Experiment(name, []))
        for other in experiment.runs:
            if why := mismatch(run, other) or (run.seed == other.seed and "the seed is the same"):
                both = f"{run.folder} and {other.folder} are named as seeds of {name!r}"
                raise UserError(f"{both}, but {why}; rename one, or leave it out")
        experiment.runs = sorted([*experiment.runs, run], key=lambda run: run.seed)
        experiment.counted = [run for run in experiment.runs if run.finished] or experiment.runs

    first, *others = by_name.values()
    seeds = {run.seed for run in first.runs if run.finished}
    for experiment in others:
        shared = seeds & {run.seed for run in experiment.runs if run.finished}
        experiment.unpaired = mismatch(experiment.runs[0], first.runs[0], SAME_TEST)
        if not shared:
            experiment.unpaired = "no finished seed in common"
        seeds = seeds if experiment.unpaired else shared

    # All that are paired count the same seeds, so any two of their means compare.
    for experiment in others:
        if not experiment.unpaired:
            first.counted = [run for run in first.runs if run.seed in seeds]
            experiment.counted = [run for run in experiment.runs if run.seed in seeds]
            experiment.difference = difference(experiment.counted, first.counted)
    return [first, *others]


def interval(values: list[float]) -> Interval | None:
    """Student's 95% interval for the mean of independent differences of success."""
    if len(values) < 2:
        return None
    half = float(stdtrit(len(values) - 1, 0.975)) * stdev(values) / len(values) ** 0.5
    return max(-1.0, mean(values) - half), min(1.0, mean(values) + half)


def difference(runs: list[Run], baseline: list[Run]) -> Difference:
    pairs = list(zip(runs, baseline, strict=True))
    by_seed = [a.evaluation["eval_success"] - b.evaluation["eval_success"] for a, b in pairs]
    by_problem = {}  # a problem that several seeds played is still one problem
    if all(a.outcomes and a.outcomes.keys() == b.outcomes.keys() for a, b in pairs):
        by_problem = means((p, a.outcomes[p] - b.outcomes[p]) for a, b in pairs for p in a.outcomes)
    return Difference(mean(by_seed), by_seed, interval(by_seed), interval([*by_problem.values()]))


# Drawing

COLOURS = ["#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#882255"]
MARKERS = "os^DvP<X>"  # the colours suit colour-blind eyes, and these suit print in grey
FRACTIONS = r"(eval_|teacher_)?(success|format_rate|checks/.*|by_kind/.*)"
CREATOR = "gtr-turbo"

matplotlib.rcParams.update({
    "font.size": 8, "axes.spines.top": False, "axes.spines.right": False, "axes.axisbelow": True,
    "axes.grid": True, "grid.color": "0.92", "legend.frameon": False, "savefig.dpi": 300,
    "text.parse_math": False,  # a $ in a run's name is a $
    "pdf.fonttype": 42, "svg.fonttype": "none",  # text stays text, as publishers ask
    "svg.hashsalt": CREATOR,  # the same figure gives the same file
})  # fmt: skip


def style(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)]}


def band(run: Run, line: Line, metric: str) -> list[float]:
    """A success with the ends of its 95% interval. The episodes of a group count as one."""
    ends = "ends/" if metric == "success" else "eval_ends/"
    played = sum(count for name, count in line.items() if name.startswith(ends))
    if metric == "success" or not run.trained:  # a run's evaluation has no groups
        played //= run.settings.get("group_size", 1)
    low, high = metrics.wilson(line[metric], played) if played else [line[metric]] * 2
    return [low, line[metric], high]


def curve(experiment: Experiment, metric: str, x: str = "iteration") -> list[list[float]]:
    """Points of (x, low, mean, high): the range over seeds, or a lone success's 95% interval."""
    runs, steps = experiment.counted, defaultdict(list)
    reached = min(len(run.lines) for run in runs)  # by all, if they are still running
    for run in runs:
        for step, line in enumerate(run.by_turn if x == "turn" else run.lines[:reached]):
            if metric in line and x in line:
                steps[step].append(line)
    if len(runs) == 1 and metric in ("success", "eval_success"):
        return [[line[x], *band(runs[0], line, metric)] for (line,) in steps.values()]
    points = []
    for _, lines in sorted(steps.items()):
        ys = [line[metric] for line in lines]
        points.append([mean(line[x] for line in lines), min(ys), mean(ys), max(ys)])
    return points


def draw_curves(axes: Axes, experiments: list[Experiment], metric: str, x: str) -> None:
    for index, experiment in enumerate(experiments):
        if points := curve(experiment, metric, x):
            xs, lows, ys, highs = zip(*points, strict=True)
            axes.plot(xs, ys, markersize=3, markevery=max(1, len(xs) // 10), **style(index))
            axes.fill_between(xs, lows, highs, color=style(index)["color"], alpha=0.15, linewidth=0)
    axes.set(xlabel=x, ylabel=textwrap.fill(metric, 28))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=x != "minutes", steps=[1, 2, 5, 10]))
    if re.fullmatch(FRACTIONS, metric):
        axes.yaxis.set_major_formatter(lambda y, _: f"{100 * y:.4g}%")


def draw_rows(axes: Axes, experiments: list[Experiment], values: list[list[float]]) -> None:
    """A named row for each experiment that has values: a tick for each seed, and their mean."""
    rows = [index for index, some in enumerate(values) if some]
    for y, index in enumerate(rows):
        axes.plot(values[index], [y] * len(values[index]), "|", color="0.2", markersize=9)
        axes.plot(mean(values[index]), y, markersize=5, **style(index))
    axes.set_yticks(range(len(rows)), [textwrap.fill(experiments[i].name, 18) for i in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.axvline(0, color="0.5", linewidth=0.8)


def draw_differences(axes: Axes, experiments: list[Experiment]) -> None:
    draw_rows(axes, experiments, [e.difference.by_seed if e.difference else [] for e in experiments])
    for y, found in enumerate(e.difference for e in experiments if e.difference):
        if ends := found.over_seeds or found.over_problems:
            axes.hlines(y, *ends, color="0.2", linewidth=1, zorder=1)
    axes.set_xlabel(textwrap.fill(f"final eval_success minus {experiments[0].name}, in points", 26))
    axes.xaxis.set_major_formatter(lambda x, _: f"{100 * x:.3g}")


def figure(experiments: list[Experiment], shown: list[str], x: str = "iteration") -> Figure:
    """As wide as a paper's page: a panel for each metric, and with eval_success the differences."""
    paired = x == "iteration" and "eval_success" in shown and any(e.difference for e in experiments)
    panels = len(shown) + paired
    columns = 2 if panels == 4 else min(panels, 3)
    rows = math.ceil(panels / columns)
    height = 1.8 * rows + 0.5 + 0.2 * len(experiments)
    result = Figure(figsize=(7.0 if panels > 1 else 3.5, height), layout="constrained")
    grid = [result.add_subplot(rows, columns, place + 1) for place in range(panels)]

    trained = any(run.trained for e in experiments for run in e.runs)
    for axes, metric in zip(grid, shown, strict=False):
        if trained:
            draw_curves(axes, experiments, metric, x)
        else:
            draw_rows(axes, experiments, [e.final(metric) for e in experiments])
            axes.set_xlabel(metric)
    key = ["Bands: lowest to highest seed; for one seed's success, its 95% interval."] * trained
    if paired:
        draw_differences(grid[-1], experiments)
        over = "seeds" if len(experiments[0].counted) > 1 else "problems"
        key.append(f"Bars: the difference's 95% interval over {over}.")
    key += ["Ticks: single seeds."] * (paired or not trained)

    handles = [Line2D([], [], markersize=3, **style(index)) for index in range(len(experiments))]
    labels = [f"{e.name} ({len(e.counted)} seed{'s' * (len(e.counted) > 1)})" for e in experiments]
    letters = int(15 * result.get_figwidth())  # that fit on a line
    across = max(1, letters // (max(map(len, labels)) + 8))
    title = textwrap.fill(" ".join(key), letters)
    result.legend(handles, labels, loc="outside lower center", ncols=across, title=title)
    return result


def rendered(drawn: Figure, kind: str) -> bytes:
    """The contents of an svg, pdf or png file. It names us as its creator, and has no date."""
    dateless: dict[str, Any] = {"svg": {"Date": None}, "pdf": {"CreationDate": None}, "png": {}}
    about = {"Software" if kind == "png" else "Creator": CREATOR} | dateless[kind]
    drawn.savefig(file := io.BytesIO(), format=kind, metadata=about)
    return file.getvalue()
