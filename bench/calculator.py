"""Does RL teach a pretrained model to use a tool? SmolLM2-135M-Instruct, on the sums of examples/calculator.py.

    python bench/calculator.py calculator     measure afresh, in about 45 CPU-minutes
    python bench/calculator.py                only print the table, from bench/results/

A warm start of a few steps on traces comes first, and GRPO goes on from it. Each model then answers held-out sums,
greedily. Seed 2 has the longest warm start that still failed on most of 12 training problems.
"""

import functools
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

from measure import ROOT, Result, Rows, Table, measure, new_folder

MODEL, OPTIONS = "HuggingFaceTB/SmolLM2-135M-Instruct", {"system": "Answer in \\boxed{}."}
TOOL = {"tools": f"{ROOT}/examples/calculator.py:calculate", "turns": "2"}
WARM_START = {"sft_batch": 2, "sft_lr": 1.3e-3, "lora_rank": 8}
LENGTHS = {1: {"sft_steps": 6, "iterations": 8}, 2: {"sft_steps": 4, "iterations": 14}}  # by seed
TRAINING = {"episodes": 24, "group_size": 6, "lr": 1.5e-4, "temperature": 0.7, "reference_weight": 0.0}
PROBLEMS = 100


@functools.cache
def data() -> Path:
    subprocess.run([sys.executable, ROOT / "examples/calculator.py", folder := new_folder() / "data"], check=True)
    return folder


def task(seed: int, tool: dict[str, str]) -> dict[str, Any]:
    given = {"task": "dataset", "data": str(data() / "problems.jsonl"), "task_option": OPTIONS | tool}
    return given | {"seed": seed, "max_new_tokens": 56, "sampler": "transformers"}


@functools.cache
def run(seed: int) -> tuple[Path, float]:
    import train

    out, start = new_folder(), time.process_time()
    given = {"model": MODEL, "demos": str(data() / "traces.jsonl"), "eval_episodes": 0, "out": str(out)}
    train.main(task(seed, TOOL) | WARM_START | TRAINING | LENGTHS[seed] | given)
    return out, round((time.process_time() - start) / 60, 1)


def tested(seed: int, stage: str, tool: dict[str, str]) -> Result:
    """The run's folder tells which of the problems are held out."""
    import rollout

    folder, minutes = run(seed)
    given = task(seed, {"tools": ""} | tool) | {"episodes": PROBLEMS, "temperature": 0.0}
    summary = rollout.main(given | {"model": str(folder / stage), "out": str(new_folder())})
    figures = {name: round(summary.get(name, 0), 4) for name in ("success", "tool_calls", "tool_failures")}
    return figures | ({"minutes": minutes} if stage == "agent" and tool else {})


def calculator(seed: int) -> Rows:
    yield "warm start", partial(tested, seed, "base", TOOL)
    yield "after GRPO", partial(tested, seed, "agent", TOOL)
    yield "after GRPO, with the tool taken away", partial(tested, seed, "agent", {})


if __name__ == "__main__":
    measure([table := Table("calculator", calculator, list(LENGTHS))], __doc__)
    table.show({"tool_calls": ".2f", "tool_failures": ".2f", "minutes": ".1f"})
