"""The table of docs/results.md: every method on Points24 with nano, at equal episodes. It goes on where it stopped.

    python bench/results.py                       everything, then the table and the plot
    python bench/results.py --seeds 2 --only kl   a part; several processes can share the work this way
    python bench/results.py --table               only the table and the plot, from bench/results/

A seed's methods share one warm start. Each agent and teacher then plays 2,000 fresh deals, greedily. The recipe was
tuned on seed 0, which is not used here.
"""

import argparse
import json
import math
import shutil
import sys
import time
from html import escape
from pathlib import Path
from statistics import mean
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import report

RUNS, KEPT = Path("runs/table"), ROOT / "bench" / "results"
SEEDS, DEALS = [1, 2, 3], 2000
AGGRESSIVE = {"lr": 1e-3, "final_lr": 1.5e-4}  # five times the default
METHODS: dict[str, tuple[str, dict[str, Any], list[int]]] = {  # a label, what differs from the default run, the seeds
    "warm": ("warm start alone", {}, SEEDS),
    "kl": ("GTR-Turbo KL (the default)", {}, SEEDS),
    "ppo": ("PPO alone", {"guidance": "none"}, SEEDS),
    "corrector": ("GTR, solver as corrector", {"guidance": "corrector"}, SEEDS),
    "sft": ("GTR-Turbo SFT", {"guidance": "sft"}, SEEDS),
    "ppo-aggressive": ("PPO alone, aggressive rate", {"guidance": "none", **AGGRESSIVE}, [1]),
    "kl-aggressive": ("KL, aggressive rate", AGGRESSIVE, [1]),
    "static": ("KL, static teacher", {"teacher": "static"}, [1]),
    "linear": ("KL, linear merge", {"method": "linear"}, [1]),
    "ema": ("KL, EMA weights", {"weighting": "ema"}, [1]),
    "reply": ("KL, whole reply", {"scope": "reply"}, [1]),
    "raw": ("KL, `raw` estimator", {"estimator": "raw"}, [1]),
    "token-clip": ("KL, `token-clip` estimator", {"estimator": "token-clip"}, [1]),
}


def test(model: Path, seed: int) -> dict[str, Any]:
    """Greedy play. `won` has a digit for each deal, so that two models can be compared deal by deal."""
    import rollout

    out = model.with_name(f"test-{model.name}")
    shutil.rmtree(out, ignore_errors=True)
    given = {"task": "points24", "model": str(model), "out": str(out), "seed": seed, "sampler": "transformers"}
    summary = rollout.main(given | {"episodes": DEALS, "live_episodes": DEALS, "temperature": 0.0})
    won = "".join(str(int(json.loads(line)["success"])) for line in (out / "episodes.jsonl").read_text().splitlines())
    shutil.rmtree(out)
    return {key: summary[key] for key in ("success", "return", "turns", "checks")} | {"won": won}


def run(name: str, seed: int) -> None:
    import sft
    import train

    out, base, kept = RUNS / f"{name}-{seed}", RUNS / f"warm-{seed}" / "base", KEPT / f"{name}-{seed}"
    if not base.exists():
        sft.main({"task": "points24", "model": "nano", "seed": seed, "out": str(base)})
    if (kept / "test.json").exists():
        return
    kept.mkdir(parents=True, exist_ok=True)
    if name == "warm":
        result: dict[str, Any] = {"agent": test(base, seed)}
    else:
        given = {"task": "points24", "model": str(base), "sft_steps": 0, "seed": seed, "out": str(out)}
        wall, cpu = time.perf_counter(), time.process_time()
        train.main(given | {"eval_episodes": 0, "sampler": "transformers"} | METHODS[name][1])
        busy = (time.process_time() - cpu) / (time.perf_counter() - wall)  # so that other jobs do not count
        merged = name in ("kl", "sft", "kl-aggressive", "linear", "ema")
        result = {part: test(out / part, seed) for part in ["agent", *["teacher"] * merged]}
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
    """a minus b's agent, deal by deal, on the seeds that both have."""
    pairs = [zip(a[s][a_part]["won"], b[s]["agent"]["won"], strict=True) for s in a if s in b and a_part in a[s]]
    return percent([int(x) - int(y) for pair in pairs for x, y in pair], "+") if pairs else ""


def table() -> None:
    print(
        "| method | success % | by seed | minus warm start | minus default | teacher minus agent | return | core-minutes |"
    )
    print("|---" * 8 + "|")
    for name, (label, _, _) in METHODS.items():
        if found := results(name):
            agents = [result["agent"] for result in found.values()]
            cells = [label, percent([int(x) for agent in agents for x in agent["won"]])]
            cells.append(", ".join(f"{100 * agent['success']:.1f}" for agent in agents))
            cells += ["" if name in ("warm", other) else difference(found, results(other)) for other in ("warm", "kl")]
            cells += [difference(found, found, "teacher"), f"{mean(agent['return'] for agent in agents):.2f}"]
            print("| " + " | ".join([*cells, f"{mean(r.get('seconds', 0) for r in found.values()) / 60:.1f}"]) + " |")


def plot() -> None:
    curves, legend = [], ""
    for i, name in enumerate(["kl", "ppo", "corrector", "sft", "kl-aggressive", "ppo-aggressive"]):
        runs = [report.read_run(KEPT / f"{name}-{seed}") for seed in results(name)]
        curves.append((report.curve(runs, "success"), report.COLOURS[i], "aggressive" in name))
        legend += f'<text x="360" y="{50 + 20 * i}" fill="{report.COLOURS[i]}">{escape(METHODS[name][0])}</text>'
    svg = report.chart("Points24: success in sampled training episodes", "iteration", curves)
    svg = svg.replace('viewBox="0 0 360 240"', 'viewBox="0 0 530 240" width="760" style="background:white"')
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
    table()
    if results("kl"):
        plot()
