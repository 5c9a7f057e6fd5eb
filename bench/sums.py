"""The README's example: GRPO on SmolLM2-135M-Instruct and reasoning-gym's sums, with and without the merged teacher.

    python bench/sums.py sums     measure afresh, in about 20 CPU-minutes
    python bench/sums.py          only print the table, from bench/results/

Each model answers the 300 held-out sums, greedily. To see what format alone could explain, the untrained one also gets
room to finish, and counts as right if the answer is anywhere in its reply. A trained model begins by restating the sum,
so one more row writes that beginning for the untrained one.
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
from envs.common.files import load_lines

MODEL, SYSTEM = "HuggingFaceTB/SmolLM2-135M-Instruct", "Be brief."
TRAINING = {"iterations": 12, "episodes": 48, "group_size": 6, "lora_rank": 8, "lr": 4e-4, "reference_weight": 0.0}


@functools.cache
def task() -> dict[str, Any]:
    subprocess.run([sys.executable, ROOT / "examples/sums_data.py", data := new_folder() / "sums"], check=True)
    options = {"reward": f"{ROOT}/examples/sums_reward.py:score", "system": SYSTEM}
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


def prompted_with_the_sum() -> Result:
    """The untrained model in plain transformers, going on from a reply such as "27 + 43 ="."""
    import datasets
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    net = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    table, prompts = datasets.Dataset.from_parquet(f"{task()['data']}/test.parquet"), []
    for question in table["question"]:
        messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
        asked = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        prompts.append(asked + question.split(": ")[-1])
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    replies = net.generate(**inputs, do_sample=False, max_new_tokens=6)[:, inputs.input_ids.shape[1] :]
    numbers = [re.findall(r"-?\d+", reply) for reply in tokenizer.batch_decode(replies)]
    right = [found[:1] == [answer] for found, answer in zip(numbers, table["answer"], strict=True)]
    return {"success": round(sum(right) / len(right), 4)}


def trained(seed: int, **changes: Any) -> Result:
    import train

    out, start = new_folder(), time.process_time()
    train.main(task() | TRAINING | changes | {"model": MODEL, "seed": seed, "eval_episodes": 0, "out": str(out)})
    minutes = round((time.process_time() - start) / 60, 1)
    return tested(str(out / "agent")) | {"minutes": minutes}


def sums(seed: int) -> Rows:
    yield "untrained", partial(tested, MODEL)
    yield "untrained, 64 tokens", partial(tested, MODEL, max_new_tokens=64)
    yield "untrained, with the sum restated for it", prompted_with_the_sum
    yield "GRPO", partial(trained, seed)
    yield "GRPO with the merged teacher", partial(trained, seed, guidance="kl", placement="loss", beta=0.1)


if __name__ == "__main__":
    measure([table := Table("sums", sums, [1])], __doc__)
    table.show({"anywhere": ".1%", "tokens": ".0f", "minutes": ".1f"})
