"""The comparisons of bench/speed.py that concern shared prefixes and the LoRA merge. Most are against RELEASE."""

import dataclasses
import functools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from measure import ROOT, new_folder  # isort: skip (it puts ROOT on the path)

import peer
import torch
import transformers

from gtr_turbo import config
import merge
import model
from gtr_turbo import nano
from gtr_turbo import parallel
import report
import sft
import train
from gtr_turbo.weights import Checkpoint

RELEASE = "870993b"  # the first release, whose rows are flat
SMOLVLM, SMOLLM = "HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
Figures = Iterator[dict[str, float]]


@functools.cache
def release() -> Path:
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x"], cwd=(folder := new_folder()), input=archive, check=True)
    return folder


def output_of(*words: object) -> Any:
    """The JSON that a Python command prints last."""
    done = subprocess.run([sys.executable, *map(str, words)], stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def passes(checkout: Path, **given: Any) -> dict[str, float]:
    return output_of(ROOT / "bench" / "passes.py", checkout, json.dumps(given))


def against_release(**given: Any) -> dict[str, float]:
    now, then = passes(ROOT, **given), passes(release(), **given)
    figures = {"speed-up": then["seconds"] / now["seconds"], "our seconds": now["seconds"]}
    return figures | {
        "times fewer tokens": then["tokens"] / now["tokens"],
        "memory ratio": now["peak_mb"] / then["peak_mb"],
    }


@functools.cache
def smolvlm() -> str:
    """SmolVLM, set to read a picture as one tile."""
    given = {"task": "points24", "model": SMOLVLM, "sft_steps": 0, "processor_option": {"do_image_splitting": "false"}}
    return sft.main(given | {"out": str(new_folder())})["out"]


@functools.cache
def hollow_qwen() -> str:
    """Qwen2.5-VL's picture tokens and SmolLM2's tokenizer, on layers so thin that only the counts mean anything."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    tokenizer.add_special_tokens({"additional_special_tokens": nano.SPECIAL, "eos_token": "<|end|>"})
    pictures, videos = transformers.Qwen2VLImageProcessor(), transformers.Qwen2VLVideoProcessor()
    processor = transformers.Qwen2_5_VLProcessor(pictures, tokenizer, videos, chat_template=nano.TEMPLATE)
    thin = dict.fromkeys(nano.TEXT, 1) | {"hidden_size": 16}
    shapes = nano.make_config(processor, thin, nano.VISION)
    del shapes.gtr_turbo_recipe  # so that it gets the 7B recipe
    transformers.Qwen2_5_VLForConditionalGeneration(shapes).save_pretrained(folder := new_folder())
    processor.save_pretrained(folder)
    return str(folder)


def bench_tokens(base: str) -> Figures:
    """Tokens through the decoder by the 7B recipe, in one minibatch's worth of episodes and its four epochs."""
    while True:
        found = against_release(task="points24", model=hollow_qwen(), episodes=19, minibatches=1, lora_rank=1)
        yield {"times fewer tokens": found["times fewer tokens"]}


def bench_smolvlm(base: str) -> Figures:
    """Score, guidance and two epochs on SmolVLM-256M with LoRA of rank 128, for two episodes of Points24."""
    while True:
        yield against_release(task="points24", model=smolvlm(), episodes=2, minibatches=1, epochs=2)


def bench_nano(base: str) -> Figures:
    """The same passes on nano, whose rows share too little: on Points24, and on conversations of 40 turns."""
    given = {"model": base, "lora_rank": 4, "epochs": 2, "minibatches": 3, "placement": "advantage"}
    while True:
        cards = against_release(task="points24", episodes=64, **given)
        talk = against_release(task=f"{ROOT}/bench/peer.py:FortyTurns", episodes=9, **given)
        yield {"speed-up on Points24": cards["speed-up"], "speed-up on 40 turns": talk["speed-up"]}


def bench_growth(base: str) -> Figures:
    """Those passes with prefixes shared, in one minibatch: 80 episodes against 8. Nano gets the 7B recipe's picture."""
    given = {"task": "points24", "model": base, "lora_rank": 4, "epochs": 1, "minibatches": 1, "token_budget": 2**17}
    while True:
        few, many = (passes(ROOT, **given, task_option={"size": "300"}, episodes=count) for count in (8, 80))
        yield {"time ratio": many["seconds"] / few["seconds"], "token ratio": many["tokens"] / few["tokens"]}


def bench_smolvlm_grpo(base: str) -> Figures:
    """A GRPO step of one picture x 8 replies of 16 tokens on SmolVLM-256M with LoRA, against TRL's."""
    given = {"task": f"{ROOT}/bench/peer.py:FirstMove", "model": smolvlm(), "algo": "grpo", "sampler": "transformers"}
    sizes = {"sft_steps": 0, "eval_episodes": 0, "episodes": 8, "iterations": 1, "minibatches": 1, "max_new_tokens": 16}
    cfg = config.resolve(given | sizes)
    while True:
        train.train(dataclasses.replace(cfg, out=str(out := new_folder())))
        seconds = report.read_run(out)["lines"][1]["seconds"]
        ours = sum(seconds.values()) - seconds["save"]
        trainer = peer.trl_trainer(cfg, model.load_frozen(cfg.model, cfg).chat.banned, str(new_folder()))
        start = time.perf_counter()
        trainer.train()
        theirs = time.perf_counter() - start
        yield {"speed-up": theirs / ours, "our seconds": ours, "TRL's seconds": theirs}


def bench_lora_merge(base: str) -> Figures:
    """The LoRA merge on 8 layers of SmolLM2: two ranks against one, and iteration 20 against iteration 2."""
    while True:
        launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node"]
        one, two = (output_of(*launcher, ranks, __file__) for ranks in (1, 2))
        yield {"two ranks over one": two["afresh"] / one["afresh"], "iteration 20 over 2": one["late"] / one["early"]}


def time_merges() -> dict[str, float]:
    """On every rank: the seconds to merge 10 adapters afresh, and to add the 2nd and the 20th to kept sums."""
    cfg, folder = config.Config(lora_rank=16), tempfile.TemporaryDirectory()
    agent = model.load(SMOLLM, cfg)
    del agent.net.get_decoder().layers[8:]
    teacher = model.twin(model.make_trainable(agent, cfg), cfg)
    for param in agent.trainable().values():
        torch.nn.init.normal_(param, std=0.01)
    agent.save_adapter(Path(folder.name))
    adapter = Checkpoint(folder.name)

    def seconds(history: merge.Stored) -> float:
        parallel.barrier()
        start = time.perf_counter()
        with history.worn_by(teacher.net, teacher.dtype):
            return time.perf_counter() - start

    growing, steps = merge.Stored(cfg, [], room=2**40), []
    for _ in range(20):
        growing.checkpoints.append(adapter)
        steps.append(seconds(growing))
    return {"afresh": seconds(merge.Stored(cfg, [adapter] * 10)), "early": steps[1], "late": steps[-1]}


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    found = time_merges()
    if parallel.RANK == 0:
        print(json.dumps(found))
