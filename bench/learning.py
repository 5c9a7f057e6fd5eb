"""Run the commands of bench/tables.py, store their results, and print the tables.

    python bench/learning.py                       print every table, from bench/results/
    python bench/learning.py collapse methods      first run the rows that have no result there
    python bench/learning.py collapse --commands   only print those tables' commands
    python bench/learning.py collapse --results mine --runs runs/mine    measure it all afresh

If it is stopped, the same command goes on. Processes with other --seeds may share the folders.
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

from matplotlib.figure import Figure
from tables import GRID, ROWS, TABLES, Table

import report
from gtr_turbo import experiments
from gtr_turbo.experiments import Experiment, Run

Result = dict[str, Any]  # its row, seed and CPU, and for each metric the values at its evaluations
Results = dict[tuple[str, int], Result]  # by row and seed
REFERENCE = re.compile(r"@([\w.-]+)")

# Running


def commands(row: str, seed: int, runs: Path) -> dict[Path, list[str]]:
    """A row's commands, by the folder that each writes."""

    def with_folders(word: str) -> str:
        return REFERENCE.sub(lambda other: f"{runs}/train/{other[1]}-seed{seed}", word)

    found = {}
    for script, *flags in map(shlex.split, ROWS[row].splitlines()):
        out = runs / Path(script).stem / f"{row}-seed{seed}"
        found[out] = [script, *map(with_folders, flags), "--seed", str(seed), "--out", str(out)]
    return found


def with_needs(row: str) -> list[str]:
    """The rows whose runs a row reads, and then that row."""
    others = [other for other in REFERENCE.findall(ROWS[row]) if other != row]
    return [*(need for other in others for need in with_needs(other)), row]


def run(row: str, seed: int, runs: Path) -> None:
    """Run the commands that have not ended yet. Each one's last line is kept beside its folder."""
    for need in with_needs(row):
        for out, command in commands(need, seed, runs).items():
            summary = Path(f"{out}.json")
            if not summary.exists():
                one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
                said = subprocess.check_output([sys.executable, *command], cwd=ROOT, env=one_thread)
                summary.write_bytes(said)


def cpu() -> str:
    """Another CPU may round otherwise, and a run then takes another course."""
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return named[1] if named else platform.machine()


def result(row: str, seed: int, runs: Path, shown: str) -> Result:
    """The evaluations of a row's last command, as report.py reads them, and what its run cost."""
    folders = list(commands(row, seed, runs))
    first, last = experiments.read(folders[0]), experiments.read(folders[-1])
    lines = [line for line in last.lines if "eval_success" in line]
    if first.trained:
        start = json.loads((first.folder / "metrics.jsonl").read_text().splitlines()[0])
        lines[-1]["warm_start_minutes"] = start["seconds"].get("sft", 0) / 60
        lines[-1]["minutes"] = first.lines[-1]["minutes"]
        lines[-1]["turns_played"] = sum(line["episodes"] * line["turns"] for line in first.lines[1:])

    found: Result = {"row": row, "seed": seed, "cpu": cpu()}
    for metric in ["iteration", "eval_success", *shown.split()]:
        if metric in lines[-1]:
            found[metric] = [round(line[metric], 4) for line in lines]
    return found


def stored(folder: Path) -> Results:
    lines = [line for file in folder.glob("*.jsonl") for line in file.read_text().splitlines()]
    return {(found["row"], found["seed"]): found for found in map(json.loads, lines)}


# Showing


def as_runs(row: str, table: Table, results: Results) -> list[Run]:
    """A row's stored results, in the form that report.py compares and draws."""
    found = []
    for seed in table.seeds:
        if result := results.get((row, seed)):
            metrics = {name: values for name, values in result.items() if isinstance(values, list)}
            by_evaluation = zip(*metrics.values(), strict=True)
            lines = [dict(zip(metrics, values, strict=True)) for values in by_evaluation]
            settings = {"iterations": lines[-1]["iteration"]}
            found.append(Run(Path(f"/{row}-seed{seed}"), seed, settings, lines))
    return found


def final(experiment: Experiment, metric: str) -> str:
    values = experiment.final(metric)
    if not values:
        return ""
    if re.fullmatch(experiments.FRACTIONS, metric):
        return f"{100 * mean(values):.1f}"
    return f"{mean(values):.3f}"


def markdown(table: Table, results: Results) -> str:
    """report.py's table, with the means of the other metrics at the end."""
    runs = [run for row in table.rows for run in as_runs(row, table, results)]
    if not runs:
        return ""
    found, shown = experiments.compare(runs), table.shown.split()
    header, *rows = (row[:5] for row in report.table(found))  # no outcomes by problem are stored
    for row, experiment in zip(rows, found, strict=True):
        row += [final(experiment, metric) for metric in shown]
    return report.markdown([header + shown, *rows])


def collapse_figure(results: Results) -> Figure:
    table = TABLES["collapse"]
    runs = [run for row in table.rows for run in as_runs(row, table, results)]
    shown = ["eval_success", "eval_checks/thought_true"]
    return experiments.figure(experiments.compare(runs), shown)


def rates_figure(results: Results) -> Figure:
    """Each method's mean over the tuning seeds at each rate, with its best weight for that rate."""
    figure = Figure(figsize=(7, 2.8), layout="constrained")
    success_axes, thought_axes = figure.subplots(1, 2, sharex=True)
    by_method: dict[str, dict[float, tuple[float, float]]] = {}
    for row in GRID:
        method, lr = re.findall(r"([a-z]+)-([\d.]+e-\d)", row)[0]
        ends = [run.lines[-1] for run in as_runs(row, TABLES["tuning"], results)]
        success = mean(line["eval_success"] for line in ends)
        true = mean(line["eval_checks/thought_true"] for line in ends)
        points = by_method.setdefault(method, {})
        points[float(lr)] = max(points.get(float(lr), (0, 0)), (success, true))

    for index, (method, points) in enumerate(by_method.items()):
        successes, trues = zip(*points.values(), strict=True)
        style = experiments.style(index) | {"markersize": 4}
        success_axes.plot(list(points), successes, label=method, **style)
        thought_axes.plot(list(points), trues, **style)
    for axes, label in [(success_axes, "success"), (thought_axes, "true thoughts")]:
        axes.set(xscale="log", xlabel="learning rate", ylabel=label, ylim=(0, 1.02))
        axes.set_xticks(list(by_method["ppo"]), [f"{lr:.1e}" for lr in by_method["ppo"]])
        axes.minorticks_off()
        axes.yaxis.set_major_formatter(lambda y, _: f"{y:.0%}")
    figure.legend(loc="outside lower center", ncols=len(by_method))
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
            for row in dict.fromkeys(need for row in table.rows for need in with_needs(row)):
                for command in commands(row, table.seeds[0], runs).values():
                    print("python", shlex.join(command))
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
