"""The comparisons of bench/speed.py that concern shared prefixes and the LoRA merge."""

import dataclasses
import functools
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import peer
import torch
import transformers

import guidance
import merge
import ppo
import sft
import train
from envs.common import validation
from gtr_turbo import config, experiments, load, nano, parallel, settings
from gtr_turbo.chat import Chat
from gtr_turbo.learner import Learner
from gtr_turbo.records import Episode, rows_of, turns_of
from gtr_turbo.score import ForwardPass, Sampling, micro_batches, score_rollouts

SCRATCH = tempfile.TemporaryDirectory()
SMOLVLM, SMOLLM = "HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
Figures = Iterator[dict[str, float]]


def new_folder() -> Path:
    return Path(tempfile.mkdtemp(dir=SCRATCH.name))


def output_of(*words: object) -> Any:
    """The JSON that a Python command prints last."""
    done = subprocess.run([sys.executable, *map(str, words)], stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def expert_episodes(chat: Chat, cfg: config.Config) -> list[Episode]:
    """With random rewards. Hands that have no solution, and end at once, are left out."""
    task, episodes, rng = cfg.make_env(train=True), list[Episode](), random.Random(0)
    while len(episodes) < cfg.episodes:
        turns, _ = validation.expert_episode(task, rng.randrange(2**30), {})
        rows = sft.encoded(task, chat, turns, cfg)
        for turn in turns_of(rows):
            turn.thought, turn.action, turn.reward = (0, turn.tokens * 3 // 4), "any", rng.random()
            turn.sampled = [0.0] * turn.tokens
        if len(turns) > 1:
            episodes.append(Episode(len(episodes), len(episodes), 0, 0, rows))
    return episodes


def passes(**given: Any) -> tuple[float, int]:
    """The seconds and the decoder's tokens of score, guidance and update, on Points24 with LoRA."""
    cfg = settings.resolve("sft", {"task": "points24", "minibatches": 1} | given)
    agent, tokens = load.trainable(cfg.model, cfg), []
    learner, teacher = Learner(agent, cfg), load.frozen_copy(agent, cfg)
    learner.teacher, episodes = teacher, expert_episodes(agent.chat, cfg)
    agent.save(adapter := new_folder() / "adapter")
    merge.AdapterHistory(teacher, merge.Checkpoints([adapter], cfg)).merged()
    for policy in (agent, teacher):
        policy.net.get_input_embeddings().register_forward_pre_hook(lambda _, ids: tokens.append(ids[0].numel()))

    start = time.process_time()
    score_rollouts(agent, learner.value_head, episodes, cfg)
    guidance.kl_guidance(agent, teacher, episodes, cfg)
    ppo.update(learner, episodes, [], cfg)
    return time.process_time() - start, sum(tokens)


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
    """Tokens through the decoder by the 7B recipe, in a pass over one minibatch: shared prefixes against flat rows."""
    cfg = settings.resolve("sft", {"task": "points24", "model": hollow_qwen(), "episodes": 19})
    policy = load.frozen(cfg.model, cfg)
    rows, tokens = rows_of(expert_episodes(policy.chat, cfg)), []
    policy.net.get_input_embeddings().register_forward_pre_hook(lambda _, ids: tokens.append(ids[0].numel()))

    def count(shared: bool) -> int:
        policy.shares_prefixes = shared
        tokens.clear()
        for batch, _ in micro_batches(rows, cfg.token_budget, policy):
            ForwardPass(policy, batch, Sampling())
        return sum(tokens)

    while True:
        yield {"times fewer tokens": count(shared=False) / count(shared=True)}


def bench_growth(base: str) -> Figures:
    """Score, guidance and an epoch with prefixes shared: 80 episodes against 8. Nano gets the 7B recipe's picture."""
    given = {"model": base, "task_option": {"size": "300"}, "lora_rank": 4, "epochs": 1, "token_budget": 2**17}
    while True:
        (few_seconds, few_tokens), (seconds, tokens) = (passes(**given, episodes=count) for count in (8, 80))
        yield {"time ratio": seconds / few_seconds, "token ratio": tokens / few_tokens}


def bench_smolvlm_grpo(base: str) -> Figures:
    """A GRPO step of one picture x 8 replies of 16 tokens on SmolVLM-256M with LoRA, against TRL's."""
    given = {"task": f"{ROOT}/bench/peer.py:FirstMove", "model": smolvlm(), "algo": "grpo", "sampler": "transformers"}
    sizes = {"sft_steps": 0, "eval_episodes": 0, "episodes": 8, "iterations": 1, "minibatches": 1, "max_new_tokens": 16}
    cfg = settings.resolve("sft", given | sizes)
    while True:
        train.train(dataclasses.replace(cfg, out=str(out := new_folder())))
        line = experiments.read(out).lines[1]
        ours = 60 * line["minutes"] - line["seconds/save"]
        trainer = peer.trl_trainer(cfg, load.frozen(cfg.model, cfg).chat.banned, str(new_folder()))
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
    agent = load.from_files(SMOLLM, cfg)
    del agent.net.get_decoder().layers[8:]
    teacher = load.frozen_copy(load.make_trainable(agent, cfg), cfg)
    for param in agent.trainable().values():
        torch.nn.init.normal_(param, std=0.01)
    agent.save_adapter(adapter := Path(folder.name))

    def seconds(checkpoints: merge.Checkpoints) -> float:
        parallel.barrier()
        start = time.perf_counter()
        history = merge.AdapterHistory(teacher, checkpoints)
        history.free()
        history.merged()
        return time.perf_counter() - start

    growing, steps = merge.Checkpoints([], cfg, room=2**40), []
    for _ in range(20):
        growing.files.append(merge.Checkpoint(adapter))
        steps.append(seconds(growing))
    return {"afresh": seconds(merge.Checkpoints([adapter] * 10, cfg)), "early": steps[1], "late": steps[-1]}


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    found = time_merges()
    if parallel.RANK == 0:
        print(json.dumps(found))
