"""Check the 7B path in minutes, with no download: one iteration at the paper's sizes, on random weights of that shape.

    python bench/gpu.py                 on a CUDA GPU; it needs 25 GB of temporary disk
    python bench/gpu.py --shape nano    the same code, on any machine

It takes a few steps of the warm start, plays 1,024 turns, runs one of the paper's four epochs, and merges 15 adapters,
the mean over a run of 30 iterations. It prints seconds and peak memory by stage, the log-prob gap, the share of turns
that rounding alone puts outside the clip, and the hours projected for a whole default run.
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

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch
import transformers

import cli
import config
import merge
import model
import nano
import parallel
import rollout
import runs
import sampler
import sft
import train
from envs.points24 import Points24
from envs.task import Step
from episodes import Row
from model import Policy
from score import GAP_LIMIT, review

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
REPLY_TOKENS = 150  # an assumption: the paper allows 256, and a random model never stops by itself
RECIPE = config.resolve({"task": "points24"}, gpu=True)  # the run that is projected
WARM_STEPS = 3


class EightTurns(Points24):
    """Points24's prompts and pictures. Whatever the reply, an episode takes eight turns."""

    def step(self, action: str | None) -> Step:
        self.turn += 1
        return self.observe(), float(sum(self.ranks) % 3), self.turn == 8, False, {"success": False}


class Measured(train.Trainer):
    peaks: dict[str, float] = {}  # in GB
    awake = False  # whether the stage in hand has woken the sampler

    @contextlib.contextmanager
    def serving(self, policy: Policy) -> Iterator[sampler.Sampler]:
        self.awake = True
        with super().serving(policy) as engine:
            yield engine

    @contextlib.contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        self.awake = False
        if parallel.GPU:
            torch.cuda.reset_peak_memory_stats()
        with super().timed(stage):
            yield
        cli.say(f"{stage} took {self.seconds[stage]:.1f} s")
        if parallel.GPU:
            self.peaks[stage] = (torch.cuda.max_memory_allocated() - (0 if self.awake else sleeping_pool())) / 1e9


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
    policy = model.load_trainable(base, dataclasses.replace(cfg, dtype="bfloat16"))
    rows = sft.demonstrations(cfg.make_pool(train=True), policy.chat, cfg)

    def lengthened(row: Row) -> Row:
        prompt = row.prompt(row.turns[0])
        prompt.reply(row.ids[-1:] * cfg.max_new_tokens)
        return prompt

    sft.fit(policy, map(lengthened, rows), dataclasses.replace(cfg, sft_steps=1))  # the first step chooses kernels
    start = time.perf_counter()
    sft.fit(policy, map(lengthened, rows), dataclasses.replace(cfg, sft_steps=WARM_STEPS))
    return (time.perf_counter() - start) / WARM_STEPS


def give_history(trainer: Measured) -> None:
    """Give the agent an adapter that matters, and the teacher as many checkpoints as it has half-way through a run."""
    shake(trainer.agent, 1e-3)
    history = trainer.teacher.history
    history.checkpoints = [merge.Checkpoint(trainer.run.checkpoint(trainer.agent))] * (RECIPE.iterations // 2 - 1)
    with trainer.teacher.at_work():  # find their trim thresholds now, as the earlier iterations would have
        pass
    history.checkpoints.append(history.checkpoints[0])  # the newest one's are found in the timing


def sync_gaps(trainer: Measured) -> tuple[float, float]:
    """The log-prob gap after the sampler has loaded a very different adapter, and the gap if that had failed."""
    agent, few = trainer.agent, dataclasses.replace(trainer.cfg, episodes=2, max_new_tokens=8)
    shake(agent, 0.05)
    with trainer.sampler.serving(agent):
        episodes = rollout.rollout(trainer.sampler, agent.chat, trainer.pool, few, 2)
    synced = review(agent, None, episodes, few)
    shake(agent, 1e-3)
    return synced, review(agent, None, episodes, few)


def projected_hours(seconds: dict[str, float]) -> float:
    """A default run on one GPU, from the seconds of an iteration's stages and of what happens less often."""
    iteration = sum(seconds[stage] for stage in ("rollout", "score", "guidance", "update", "merge"))
    saves = 1 + min(RECIPE.iterations, RECIPE.iterations * iteration / (60 * RECIPE.save_minutes))
    evaluation = seconds["rollout"] * RECIPE.eval_episodes / RECIPE.episodes  # if its episodes are no longer
    evaluations = RECIPE.iterations // RECIPE.eval_every * (2 * evaluation + seconds["serve_teacher"]) + evaluation
    warm_start = RECIPE.sft_steps * seconds["sft_step"]
    return (warm_start + RECIPE.iterations * iteration + saves * seconds["save"] + evaluations) / 3600


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="7b")
    parser.add_argument("--token-budget", type=int, default=RECIPE.token_budget)
    parser.add_argument("--dtype", choices=config.DTYPES, default="float16")
    args = parser.parse_args()
    if args.shape != "nano" and not parallel.GPU:
        parser.error("the 7B shape needs a CUDA GPU; try --shape nano")
    sizes = {"episodes": 128, "max_new_tokens": REPLY_TOKENS, "token_budget": args.token_budget}
    if args.shape == "nano":
        sizes |= {"episodes": 2, "max_new_tokens": 8, "lora_rank": 8, "sft_batch": 2}

    with tempfile.TemporaryDirectory() as out:
        cfg = dataclasses.replace(RECIPE, out=out, dtype=args.dtype, epochs=1, **sizes)
        run = runs.Run(Path(out), cfg)
        build(args.shape, run.base)
        sft_step = warm_start_seconds(run.base, cfg)
        gc.collect()  # its model must leave the GPU before vLLM measures the room

        cfg.task = f"{__file__}:EightTurns"
        trainer = Measured(run, sampler.choose(cfg, lora=True), None, cfg)
        give_history(trainer)
        line = trainer.iterate(1)
        trainer.save()
        with trainer.timed("serve_teacher"), trainer.teacher.at_work() as teacher, trainer.serving(teacher) as engine:
            serving_error = engine.error
        asleep = torch.cuda.mem_get_info()[0] / 1e9 if parallel.GPU else None
        synced, stale = sync_gaps(trainer)
        trainer.sampler.close()

    seconds = trainer.seconds | {"update": trainer.seconds["update"] * RECIPE.epochs, "sft_step": sft_step}
    for stage, spent in seconds.items():
        peak = f"{trainer.peaks[stage]:8.1f} GB" if stage in trainer.peaks else ""
        note = f"  (one epoch, times {RECIPE.epochs})" if stage == "update" else ""
        cli.say(f"{stage:14}{spent:8.1f} s{peak}{note}")
    summary = {"shape": args.shape, "sampler": trainer.sampler.name, "projected_hours": projected_hours(seconds)}
    summary |= {"seconds": seconds, "peak_gb": trainer.peaks, "free_gb_while_asleep": asleep}
    summary |= {"gap_after_sync": synced, "gap_if_stale": stale, "teacher_serving_error": serving_error}
    logged = ("logprob_gap", "rounding_clip_fraction", "overflows", "teacher_kl", "grad_norm")
    print(json.dumps(summary | {name: line.get(name) for name in logged}))
    if line["logprob_gap"] > GAP_LIMIT[trainer.agent.dtype] or synced > stale / 3:
        sys.exit("error: sampler and trainer disagree by more than rounding explains")


if __name__ == "__main__":
    main()
