"""Measure how much of a merged teacher survives each way in which a 16-bit engine could serve it.

    python bench/serving.py runs/smolvlm/numberline

It merges a LoRA run's adapters. For each way it prints the error in the deltas, and that in the log-probs of the
teacher's own replies at temperature 1. Both are shares of the teacher's difference from the base: 1 is all lost.
"""

import argparse
import dataclasses
import json
import sys
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch
from torch import Tensor

import merge
import rollout
from gtr_turbo import config, load, problems, samplers
from gtr_turbo.records import rows_of
from gtr_turbo.score import ForwardPass, Sampling

ROWS = 16


def rounded_sum(dtype: torch.dtype) -> Callable[[Tensor, Tensor], Tensor]:
    def served(base: Tensor, delta: Tensor) -> Tensor:
        base = base.bfloat16().float()  # as models are published, so only the delta can be lost
        return (base + delta).to(dtype).float() - base

    return served


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    run = parser.parse_args().run
    stored = config.Config(**config.completed(json.loads((run / "config.json").read_text())["settings"]))
    cfg = dataclasses.replace(stored, dtype="float32", temperature=1.0, episodes=4)
    ways = {
        "low-rank adapter": lambda base, delta: torch.mm(*samplers.low_rank(delta, cfg.lora_rank)),
        "sum in float16": rounded_sum(torch.float16),
        "sum in bfloat16": rounded_sum(torch.bfloat16),
    }
    teacher, pool = load.frozen_copy(load.trainable(run / "base", cfg), cfg), cfg.make_pool(train=True)
    merge.AdapterHistory(teacher, merge.Checkpoints(sorted(run.glob("checkpoints/*")), cfg)).merged()
    dealt = problems.grouped([{}] * cfg.episodes, 1, cfg.seed, "serving")
    with samplers.Transformers(teacher, cfg).serving(teacher) as sampler:
        rows = rows_of(rollout.rollout(sampler, teacher.chat, pool, dealt, cfg))[:ROWS]
    layers = {teacher.net.get_submodule(name): delta for name, delta in teacher.deltas().items()}

    def under(way: Callable[[Tensor, Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """All deltas, and all reply tokens' log-probs, if the teacher is served this way."""
        for layer, delta in layers.items():
            layer.delta = way(layer.base_layer.weight, delta)
        return torch.cat([layer.delta.flatten() for layer in layers]), ForwardPass(teacher, rows, Sampling()).logprobs()

    exact, nothing = under(lambda base, delta: delta), under(lambda base, delta: 0 * delta)
    print(json.dumps({"turns": len(rows), "delta_rms": exact[0].square().mean().sqrt().item()}))
    for name, way in ways.items():
        errors = [((a - b).norm() / (a - c).norm()).item() for a, b, c in zip(exact, under(way), nothing, strict=True)]
        print(json.dumps({"way": name, "error_in_deltas": errors[0], "error_in_logprobs": errors[1]}))


if __name__ == "__main__":
    main()
