"""Run the commands of bench/tables.py, store their results, and print the tables.

    python bench/learning.py                       print every table, from bench/results/
    python bench/learning.py collapse high-rate    first run the rows that have no result there
    python bench/learning.py collapse --commands   only print those tables' commands
    python bench/learning.py collapse --results mine --runs runs/mine    measure it all afresh

If it is stopped, the same command resumes. Processes with other --seeds may share the folders.
"""

import argparse
import json
import os
import platform
import re
import shlex
import subprocess
import sys
from pathlib import Path
from statistics import mean
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from tables import GRID, REPORTED, ROWS, TABLES, TUNING, Table

import report
from gtr_turbo import experiments
from gtr_turbo.experiments import Experiment, Run

Result = dict[str, Any]  # its row, seed and CPU, and for each metric the values at its evaluations
Results = dict[tuple[str, int], Result]  # by row and seed
REFERENCE = re.compile(r"@([\w.-]+)")
PANELS = {"eval_success": "Games won", "eval_checks/thought_true": "Thoughts that are true"}
NAMES = {
    "ppo": "PPO alone",
    "gtr": "GTR with the solver",
    "sft": "SFT guidance",
    "reward": "KL in the reward",
    "advantage": "KL in the advantage",
    "loss": "loss form",
    "static": "loss form, static teacher",
}

# Running


def folder(row: str, seed: int, runs: Path) -> Path:
    return runs / f"{row}-seed{seed}"


def command(row: str, seed: int, runs: Path) -> list[str]:
    def with_folders(word: str) -> str:
        return REFERENCE.sub(lambda other: str(folder(other[1], seed, runs)), word)

    words = map(with_folders, shlex.split(ROWS[row]))
    return [*words, "--seed", str(seed), "--out", str(folder(row, seed, runs))]


def with_needs(row: str) -> list[str]:
    """The rows whose runs a row reads, and then that row."""
    others = REFERENCE.findall(ROWS[row])
    return [*(need for other in others for need in with_needs(other)), row]


def run(row: str, seed: int, runs: Path) -> None:
    """Run a row, and those that it needs, unless they have ended. A last line is kept beside its folder."""
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
    for need in with_needs(row):
        summary = Path(f"{folder(need, seed, runs)}.json")
        if not summary.exists():
            words = [sys.executable, *command(need, seed, runs)]
            summary.write_bytes(subprocess.check_output(words, cwd=ROOT, env=one_thread))


def cpu() -> str:
    """Another CPU may round otherwise, and a run then takes another course."""
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return named[1] if named else platform.machine()


def result(row: str, seed: int, runs: Path, shown: str) -> Result:
    """A run's evaluations, as report.py reads them, and what it cost."""
    ended = experiments.read(folder(row, seed, runs))
    lines = [line for line in ended.lines if "eval_success" in line]
    if ended.trained:
        start = json.loads((ended.folder / "metrics.jsonl").read_text().splitlines()[0])
        lines[-1]["warm_start_minutes"] = start["seconds"].get("sft", 0) / 60
        lines[-1]["turns_played"] = sum(line["episodes"] * line["turns"] for line in ended.lines[1:])

    found: Result = {"row": row, "seed": seed, "cpu": cpu()}
    for metric in ["iteration", "eval_success", *shown.split()]:
        if metric in lines[-1]:
            found[metric] = [round(line[metric], 4) for line in lines if metric in line]
    return found


def stored(results: Path) -> Results:
    lines = [line for file in results.glob("*.jsonl") for line in file.read_text().splitlines()]
    return {(found["row"], found["seed"]): found for found in map(json.loads, lines)}


# Showing


def as_run(result: Result, curves: bool = False) -> Run:
    """A result in the form that report.py compares and draws: its last evaluation, or all of them."""
    metrics = {name: values for name, values in result.items() if isinstance(values, list)}
    lines = [{name: values[-1] for name, values in metrics.items()} | {"iteration": 0}]
    if curves:
        by_evaluation = zip(*metrics.values(), strict=True)
        lines = [dict(zip(metrics, values, strict=True)) for values in by_evaluation]
    name = Path(f"/{result['row']}-seed{result['seed']}")
    return Run(name, result["seed"], {"iterations": lines[-1]["iteration"]}, lines)


def of_rows(rows: list[str], seeds: range, results: Results) -> list[Result]:
    return [results[row, seed] for row in rows for seed in seeds if (row, seed) in results]


def final(experiment: Experiment, metric: str) -> str:
    values = experiment.final(metric)
    if not values:
        return ""
    if metric == "teacher_success":  # and by how much each seed's teacher leads its agent
        leads = [run.lines[-1][metric] - run.lines[-1]["eval_success"] for run in experiment.counted]
        ends = " to ".join(f"{100 * end:+.1f}" for end in experiments.interval(leads) or ())
        return f"{100 * mean(values):.1f}, a lead of {100 * mean(leads):+.1f} ({ends})"
    if re.fullmatch(experiments.FRACTIONS, metric):
        return f"{100 * mean(values):.1f}"
    return f"{mean(values):.3f}"


def markdown(table: Table, results: Results) -> str:
    """report.py's table, with the means of the other metrics at the end."""
    runs = [as_run(result) for result in of_rows(table.rows, table.seeds, results)]
    if not runs:
        return ""
    found, shown = experiments.compare(runs), table.shown.split()
    header, *rows = (row[:5] for row in report.table(found))  # no outcomes by problem are stored
    for row, experiment in zip(rows, found, strict=True):
        row += [final(experiment, metric) for metric in shown]
    return report.markdown([header + shown, *rows])


def two_panels() -> tuple[Figure, dict[str, Axes]]:
    figure = Figure(figsize=(7, 2.8), layout="constrained")
    return figure, dict(zip(PANELS, figure.subplots(1, 2), strict=True))


def collapse_figure(results: Results) -> Figure:
    """The default run and PPO alone, as report.py draws them, with labels in plain words."""
    found = of_rows(["ppo-alone", "merged-teacher"], REPORTED, results)
    compared = experiments.compare([as_run(result, curves=True) for result in found])
    figure, panels = two_panels()
    for metric, axes in panels.items():
        experiments.draw_curves(axes, compared, metric, "iteration")
        axes.set(title=PANELS[metric], ylabel="", ylim=(-0.02, 1.02))
    labels = ["PPO alone", "with the merged teacher"]
    key = f"Means of {len(REPORTED)} seeds, in a band from the lowest to the highest"
    figure.legend(axes.lines, labels, loc="outside lower center", ncols=2, title=key)
    return figure


def rates_figure(results: Results) -> Figure:
    """Each method's mean over the tuning seeds at each rate, with its best weight for that rate."""
    best: dict[str, dict[float, dict[str, float]]] = {}  # by method and rate, the mean of each metric
    for row in GRID:
        method, lr = re.findall(r"([a-z]+)-([\d.]+e-\d)", row)[0]
        found = of_rows([row], TUNING, results)
        ends = {metric: mean(result[metric][-1] for result in found) for metric in PANELS}
        by_rate = best.setdefault(method, {})
        rival = by_rate.get(float(lr), ends)
        by_rate[float(lr)] = max(rival, ends, key=lambda means: means["eval_success"])

    figure, panels = two_panels()
    for metric, axes in panels.items():
        for index, by_rate in enumerate(best.values()):
            values = [ends[metric] for ends in by_rate.values()]
            axes.plot(list(by_rate), values, markersize=4, **experiments.style(index))
        axes.set(title=PANELS[metric], xscale="log", xlabel="learning rate")
        axes.set_xticks(list(best["ppo"]), [f"{lr:.1e}".replace("-0", "-") for lr in best["ppo"]])
        axes.minorticks_off()
        axes.yaxis.set_major_formatter(lambda y, _: f"{y:.0%}")
    figure.legend(axes.lines, [NAMES[method] for method in best], loc="outside lower center", ncols=4)
    return figure


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=", ".join(TABLES))
    parser.add_argument("--seeds", nargs="+", type=int, help="run only these of a table's seeds")
    parser.add_argument("--commands", action="store_true", help="print the commands, and run none")
    parser.add_argument("--figures", action="store_true", help="draw the figures of docs/ again")
    parser.add_argument("--runs", type=Path, default=ROOT / "runs" / "learning")
    parser.add_argument("--results", type=Path, default=ROOT / "bench" / "results")
    args = parser.parse_args()
    if unknown := set(args.tables) - set(TABLES):
        parser.error(f"there is no table {min(unknown)}; choose from {', '.join(TABLES)}")
    runs = args.runs.resolve()

    if args.commands:
        for table in (TABLES[name] for name in args.tables or TABLES):
            for row in dict.fromkeys(need for one in table.rows for need in with_needs(one)):
                print("python", shlex.join(command(row, table.seeds[0], runs)))
        return

    for name in args.tables:
        table = TABLES[name]
        for seed in [seed for seed in table.seeds if seed in (args.seeds or table.seeds)]:
            for row in [row for row in table.rows if (row, seed) not in stored(args.results)]:
                run(row, seed, runs)
                line = json.dumps(result(row, seed, runs, table.shown), separators=(",", ":"))
                args.results.mkdir(parents=True, exist_ok=True)
                with open(args.results / f"{name}.jsonl", "a") as file:
                    file.write(line + "\n")

    results = stored(args.results)
    for name in args.tables or TABLES:
        table = TABLES[name]
        missing = sum((row, seed) not in results for row in table.rows for seed in table.seeds)
        print(f"\n{name}" + f" ({missing} runs are still to come)" * bool(missing))
        print(markdown(table, results))
    if args.figures:
        for name, draw in [("collapse", collapse_figure), ("rates", rates_figure)]:
            (ROOT / "docs" / f"{name}.svg").write_bytes(experiments.rendered(draw(results), "svg"))


if __name__ == "__main__":
    main()
