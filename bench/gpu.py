"""Check the 7B path in minutes, with no download: one iteration at the paper's sizes, on random weights of that shape.

    python bench/gpu.py                 on a CUDA GPU; it needs 25 GB of temporary disk
    python bench/gpu.py --shape nano    the same code, on any machine

It takes a few steps of the warm start, plays 1,024 turns, runs one of the paper's four epochs, and merges 15 adapters,
the mean over a run of 30 iterations. Then it scores, guides and updates again on flat rows, which share no prefix.
It prints seconds and peak memory by stage, the update's speed, the log-prob gap, the share of turns that rounding
alone puts outside the clip, and the hours projected for a whole default run.
Where vLLM can start it is the sampler, so this also checks sleep, wake and sync.
"""

import argparse
import contextlib
import dataclasses
import gc
import json
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import numpy as np
import torch
import transformers

import guidance
import merge
import ppo
import rollout
import sft
import train
from envs.common.task import Step
from envs.points24 import Points24
from gtr_turbo import config, deals, load, nano, parallel, runs, samplers, settings
from gtr_turbo.console import say
from gtr_turbo.learner import rate
from gtr_turbo.policy import Policy
from gtr_turbo.records import Episode, Row, rows_of, turns_of
from gtr_turbo.score import GAP_LIMIT, score_rollouts

VISION = {"hidden_size": 1280, "intermediate_size": 3420, "depth": 32, "num_heads": 16}
KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
SHAPES = {
    "7b": (dict(zip(KEYS, (28, 3584, 18944, 28, 4, 152064), strict=True)), VISION),
    "nano": (nano.TEXT, nano.VISION),
}
REPLY_TOKENS = 50  # about what the warm start teaches. A random model never stops by itself
RECIPE = settings.resolve("sft", {"task": "points24"}, gpu=True)  # as train.py's, but that no stored run counts
EPISODES, WARM_STEPS = 128, 3


class EightTurns(Points24):
    """Points24's prompts and pictures. Whatever the reply, an episode takes eight turns."""

    def step(self, action: str | None) -> Step:
        self.formula.append("1+2*3-4="[self.turn])
        self.turn += 1
        return self.observe(), float(sum(self.ranks) % 3), self.turn == 8, False, {"success": False}


class Measured(runs.Run):
    """A run that also measures each stage's memory and tokens, and holds on to its episodes."""

    peaks: dict[str, float] = {}  # in GB, by stage
    tokens: dict[str, int] = {}  # through the decoder, by stage
    stage = prefix = ""  # the stage in hand, and what comes before each stage's name

    def count(self, layer: torch.nn.Module, inputs: tuple[torch.Tensor]) -> None:
        self.tokens[self.stage] = self.tokens.get(self.stage, 0) + inputs[0].numel()

    def keep(self, episodes: list[Episode], targets: list[Row]) -> None:
        self.episodes = episodes
        super().keep(episodes, targets)

    @contextlib.contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        outer = self.stage
        self.stage = stage = self.prefix + stage
        if parallel.GPU:
            torch.cuda.reset_peak_memory_stats()
        with super().timed(stage):
            yield
        say(f"{stage} took {self.seconds[stage]:.1f} s")
        if parallel.GPU:
            asleep = 0 if stage in ("rollout", "serve_teacher") else sleeping_pool()
            peak = (torch.cuda.max_memory_allocated() - asleep) / 1e9
            self.peaks[stage] = max(peak, self.peaks.get(stage, 0))
        self.stage = outer


def again_on_flat_rows(trainer: train.Trainer, run: Measured) -> tuple[float, float]:
    """Repeat the iteration's passes with no prefix shared, and let the sampler serve the teacher.

    Returns the largest change that flat rows make to a log-prob, and the share of the teacher's delta that was lost.
    """
    agent, episodes, cfg = trainer.agent, run.episodes, dataclasses.replace(trainer.cfg, whole_episodes=False)
    score_rollouts(agent, None, episodes[:16], cfg)  # the agent has moved
    shared = [turn.logprobs for turn in turns_of(rows_of(episodes[:16]))]

    run.prefix = "flat "
    agent.shares_prefixes = trainer.teacher.policy.shares_prefixes = False
    agent.features.clear()
    with run.timed("score"):
        score_rollouts(agent, trainer.learner.value_head, episodes, cfg)
    flat = [turn.logprobs for turn in turns_of(rows_of(episodes[:16]))]
    with trainer.teacher.ready() as teacher:
        with run.timed("guidance"):
            guidance.kl_guidance(agent, teacher, episodes, cfg)
        run.prefix = ""
        with run.timed("serve_teacher"), trainer.sampler.serving(teacher) as sampler:
            serving_error = sampler.error
    with run.timed("flat update"):
        ppo.update(trainer.learner, episodes, [], cfg, rate(cfg, 2))
    return float(np.abs(np.concatenate(shared) - np.concatenate(flat)).max()), serving_error


def sleeping_pool() -> int:
    """The bytes of vLLM's weights and cache. Torch counts them as allocated even while the engine sleeps."""
    allocator = sys.modules.get("vllm.device_allocator.cumem")
    pool = allocator and allocator.CuMemAllocator.instance
    return pool.get_current_usage() if pool else 0


def build(shape: str, folder: Path) -> None:
    text, vision = SHAPES[shape]
    words = sorted(set(re.findall(r" ?[A-Za-z]+", Points24().rules)))  # a token a word, about as Qwen's tokenizer has
    processor = nano.make_processor(words, fillers=max(0, text.get("vocab_size", 0) - 800))
    with parallel.DEVICE:
        shapes = nano.make_config(processor, text, vision)
        transformers.AutoModelForImageTextToText.from_config(shapes, dtype=torch.bfloat16).save_pretrained(folder)
    processor.save_pretrained(folder)
    torch.cuda.empty_cache()


def shake(agent: Policy, scale: float) -> None:
    for name, param in agent.trainable().items():
        if "lora_B" in name:
            torch.nn.init.normal_(param, std=scale)


def warm_start_seconds(base: Path, cfg: config.Config) -> float:
    """The time of one step of the warm start, on replies as long as the rollout's."""
    policy = load.trainable(base, dataclasses.replace(cfg, dtype="bfloat16"))
    rows = sft.demonstrations(cfg.make_pool(train=True), policy.chat, cfg)

    def lengthened(row: Row) -> Row:
        prompt = row.prompt(row.turns[0])
        prompt.reply(row.ids[-1:] * cfg.max_new_tokens)
        return prompt

    sft.fit(policy, map(lengthened, rows), dataclasses.replace(cfg, sft_steps=1))  # the first step chooses kernels
    start = time.perf_counter()
    sft.fit(policy, map(lengthened, rows), dataclasses.replace(cfg, sft_steps=WARM_STEPS))
    return (time.perf_counter() - start) / WARM_STEPS


def give_history(trainer: train.Trainer) -> None:
    """Give the agent an adapter that matters, and the teacher as many checkpoints as it has half-way through a run."""
    shake(trainer.agent, 1e-3)
    history, checkpoint = trainer.teacher.history, trainer.run.checkpoint()
    assert isinstance(history, merge.Stored)
    for _ in range(RECIPE.iterations // 2 - 1):
        history.add(checkpoint)
    with trainer.teacher.ready():  # find their trim thresholds now, as the earlier iterations would have
        pass
    trainer.run.seconds.clear()
    history.add(checkpoint)  # the newest one's are found in the timing


def sync_gaps(trainer: train.Trainer) -> tuple[float, float]:
    """The log-prob gap after the sampler has loaded a very different adapter, and the gap if that had failed."""
    agent, few = trainer.agent, dataclasses.replace(trainer.cfg, episodes=2, max_new_tokens=8)
    shake(agent, 0.05)
    with trainer.sampler.serving(agent) as sampler:
        dealt = deals.for_training(trainer.pool.rules, few, 2)
        episodes = rollout.rollout(sampler, agent.chat, trainer.pool, dealt, few)
    synced = score_rollouts(agent, None, episodes, few)
    shake(agent, 1e-3)
    return synced, score_rollouts(agent, None, episodes, few)


def matmul_flops(dtype: torch.dtype) -> float:
    """What this device reaches on one large product."""
    side = 8192 if parallel.GPU else 64
    square = torch.randn(side, side, dtype=dtype, device=parallel.DEVICE)
    seconds = []
    for _ in range(10):
        start = time.perf_counter()
        (square @ square)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * side**3 / min(seconds)


def update_flops(agent: Policy) -> int:
    """For one token, in the decoder: a frozen weight takes 4, forward and backward, and a trained one 6."""
    return sum((6 if p.requires_grad else 4) * p.numel() for p in agent.net.get_decoder().layers.parameters())


def projected_hours(seconds: dict[str, float], gpus: int) -> float:
    """A default run, from the seconds of an iteration's stages and of what happens less often.

    On several GPUs it is an estimate: passes and merge divide evenly, and sampling and saving take as long as on one.
    """
    passes = seconds["score"] + seconds["guidance"] + RECIPE.epochs * seconds["update"]
    iteration = seconds["rollout"] + (passes + seconds["merge"]) / gpus
    saves = 1 + min(RECIPE.iterations, RECIPE.iterations * iteration / (60 * RECIPE.save_minutes))
    evaluation = seconds["rollout"] * RECIPE.eval_episodes / EPISODES  # if its episodes are no longer
    both = 2 * evaluation + seconds["merge"] / gpus + seconds["serve_teacher"]  # the agent's and the teacher's
    evaluations = RECIPE.iterations // RECIPE.eval_every * both + evaluation
    warm_start = RECIPE.sft_steps * seconds["sft_step"] / gpus
    return (warm_start + RECIPE.iterations * iteration + saves * seconds["save"] + evaluations) / 3600


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="7b")
    parser.add_argument("--token-budget", type=int, default=RECIPE.token_budget)
    parser.add_argument("--dtype", choices=config.DTYPES, default="float16")
    parser.add_argument("--reply-tokens", type=int, default=REPLY_TOKENS)
    args = parser.parse_args()
    if args.shape != "nano" and not parallel.GPU:
        parser.error("the 7B shape needs a CUDA GPU; try --shape nano")
    sizes = {"episodes": EPISODES, "max_new_tokens": args.reply_tokens, "token_budget": args.token_budget}
    if args.shape == "nano":
        sizes |= {"episodes": 1, "max_new_tokens": 4, "lora_rank": 8, "sft_batch": 2}

    with tempfile.TemporaryDirectory() as out:
        cfg = dataclasses.replace(RECIPE, out=out, dtype=args.dtype, epochs=1, **sizes)
        run = Measured(Path(out), cfg)
        build(args.shape, run.base)
        sft_step = warm_start_seconds(run.base, cfg)
        say(f"a step of the warm start took {sft_step:.2f} s")
        gc.collect()  # its model must leave the GPU before vLLM measures the room
        torch.cuda.empty_cache()

        cfg.task = f"{__file__}:EightTurns"
        trainer = train.Trainer(run, samplers.choose(cfg, lora=True), None, cfg)
        give_history(trainer)
        for policy in (trainer.agent, trainer.teacher.policy):
            policy.net.get_input_embeddings().register_forward_pre_hook(run.count)
        line = trainer.iterate(1)
        run.save()
        flat_gap, serving_error = again_on_flat_rows(trainer, run)
        asleep = torch.cuda.mem_get_info()[0] / 1e9 if parallel.GPU else None
        synced, stale = sync_gaps(trainer)
        trainer.sampler.close()

    seconds, peak_flops = run.seconds | {"sft_step": sft_step}, matmul_flops(trainer.agent.dtype)
    summary: dict[str, Any] = {"shape": args.shape, "sampler": trainer.sampler.name, "matmul_tflops": peak_flops / 1e12}
    summary["device"] = torch.cuda.get_device_name() if parallel.GPU else "cpu"
    for name, prefix in (("shared", ""), ("flat", "flat ")):
        its = seconds | {stage: seconds[prefix + stage] for stage in ("score", "guidance", "update")}
        speed = run.tokens[prefix + "update"] / its["update"]
        summary[name] = {
            "tokens": sum(run.tokens[prefix + stage] for stage in ("score", "guidance", "update")),
            "update_tokens_a_second": speed,
            "update_share_of_matmul": speed * update_flops(trainer.agent) / peak_flops,
            "projected_hours": {gpus: projected_hours(its, gpus) for gpus in (1, 8)},
        }
    summary |= {"seconds": seconds, "peak_gb": run.peaks, "free_gb_while_asleep": asleep, "gap_to_flat": flat_gap}
    summary |= {"gap_after_sync": synced, "gap_if_stale": stale, "teacher_serving_error": serving_error}
    logged = ("logprob_gap", "rounding_clip_fraction", "overflows", "teacher_kl", "grad_norm")
    print(json.dumps(summary | {name: line.get(name) for name in logged}))
    if max(line["logprob_gap"], flat_gap) > GAP_LIMIT[trainer.agent.dtype] or synced > stale / 3:
        sys.exit("error: sampler and trainer, or flat and shared rows, disagree by more than rounding explains")


if __name__ == "__main__":
    main()
