"""Drawing arms with matplotlib: a metric's curves, and each arm's difference from the first."""

import io
from collections import defaultdict
from collections.abc import Iterable
from itertools import zip_longest
from statistics import mean
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from gtr_turbo.arms import Arm, difference
from gtr_turbo.metrics import wilson

Curve = list[tuple[float, float, float, float]]  # x, and the band's bottom, the line and the band's top
COLOURS = ["#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#882255"]  # for any eyes
MARKERS = "os^DvP<X>"  # and for print without colour
SHARES = ("success", "eval_success", "teacher_success", "checks/", "eval_checks/", "by_kind/", "eval_by_kind/")
CREATOR = "gtr-turbo"

matplotlib.rcParams.update({
    "font.size": 9, "axes.spines.top": False, "axes.spines.right": False, "axes.titlesize": 9,
    "axes.titlelocation": "left", "axes.axisbelow": True, "legend.frameon": False, "savefig.dpi": 300,
    "text.parse_math": False,  # a $ in a run's name is a $
    "pdf.fonttype": 42, "svg.fonttype": "none",  # text stays text, as publishers ask
    "svg.hashsalt": CREATOR,  # the same figure gives the same file
})  # fmt: skip


def style(index: int, size: int = 3) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)], "markersize": size}


def banded(points: Iterable[tuple[Any, float, float]]) -> Curve:
    """The points (key, x, y) of each key become their mean, in a band from the lowest to the highest."""
    by_key = defaultdict(list)
    for key, x, y in points:
        by_key[key].append((x, y))
    columns = (zip(*by_key[key], strict=True) for key in sorted(by_key))
    return [(mean(xs), min(ys), mean(ys), max(ys)) for xs, ys in columns]


def curve(arm: Arm, metric: str, x: str = "iteration") -> Curve:
    """The band is the range over seeds or, for the success of a single run, its 95% interval."""
    lines = [line for trial in arm.trials for line in trial.lines if metric in line]
    if len(arm.trials) > 1 or metric not in ("success", "eval_success", "teacher_success"):
        return banded((line["iteration"], line[x], line[metric]) for line in lines)
    group = arm.trials[0].settings.get("group_size", 1) if metric == "success" else 1
    return [(line[x], *with_interval(line, metric, group)) for line in lines]


def with_interval(line: dict[str, Any], metric: str, group: int) -> tuple[float, float, float]:
    """A success between the ends of its 95% interval. The episodes of a group share their problem, and count as one."""
    ends = "ends/" if metric == "success" else "eval_ends/"
    share, played = line[metric], sum(count for name, count in line.items() if name.startswith(ends)) // group
    low, high = wilson(share, played) if played and 0 <= share <= 1 else (share, share)
    return low, share, high


def turn_curve(arm: Arm, name: str, half: int) -> Curve:
    """A distillation's figure by turn: each run's mean over the iterations of one half. A turn never reached is 0.

    The KL and the repeats of such a turn do not exist, so they are left out.
    """
    points = []
    for trial in arm.trials:
        series = [line["by_turn"][name] for line in trial.lines if "by_turn" in line]
        middle, absent = (len(series) + 1) // 2, None if name in ("kl", "repeats") else 0
        for turn, values in enumerate(zip_longest(*(series[middle:] if half else series[:middle]), fillvalue=absent)):
            points.append((turn, turn, mean(x for x in values if x is not None)))
    return banded(points)


def draw(axes: Axes, points: Curve, index: int, dashed: bool = False) -> None:
    """One curve, in the style of the arm with this index. A dashed one has no band."""
    if points:
        xs, lows, ys, highs = zip(*points, strict=True)
        axes.plot(xs, ys, "--" if dashed else "-", linewidth=1.4, markevery=max(1, len(xs) // 10), **style(index))
        if not dashed:
            axes.fill_between(xs, lows, highs, color=style(index)["color"], alpha=0.15, linewidth=0)


def label(axes: Axes, title: str, x: str, percent: bool = False) -> None:
    axes.set(title=title, xlabel=x)
    axes.grid(axis="y", color="0.9")
    if x in ("iteration", "turn"):
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    if percent:
        axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(lambda y, _: f"{100 * y:.4g}%" if percent else f"{y:.4g}")


def title_of(metric: str) -> str:
    """eval_checks/plan_valid -> Plan valid, in evaluation"""
    words = metric.removeprefix("eval_").removeprefix("checks/").replace("by_kind/", "success on ").replace("_", " ")
    return words[:1].upper() + words[1:] + (", in evaluation" if metric.startswith("eval_") else "")


def curves(axes: Axes, arms: list[Arm], metric: str, x: str = "iteration", title: str = "") -> None:
    for index, arm in enumerate(arms):
        draw(axes, curve(arm, metric, x), index)
    label(axes, title or metric, x, percent=metric.startswith(SHARES))


def successes(axes: Axes, arms: list[Arm]) -> None:
    """Each arm's last evaluation: a bar for the mean, and a dot for each seed."""
    for index, arm in enumerate(arms):
        if wins := list(arm.successes().values()):
            axes.bar(index, mean(wins), color=style(index)["color"], alpha=0.35)
            axes.plot([index] * len(wins), wins, linestyle="", **style(index))
    label(axes, "Success, in evaluation", "", percent=True)
    axes.set_xticks([])


def differences(axes: Axes, arms: list[Arm]) -> None:
    """Each arm minus the first: the mean, each seed, and the 95% interval over seeds or, with one seed, over deals."""
    over = set()
    for index, arm in enumerate(arms[1:], start=1):
        if found := difference(arm, arms[0]):
            if ends := found.over_seeds or found.over_deals:
                over.add("seeds" if found.over_seeds else "deals")
                axes.plot([100 * end for end in ends], [index, index], color=style(index)["color"], linewidth=1.4)
            axes.plot(100 * found.mean, index, **style(index, size=6))
            axes.plot([100 * x for x in found.by_seed], [index] * len(found.by_seed), "|", color="0.2", markersize=7)
    axes.axvline(0, color=style(0)["color"], linewidth=0.8)
    axes.set(title=f"Final success minus {arms[0].label}", yticks=[], ylim=(len(arms) - 0.5, 0.5))
    axes.set_xlabel("points" + (f" (95% over {', '.join(sorted(over))})" if over else ""))
    axes.spines["left"].set_visible(False)


def legend(figure: Figure, labels: list[str]) -> None:
    handles = [Line2D([], [], linewidth=1.4, **style(index)) for index in range(len(labels))]
    columns = max(1, int(12 * figure.get_figwidth()) // (max(map(len, labels)) + 8))  # 12 letters an inch
    figure.legend(handles, labels, loc="outside lower center", ncols=min(columns, len(labels)))


def figure(arms: list[Arm], shown: list[str]) -> Figure:
    """A figure as wide as a paper's page: a panel for each metric, and one for the differences."""
    panels = len(shown) + (len(arms) > 1)
    columns = 2 if panels == 4 else min(panels, 3)
    rows = -(-panels // columns)
    result = Figure(figsize=(7.0 if panels > 1 else 3.5, 2.2 * rows + 0.4), layout="constrained")
    all_axes = [result.add_subplot(rows, columns, place + 1) for place in range(panels)]
    trained = any(trial.trained for arm in arms for trial in arm.trials)
    for axes, metric in zip(all_axes, shown, strict=False):
        if metric == "eval_success" and not trained:
            successes(axes, arms)
        else:
            curves(axes, arms, metric, title=title_of(metric))
    if len(arms) > 1:
        differences(all_axes[-1], arms)
        legend(result, [arm.label for arm in arms])
    return result


def small() -> tuple[Figure, Axes]:
    """One chart of a page. Its margins are fixed, since a page has dozens and finding them takes most of the time."""
    result = Figure(figsize=(3.7, 2.4))
    return result, result.add_axes((0.17, 0.19, 0.79, 0.7))


def rendered(result: Figure, kind: str) -> bytes:
    """As the contents of an svg, pdf or png file, which name us as their creator."""
    about: dict[str, dict] = {
        "svg": {"Creator": CREATOR, "Date": None},
        "pdf": {"Creator": CREATOR, "CreationDate": None},
        "png": {"Software": CREATOR},
    }
    result.savefig(file := io.BytesIO(), format=kind, metadata=about[kind])
    return file.getvalue()
