"""Check the 7B path in minutes, with no download: one iteration at the paper's sizes, on random weights of that shape.

    python bench/gpu.py                 on a CUDA GPU; it needs 25 GB of temporary disk
    python bench/gpu.py --shape nano    the same code, on any machine

It plays 1,024 turns, runs one of the paper's four epochs, and merges 15 adapters, the mean over a run of 30 iterations.
It prints seconds and peak memory by stage, the log-prob gap in bf16, and the hours projected for 30,720 turns.
Those hours leave out the warm start and the evaluations.
Where vLLM can start it is the sampler, so this also checks sleep, wake and sync.
"""

import argparse
import contextlib
import dataclasses
import json
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch
import transformers

import cli
import config
import merge
import nano
import parallel
import rollout
import runs
import sampler
import train
from envs.points24 import Points24
from envs.task import Step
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
EPOCHS, ITERATIONS = 4, 30


class EightTurns(Points24):
    """Points24's prompts and pictures. Whatever the reply, an episode takes eight turns."""

    def step(self, action: str | None) -> Step:
        self.turn += 1
        return self.observe(), float(sum(self.ranks) % 3), self.turn == 8, False, {"success": False}


class Measured(train.Trainer):
    peaks: dict[str, float] = {}

    @contextlib.contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        if parallel.GPU:
            torch.cuda.reset_peak_memory_stats()
        with super().timed(stage):
            yield
        self.peaks[stage] = torch.cuda.max_memory_allocated() / 1e9 if parallel.GPU else float("nan")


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="7b")
    parser.add_argument("--token-budget", type=int, default=config.Config().token_budget)
    args = parser.parse_args()
    if args.shape != "nano" and not parallel.GPU:
        parser.error("the 7B shape needs a CUDA GPU; try --shape nano")
    sizes = (
        {"episodes": 2, "max_new_tokens": 8, "lora_rank": 8}
        if args.shape == "nano"
        else {"max_new_tokens": REPLY_TOKENS}
    )

    with tempfile.TemporaryDirectory() as out:
        cfg = config.Config(
            task=f"{__file__}:EightTurns", out=out, dtype="bfloat16", epochs=1, token_budget=args.token_budget, **sizes
        )
        run = runs.Run(Path(out), cfg)
        build(args.shape, run.base)
        trainer = Measured(run, sampler.choose(cfg), None, cfg)
        agent = trainer.agent
        shake(agent, 1e-3)  # an adapter that matters, as after some training
        history = trainer.teacher.history
        history.checkpoints = [merge.Checkpoint(run.checkpoint(agent))] * (ITERATIONS // 2 - 1)
        with trainer.teacher.at_work():  # find their trim thresholds now, as the earlier iterations would have
            pass
        history.checkpoints.append(history.checkpoints[0])  # the newest one's are found in the timing
        line = trainer.iterate(1)

        asleep = torch.cuda.mem_get_info()[0] / 1e9 if parallel.GPU else None
        few = dataclasses.replace(cfg, episodes=2, max_new_tokens=8)
        shake(agent, 0.05)
        with trainer.sampler.serving(agent):  # wake again, and load a very different adapter
            episodes = rollout.rollout(trainer.sampler, agent.chat, trainer.pool, few, 2)
        synced = review(agent, None, episodes, few)
        shake(agent, 1e-3)
        stale = review(agent, None, episodes, few)  # the gap that a failed sync would show

    seconds = trainer.seconds | {"update": trainer.seconds["update"] * EPOCHS}
    hours = sum(seconds.values()) / (line["episodes"] * line["turns"]) * 1024 * ITERATIONS / 3600
    for stage, spent in seconds.items():
        note = f"  (one epoch, times {EPOCHS})" if stage == "update" else ""
        cli.say(f"{stage:10}{spent:8.1f} s{trainer.peaks[stage]:8.1f} GB{note}")
    summary = {"shape": args.shape, "sampler": trainer.sampler.name, "projected_hours": hours, "seconds": seconds}
    summary |= {
        "logprob_gap": line["logprob_gap"],
        "gap_after_sync": synced,
        "gap_if_stale": stale,
        "free_gb_while_asleep": asleep,
    }
    print(json.dumps(summary | {"teacher_kl": line["teacher_kl"], "grad_norm": line["grad_norm"]}))
    if line["logprob_gap"] > GAP_LIMIT[torch.bfloat16] or synced > stale / 3:
        sys.exit("error: sampler and trainer disagree by more than bf16 explains")


if __name__ == "__main__":
    main()
