"""Measure what rounding does to PPO's clip and to K, in each precision, on a pretrained model.

    python bench/rounding.py HuggingFaceTB/SmolLM2-135M-Instruct
    python bench/rounding.py HuggingFaceTB/SmolVLM-256M-Instruct

The model plays Points24 by the 7B recipe (LoRA of rank 128, temperature 0.2), and takes one iteration's 32 optimiser
steps in fp32. It then plays again, and each precision scores those turns. On a CPU, where 16-bit matmuls are very slow,
their inputs and outputs are rounded to 16 bits and they are multiplied in fp32, which is how a GPU accumulates them.
"""

import argparse
import contextlib
import dataclasses
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import guidance
import merge
import ppo
import rollout
import sft
from envs.common.task import Span, Step
from envs.points24 import Points24
from gtr_turbo import config, load, parallel, problems, samplers, settings
from gtr_turbo.config import Config
from gtr_turbo.learner import Learner
from gtr_turbo.policy import Policy
from gtr_turbo.records import Episode, mean, rows_of, turns_of
from gtr_turbo.score import score_rollouts
from gtr_turbo.weights import Checkpoint


class FourTurns(Points24):
    """Points24's prompts and pictures, for a model that cannot play yet: the expert moves, and all is thought."""

    def step(self, action: str | None) -> Step:
        super().step(json.loads(self.demonstrate())["action"].replace("=", "("))
        return self.observe(), float(sum(self.ranks) % 3), self.turn == 4, False, {"success": False}

    def parse(self, reply: str) -> tuple[str | None, Span]:
        return "=", (0, len(reply))


class MultiplyInFp32(TorchDispatchMode):
    SLOW = ("mm", "addmm", "bmm", "convolution", "_scaled_dot_product_flash_attention_for_cpu")

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if op.overloadpacket.__name__ not in self.SLOW or args[0].dtype == torch.float32:
            return op(*args, **kwargs or {})
        wide_args, wide_kwargs = tree_map_only(torch.Tensor, torch.Tensor.float, (args, kwargs or {}))
        result = op(*wide_args, **wide_kwargs)
        return (result[0].to(args[0].dtype), *result[1:]) if isinstance(result, tuple) else result.to(args[0].dtype)


def play(agent: Policy, cfg: Config, iteration: int) -> list[Episode]:
    pool = cfg.make_pool(train=True)
    with samplers.Transformers(agent, cfg).serving(agent) as sampler:
        return rollout.rollout(sampler, agent.chat, pool, problems.for_training(pool.rules, cfg, iteration), cfg)


def one_iteration(cfg: Config, folder: Path) -> list[Episode]:
    """Write base/ and agent/, which is one update on from it. Returns new episodes of that agent."""
    sft.warm_start(cfg, folder / "base")
    learner = Learner(load.trainable(folder / "base", cfg), cfg)
    played = play(learner.agent, cfg, 1)
    score_rollouts(learner.agent, learner.value_head, played, cfg)
    ppo.update(learner, played, [], cfg)
    learner.agent.save(folder / "agent")
    return play(learner.agent, cfg, 2)


def measure(cfg: Config, folder: Path, episodes: list[Episode]) -> dict[str, float]:
    agent = load.trainable(folder / "agent", cfg)
    teacher = load.frozen_copy(agent, cfg)
    score_rollouts(agent, None, episodes, cfg)
    found = {"outside_clip": ppo.advantages(Learner(agent, cfg), episodes, cfg).get("rounding_clip_fraction", 0)}
    found["k_to_base"] = guidance.kl_guidance(agent, teacher, episodes, cfg)
    itself = merge.Checkpoints([folder / "agent"], dataclasses.replace(cfg, density=1.0))
    merge.AdapterHistory(teacher, itself).merged()  # the same function as the agent, so the true K is 0
    found["k_floor"] = guidance.kl_guidance(agent, teacher, episodes, cfg)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--episodes", type=int, default=16, help="of four turns each")
    parser.add_argument("--max-new-tokens", type=int, default=96)
    parser.add_argument("--seed", type=int, default=0)
    given = vars(parser.parse_args())
    given |= {"task": f"{__file__}:FourTurns", "sft_steps": 0, "epochs": 1, "minibatches": 32, "token_budget": 2048}
    cfg = settings.resolve("sft", given | {"dtype": "float32"})
    if "vision_config" in (Checkpoint(cfg.model).folder / "config.json").read_text():
        cfg.processor_option = {"do_image_splitting": "false"}
    else:
        cfg.task_option = {"text": "true"}

    with tempfile.TemporaryDirectory() as scratch:
        episodes = one_iteration(cfg, Path(scratch))
        turns = turns_of(rows_of(episodes))
        print(json.dumps({"model": cfg.model, "turns": len(turns), "reply_tokens": mean(t.tokens for t in turns)}))
        for dtype in config.DTYPES:
            with contextlib.nullcontext() if parallel.GPU else MultiplyInFp32():
                found = measure(dataclasses.replace(cfg, dtype=dtype), Path(scratch), episodes)
            print(json.dumps({"dtype": dtype, **found}), flush=True)


if __name__ == "__main__":
    main()
