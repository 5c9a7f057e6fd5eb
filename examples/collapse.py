"""Thought collapse and its cure, in a few minutes on one core.

    python examples/collapse.py [--seed N] [--out DIR]

Nano learns Tricks twice from one warm start: by PPO alone, and with the merged teacher. This draws
both runs, and shows what each agent then thinks in one position.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
QUICK = ["--sampler", "transformers"]  # vLLM would take longer to start than nano takes to play


def python(script: str, *flags: object, quiet: bool = False) -> None:
    command = [sys.executable, ROOT / script, *map(str, flags)]
    progress = subprocess.PIPE if quiet else None
    done = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=progress, text=True)
    if done.returncode:
        sys.exit(done.stderr or done.returncode)


def first_turn(run: Path) -> dict:
    """The first position of the run's evaluation, with its agent's reply."""
    played = run / "first-position"
    if not played.exists():
        python("rollout.py", "--model", run / "agent", "--episodes", 1, "--out", played, *QUICK, quiet=True)
    return json.loads((played / "episodes.jsonl").read_text())["rows"][0]["turns"][0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=11, help="docs/results.md has 11 to 20")
    parser.add_argument("--out", type=Path, default=Path("runs/collapse"))
    args, more = parser.parse_known_args()  # any other flags go to both runs
    alone = args.out / f"ppo-alone-seed{args.seed}"
    guided = args.out / f"merged-teacher-seed{args.seed}"
    figure = args.out / f"seed{args.seed}.png"

    both = ["--task", "tricks", "--model", "nano", "--seed", args.seed, *QUICK, *more]
    python("train.py", *both, "--guidance", "none", "--out", alone)
    python("train.py", *both, "--from", alone, "--out", guided)
    shown = ["eval_success", "eval_checks/thought_true"]
    python("report.py", alone, guided, "--metrics", *shown, "--out", figure)

    turns = {"PPO alone": first_turn(alone), "with the merged teacher": first_turn(guided)}
    for name, turn in turns.items():
        position = turn["prompt"].splitlines()[-1]
        verdict = "true" if turn["checks"]["thought_true"] else "false"
        print(f"\n{name}, given {position!r}, has a {verdict} thought:\n{turn['text']}")
    print(f"\nsuccess and true thoughts, over both runs: {figure}")
