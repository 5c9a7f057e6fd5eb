"""The README's example: GRPO on SmolLM2-135M-Instruct and reasoning-gym's sums, with and without the merged teacher.

    python bench/sums.py sums     measure afresh, in about 20 CPU-minutes
    python bench/sums.py          only print the table, from bench/results/

Each model answers the 300 held-out sums, greedily. To see what format alone could explain, the untrained one also gets
room to finish, and counts as right if the answer is anywhere in its reply.
"""

import functools
import re
import subprocess
import sys
import time
from functools import partial
from typing import Any

from measure import ROOT, Result, Rows, Table, measure, new_folder

import envs
from envs.files import load_lines

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINING = {"iterations": 12, "episodes": 48, "group_size": 6, "lora_rank": 8, "lr": 4e-4, "reference_weight": 0.0}


@functools.cache
def task() -> dict[str, Any]:
    subprocess.run([sys.executable, ROOT / "examples/sums_data.py", data := new_folder() / "sums"], check=True)
    options = {"reward": f"{ROOT}/examples/sums_reward.py:score", "system": "Be brief."}
    return {"task": "dataset", "data": str(data), "task_option": options, "max_new_tokens": 28}


def tested(model: str, **changes: Any) -> Result:
    import rollout

    summary = rollout.main(task() | changes | {"model": model, "out": str(out := new_folder())})
    table, anywhere = envs.make("dataset", data=task()["data"]).rows.table, 0
    for episode in load_lines(out / "episodes.jsonl").values():
        numbers = re.findall(r"-?\d+", episode["rows"][0]["turns"][0]["text"])
        anywhere += table[episode["options"]["problem"]]["answer"] in numbers
    figures = {"anywhere": anywhere / summary["episodes"], "tokens": summary["reply_tokens"]}
    return {name: round(value, 4) for name, value in ({"success": summary["success"]} | figures).items()}


def trained(seed: int, **changes: Any) -> Result:
    import train

    out, start = new_folder(), time.process_time()
    train.main(task() | TRAINING | changes | {"model": MODEL, "seed": seed, "eval_episodes": 0, "out": str(out)})
    minutes = round((time.process_time() - start) / 60, 1)
    return tested(str(out / "agent")) | {"minutes": minutes}


def sums(seed: int) -> Rows:
    yield "untrained", partial(tested, MODEL)
    yield "untrained, 64 tokens", partial(tested, MODEL, max_new_tokens=64)
    yield "GRPO", partial(trained, seed)
    yield "GRPO with the merged teacher", partial(trained, seed, guidance="kl", placement="loss", beta=0.1)


if __name__ == "__main__":
    measure([table := Table("sums", sums, [1])], __doc__)
    table.show({"anywhere": ".1%", "tokens": ".0f", "minutes": ".1f"})
