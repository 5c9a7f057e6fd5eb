"""What results.py and tables.py share: training and testing nano, and one file of results for each table."""

import argparse
import fcntl
import functools
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from gtr_turbo import arms

Result = dict[str, Any]
Rows = Iterator[tuple[str, Callable[[], Result]]]  # each row's name, and how to measure it
SCRATCH = tempfile.TemporaryDirectory()  # every model of this process, so nothing is left over from an older trainer


@dataclass
class Table:
    name: str
    rows: Callable[[int], Rows]  # for a seed
    seeds: list[int]  # the recipes were tuned on lower ones

    @property
    def file(self) -> Path:
        return ROOT / "bench" / "results" / f"{self.name}.jsonl"

    def stored(self) -> dict[str, dict[int, Result]]:
        """The results so far, by row and seed, in the table's order."""
        lines = list(map(json.loads, self.file.read_text().splitlines())) if self.file.exists() else []
        names = [name for seed in self.seeds for name, _ in self.rows(seed)]
        found = {name: {line["seed"]: line for line in lines if line["row"] == name} for name in names}
        return {name: dict(sorted(by_seed.items())) for name, by_seed in found.items() if by_seed}

    def store(self, row: str, seed: int, result: Result) -> None:
        """Replace one result. Other processes may be measuring other rows."""
        with self.file.open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            found = self.stored()
            found.setdefault(row, {})[seed] = {"row": row, "seed": seed, **result}
            self.file.write_text("".join(json.dumps(line) + "\n" for row in found.values() for line in row.values()))

    def show(self, columns: dict[str, str]) -> None:
        """Print success, and the means of other figures in these formats."""
        print(f"\n| {self.name} | success % | by seed | {' | '.join(columns)} |\n" + "|---" * (3 + len(columns)) + "|")
        for row, by_seed in self.stored().items():
            results = by_seed.values()
            wins = [100 * result["success"] for result in results]
            cells = [row, f"{mean(wins):.1f}", ", ".join(f"{x:.1f}" for x in wins)]
            for key, form in columns.items():
                cells.append(f"{mean(r[key] for r in results):{form}}" if all(key in r for r in results) else "")
            print(f"| {' | '.join(cells)} |")


def new_folder() -> Path:
    return Path(tempfile.mkdtemp(dir=SCRATCH.name))


def tested(model: Path, given: dict[str, Any], episodes: int) -> Result:
    """Greedy play on fresh problems. They depend only on the seed, so all rows of a seed get the same ones."""
    import rollout

    given = {key: given[key] for key in ("task", "task_option", "seed", "ablation", "sampler") if key in given}
    deals = {"episodes": episodes, "live_episodes": episodes, "temperature": 0.0}
    summary = rollout.main(given | deals | {"model": str(model), "out": str(new_folder())})
    figures = {key: summary[key] for key in ("success", "return", "turns")} | summary["scores"] | summary["checks"]
    return {key: round(value, 4) for key, value in figures.items()}


def warm_start(given: dict[str, Any]) -> Path:
    """Warm-start nano, once for each set of settings."""
    return timed_warm_start(json.dumps(given))[0]


@functools.cache
def timed_warm_start(given: str) -> tuple[Path, float]:
    import sft

    out, start = new_folder(), time.process_time()
    sft.main(json.loads(given) | {"model": "nano", "out": str(out)})
    return out, (time.process_time() - start) / 60


def untrained(given: dict[str, Any], episodes: int) -> Result:
    return tested(warm_start(given), given, episodes)


def trained(given: dict[str, Any], changes: dict[str, Any], episodes: int, test_teacher: bool = False) -> Result:
    """Train from the warm start that `given` makes, and test the agent. Minutes are the iterations' CPU time."""
    import train

    out, start = new_folder(), {"model": str(warm_start(given)), "sft_steps": 0}
    wall, cpu = time.perf_counter(), time.process_time()
    train.main({"eval_episodes": 0} | given | start | changes | {"out": str(out)})
    busy = (time.process_time() - cpu) / (time.perf_counter() - wall)  # so that other jobs do not count

    lines = arms.read(out).lines
    result = tested(out / "agent", given | changes, episodes)
    result["minutes"] = round(busy * lines[-1]["minutes"], 3)
    result["minutes with the warm start"] = round(result["minutes"] + timed_warm_start(json.dumps(given))[1], 3)
    result["played"] = round(sum(line["episodes"] * line["turns"] for line in lines[1:]))
    if reached := [line["minutes"] for line in lines if line.get("eval_success", 0) >= 0.8]:
        result["minutes to 80%"] = round(busy * reached[0], 3)
    if test_teacher:
        result["teacher"] = tested(out / "teacher", given | changes, episodes)["success"]
    return result


def measure(tables: list[Table], about: str | None) -> None:
    """Measure what the command line asks for."""
    by_name = {table.name: table for table in tables}
    parser = argparse.ArgumentParser(description=about, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"the tables to measure afresh, of {', '.join(by_name)}")
    parser.add_argument("--seeds", nargs="+", type=int, help="only these; processes can share a table by seed")
    parser.add_argument("--only", nargs="+", default=[""], help="only the rows whose name holds one of these texts")
    parser.add_argument("--resume", action="store_true", help="skip the results that are stored already")
    args = parser.parse_args()
    if unknown := set(args.names) - set(by_name):
        parser.error(f"unknown table {unknown.pop()}")
    for table in (by_name[name] for name in args.names):
        for seed in args.seeds or table.seeds:
            for row, run in table.rows(seed):
                if any(text in row for text in args.only) and not (args.resume and seed in table.stored().get(row, {})):
                    table.store(row, seed, run())
