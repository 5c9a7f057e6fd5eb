"""The tables of docs/results.md beyond Points24: the other games, visual search and distillation, all with nano.

    python bench/tables.py games vstar distill       all of it; processes can share the work with --seeds
    python bench/tables.py                           only the tables, from bench/results/tables.jsonl

The rows of a seed share its warm start. Each model then plays fresh problems, greedily.
Stored rows are never repeated: to measure afresh, delete bench/results/tables.jsonl and runs/tables.
"""

import argparse
import json
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import report
from envs.vstar import ABLATIONS

RUNS, KEPT = Path("runs/tables"), ROOT / "bench" / "results" / "tables.jsonl"
SEEDS = {"games": [2, 3, 4], "vstar": [3, 4, 5], "distill": [2, 3, 4]}  # the recipes were tuned on lower ones
ERRAND = "examples/errand.py:Errand"
SCHEDULES: dict[str, dict[str, Any]] = {
    "vanilla": {"schedule": "vanilla"},
    "TCOD": {"schedule": "tcod", "tcod_eta": 2},  # it then ends near the paper's share of the limit
    "TurnOPD": {},
    "depth control alone": {"turn_weights": False},
    "turn weights alone": {"depth_control": False},
}
Result = dict[str, Any]
Rows = Iterator[tuple[str, Callable[[], Result]]]


def folder(name: str, seed: int) -> Path:
    return RUNS / f"{name}-{seed}".replace(" ", "-")


def tested(model: Path, given: dict[str, Any], episodes: int) -> Result:
    import rollout

    shutil.rmtree(out := model.with_name("test"), ignore_errors=True)
    given = {key: given[key] for key in ("task", "seed", "ablation", "sampler") if key in given}
    summary = rollout.main(given | {"model": str(model), "out": str(out), "episodes": episodes, "temperature": 0.0})
    shutil.rmtree(out)
    return {key: summary[key] for key in ("success", "return", "turns")} | summary["scores"]


def warm_start(name: str, given: dict[str, Any]) -> Path:
    import sft

    if not (base := folder(name, given["seed"]) / "base").exists():
        sft.main(given | {"model": "nano", "out": str(base)})
    return base


def trained(name: str, given: dict[str, Any], episodes: int) -> Result:
    """Minutes are this process's CPU time in the warm start, if any, and the iterations."""
    import train

    shutil.rmtree(out := folder(name, given["seed"]), ignore_errors=True)
    wall, cpu = time.perf_counter(), time.process_time()
    train.main({"eval_episodes": 0, **given, "out": str(out)})
    busy, lines = (time.process_time() - cpu) / (time.perf_counter() - wall), report.read_run(out)["lines"]
    curve = [(round(busy * line["minutes"], 3), line["eval_success"]) for line in lines if "eval_success" in line]
    turns = sum(line["episodes"] * line["turns"] for line in lines[1:])
    found = {"minutes": busy * lines[-1]["minutes"], "played": turns, "curve": curve}
    return tested(out / "agent", given, episodes) | found


def games(seed: int) -> Rows:
    rows: dict[str, tuple[int, dict[str, Any]]] = {
        "numberline": (500, {}),
        "ezpoints": (500, {}),
        "ezpoints brief": (500, {"sft_steps": 30}),
        "blackjack": (10_000, {}),
    }
    for name, (episodes, changes) in rows.items():
        given = {"task": name.split()[0], "seed": seed, "sampler": "transformers"} | changes
        yield name, partial(trained, name, given, episodes)
        yield f"{name}, warm start", partial(tested, folder(name, seed) / "base", given, episodes)


def vstar(seed: int) -> Rows:
    """As in the reproduction, the ablations start from the baseline's warm start. One without a tool has its own."""
    common = {"task": "vstar", "seed": seed, "sampler": "transformers"}

    def row(name: str, changes: dict[str, Any]) -> Result:
        own = changes if name == "no123_rethink" else {}
        base = warm_start(f"vstar-{'rethink' if own else 'warm'}", common | own)
        return trained(name, common | changes | {"model": str(base), "sft_steps": 0}, 500)

    yield "warm start", lambda: tested(warm_start("vstar-warm", common), common, 500)
    rows = {name: {"ablation": name} for name in ABLATIONS} | {"baseline with the merged teacher": {"guidance": "kl"}}
    yield from ((name, partial(row, name, rows[name])) for name in rows)


def distill(seed: int) -> Rows:
    common = {"task": ERRAND, "seed": seed, "sampler": "transformers"}
    student = partial(warm_start, "student", common)
    teacher = partial(warm_start, "teacher", common | {"sft_steps": 500})

    def row(name: str) -> Result:
        given = common | {"algo": "opd", "model": str(student()), "teacher": str(teacher()), "sft_steps": 0}
        return trained(name, given | {"eval_episodes": 100, "eval_every": 4} | SCHEDULES[name], 500)

    yield "student", lambda: tested(student(), common, 500)
    yield "teacher", lambda: tested(teacher(), common, 500)
    yield from ((name, partial(row, name)) for name in SCHEDULES)


def kept() -> list[Result]:
    return [json.loads(line) for line in KEPT.read_text().splitlines()] if KEPT.exists() else []


def table(name: str, columns: dict[str, str]) -> None:
    rows: dict[str, list[Result]] = {}
    for result in sorted((result for result in kept() if result["table"] == name), key=lambda result: result["seed"]):
        reached = [minutes for minutes, success in result.get("curve", []) if success >= 0.8]
        rows.setdefault(result["row"], []).append(result | ({"minutes to 80%": reached[0]} if reached else {}))
    print(f"\n| {name} | success % | by seed | {' | '.join(columns)} |\n" + "|---" * (3 + len(columns)) + "|")
    for row, results in rows.items():
        wins = [100 * result["success"] for result in results]
        cells = [row, f"{mean(wins):.1f}", ", ".join(f"{x:.1f}" for x in wins)]
        for key, form in columns.items():
            cells.append(f"{mean(r[key] for r in results):{form}}" if all(key in r for r in results) else "")
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    tables = {"games": games, "vstar": vstar, "distill": distill}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=", ".join(tables))
    parser.add_argument("--seeds", nargs="+", type=int)
    parser.add_argument("--only", default="", help="rows whose name starts so")
    args = parser.parse_args()
    work = [(name, seed) for name in args.names for seed in args.seeds or SEEDS[name]]
    for name, seed in work:
        for row, run in tables[name](seed):
            key = {"table": name, "row": row, "seed": seed}
            if row.startswith(args.only) and not any(key.items() <= result.items() for result in kept()):
                result = json.dumps(key | run())
                KEPT.parent.mkdir(exist_ok=True)
                with KEPT.open("a") as file:
                    print(result, file=file)
    table("games", {"return": ".3f", "minutes": ".1f"})
    table("vstar", {"format": ".2f", "tool_calls": ".2f", "minutes": ".1f"})
    table("distill", {"played": ",.0f", "minutes": ".2f", "minutes to 80%": ".2f"})
