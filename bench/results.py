"""The tables of docs/results.md: every method on Points24 with nano. It goes on where it stopped.

    python bench/results.py                                 everything, then the tables and the plot
    python bench/results.py --only full-kl --seeds 2        a part; processes can share the work by seed
    python bench/results.py --table                         only the tables and the plot, from bench/results/

The `full` rows are the default run. The `small` rows compare all methods at equal episodes, on a smaller deck and
budget. A deck's methods share each seed's warm start. Every agent then plays fresh deals, greedily.
Finished runs are never repeated: after changing a recipe, delete bench/results and runs/table.
"""

import argparse
import json
import math
import shutil
import sys
import time
from pathlib import Path
from statistics import mean, stdev
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import report

RUNS, KEPT = Path("runs/table"), ROOT / "bench" / "results"
SEEDS = [2, 3, 4]  # the recipe was tuned on 0 and 1
DEALS = {"full": 2000, "small": 1000}
AGGRESSIVE = {"lr": 1e-3, "final_lr": 2e-4}  # ten times the default
DECKS: dict[str, dict[str, Any]] = {
    "full": {},
    "small": {"task_option": {"ranks": "7"}, "sft_steps": 700, "iterations": 8, "episodes": 256},
}
METHODS: dict[str, tuple[str, dict[str, Any], list[int]]] = {  # a label, what differs from the default run, the seeds
    "full-warm": ("warm start alone", {}, SEEDS),
    "full-kl": ("GTR-Turbo KL", {}, SEEDS),
    "full-ppo": ("PPO alone", {"guidance": "none"}, SEEDS[:1]),
    "small-warm": ("warm start alone", {}, SEEDS),
    "small-kl": ("GTR-Turbo KL", {}, SEEDS),
    "small-ppo": ("PPO alone", {"guidance": "none"}, SEEDS),
    "small-corrector": ("GTR, solver as corrector", {"guidance": "corrector"}, SEEDS),
    "small-sft": ("GTR-Turbo SFT", {"guidance": "sft"}, SEEDS),
    "small-ppo-aggressive": ("PPO alone, aggressive rate", {"guidance": "none", **AGGRESSIVE}, SEEDS[:1]),
    "small-kl-aggressive": ("KL, aggressive rate", AGGRESSIVE, SEEDS[:1]),
    "small-static": ("KL, static teacher", {"teacher": "static"}, SEEDS[:1]),
    "small-linear": ("KL, linear merge", {"method": "linear"}, SEEDS[:1]),
    "small-ema": ("KL, EMA weights", {"weighting": "ema"}, SEEDS[:1]),
    "small-reply": ("KL, whole reply", {"scope": "reply"}, SEEDS[:1]),
    "small-raw": ("KL, `raw` estimator", {"estimator": "raw"}, SEEDS[:1]),
    "small-token-clip": ("KL, `token-clip` estimator", {"estimator": "token-clip"}, SEEDS[:1]),
}


def test(model: Path, given: dict[str, Any], count: int) -> dict[str, Any]:
    """Greedy play. `won` has a digit for each deal, so that two models can be compared deal by deal."""
    import rollout

    out = model.with_name(f"test-{model.name}")
    shutil.rmtree(out, ignore_errors=True)
    deals = {"episodes": count, "live_episodes": count, "temperature": 0.0}
    summary = rollout.main(given | deals | {"model": str(model), "out": str(out)})
    won = "".join(str(int(json.loads(line)["success"])) for line in (out / "episodes.jsonl").read_text().splitlines())
    shutil.rmtree(out)
    return {key: summary[key] for key in ("success", "return", "turns", "checks")} | {"won": won}


def run(name: str, seed: int) -> None:
    import sft
    import train

    deck, _, method = name.partition("-")
    out, base, kept = RUNS / f"{name}-{seed}", RUNS / f"{deck}-warm-{seed}" / "base", KEPT / f"{name}-{seed}"
    given = {"task": "points24", "seed": seed, "sampler": "transformers", **DECKS[deck]}
    if (kept / "test.json").exists():
        return
    if not base.exists():
        sft.main(given | {"model": "nano", "out": str(base)})
    kept.mkdir(parents=True, exist_ok=True)
    if method == "warm":
        result: dict[str, Any] = {"agent": test(base, given, DEALS[deck])}
    else:
        wall, cpu = time.perf_counter(), time.process_time()
        train.main(given | {"model": str(base), "sft_steps": 0, "eval_episodes": 0, "out": str(out)} | METHODS[name][1])
        busy = (time.process_time() - cpu) / (time.perf_counter() - wall)  # so that other jobs do not count
        merged = method in ("kl", "kl-aggressive", "linear", "ema")
        result = {part: test(out / part, given, DEALS[deck]) for part in ["agent", *["teacher"] * merged]}
        result["seconds"] = busy * sum(sum(line["seconds"].values()) for line in report.read_run(out)["lines"])
        for file in ("config.json", "metrics.jsonl"):
            shutil.copyfile(out / file, kept / file)
    (kept / "test.json").write_text(json.dumps(result) + "\n")


def results(name: str) -> dict[int, Any]:
    return {s: json.loads(path.read_text()) for s in SEEDS if (path := KEPT / f"{name}-{s}" / "test.json").exists()}


def percent(samples: list[int], sign: str = "") -> str:
    """A mean with its 95% interval over deals. Differences between seeds are not in it."""
    centre = mean(samples)
    half = 1.96 * math.sqrt(mean((x - centre) ** 2 for x in samples) / (len(samples) - 1))
    return f"{100 * centre:{sign}.1f} ± {100 * half:.1f}"


def difference(a: dict[int, Any], b: dict[int, Any], a_part: str = "agent") -> str:
    """a minus b's agent, on the same deals. Over three seeds the interval is Student's, and so holds training noise.

    With fewer it covers only the deals, and is marked with a star.
    """
    seeds = [s for s in a if s in b and a_part in a[s]]
    gains = [[int(x) - int(y) for x, y in zip(a[s][a_part]["won"], b[s]["agent"]["won"], strict=True)] for s in seeds]
    if len(gains) < 3:
        return percent([x for gain in gains for x in gain], "+") + "\\*" if gains else ""
    by_seed = [100 * mean(gain) for gain in gains]
    return f"{mean(by_seed):+.1f} ± {4.303 * stdev(by_seed) / math.sqrt(3):.1f}"


def table(deck: str) -> None:
    columns = ["success %", "by seed", "minus warm start", "minus KL", "teacher minus agent", "return", "minutes"]
    print(f"\n| {deck} deck | {' | '.join(columns)} |\n" + "|---" * 8 + "|")
    for name, (label, _, _) in METHODS.items():
        if name.startswith(deck) and (found := results(name)):
            agents, trained = [result["agent"] for result in found.values()], name != f"{deck}-warm"
            cells = [label, percent([int(x) for agent in agents for x in agent["won"]])]
            cells.append(", ".join(f"{100 * agent['success']:.1f}" for agent in agents))
            for other in (f"{deck}-warm", f"{deck}-kl"):
                cells.append(difference(found, results(other)) if trained and name != other else "")
            cells += [difference(found, found, "teacher"), f"{mean(agent['return'] for agent in agents):.2f}"]
            cells.append(f"{mean(result['seconds'] for result in found.values()) / 60:.1f}" if trained else "")
            print("| " + " | ".join(cells) + " |")


def plot() -> None:
    curves, legend = [], ""
    for i, name in enumerate(["full-kl", "full-ppo"]):
        runs = [report.read_run(KEPT / f"{name}-{seed}") for seed in results(name)]
        curves.append((report.curve(runs, "success"), report.COLOURS[i], False))
        legend += f'<text x="250" y="{176 + 15 * i}" fill="{report.COLOURS[i]}">{METHODS[name][0]}</text>'
    if svg := report.chart("Points24: success in sampled training episodes", "iteration", curves):
        svg = svg.replace("viewBox", 'width="540" style="background:white" viewBox')
        (ROOT / "docs" / "points24.svg").write_text(svg.replace("</svg>", legend + "</svg>\n"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", nargs="+", type=int, choices=SEEDS, help="default: each method's own")
    parser.add_argument("--table", action="store_true")
    args = parser.parse_args()
    for name in [] if args.table else args.only:
        for seed in args.seeds or METHODS[name][2]:
            run(name, seed)
    for deck in DECKS:
        table(deck)
    plot()
