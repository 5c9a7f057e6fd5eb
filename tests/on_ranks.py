"""Run by test_parallel.py, on one rank and on two. It saves what must not depend on their number."""

import itertools
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
from helpers import LEVER, ROOT, nudge, play, rows_that_share, settings, stage

import ppo
import sft
from gtr_turbo import load, parallel, samplers, weights
from gtr_turbo.learner import Learner
from gtr_turbo.records import rows_of
from gtr_turbo.score import cross_entropy, score_rollouts


def gradient(base, shard, count, sent_as=torch.float32):
    cfg = settings(base, shard=shard, freeze_vision=False, detach_value=False, token_budget=60, grad_clip=0.5)
    learner = Learner(load.trainable(base, cfg), cfg)
    assert learner.agent.sharded == (shard and parallel.WORLD > 1)
    episodes = play(nudge(load.trainable(base, settings(base)), 0.005), cfg)
    score_rollouts(learner.agent, learner.value_head, episodes, cfg)
    ppo.ppo_advantages(episodes, cfg)
    rows = rows_of(episodes)
    if count:  # so few that one rank has no picture, or no row at all
        rows = [next(r for r in rows if r.pictures), next(r for r in rows if not r.pictures)][:count]
    ppo.backward(learner, rows, rows[:3], cfg)
    parallel.step(learner.optimiser, cfg.grad_clip, sent_as)
    return {name: 10 * t for name, t in learner.state().items() if name.endswith("exp_avg")}  # Adam keeps a tenth of it


def shared_gradient(base, lora_rank):
    """One rank runs flat rows, as the oracle. Two share prefixes, with an adapter or sharded."""
    cfg = settings(base, lora_rank=lora_rank, shard=True, share_prefixes=parallel.WORLD > 1)
    agent = load.trainable(base, cfg)
    for part in cross_entropy(agent, rows_that_share(agent.chat), budget=500):
        part.backward()
    optimiser = torch.optim.AdamW(parallel.param_groups(agent.trainable().values()))
    parallel.step(optimiser, 1e9, torch.float32)
    return {name: 10 * optimiser.state[param]["exp_avg"] for name, param in agent.trainable().items()}


def whole_gradients_held(base):
    """The most whole fp32 gradients of layers that FSDP2 holds at once in a backward pass, waiting to be reduced."""
    cfg = settings(base, shard=True)
    agent, held = load.trainable(base, cfg), []
    layers = agent.net.get_decoder().layers

    def count(gradient):
        contexts = {layer._get_fsdp_state()._comm_ctx for layer in layers}
        held.append(sum(len(context.reduce_scatter_states) for context in contexts))

    agent.net.get_input_embeddings().weight.register_hook(count)  # the embeddings' turn comes after all the layers'
    rows = rows_of(play(load.frozen(base, cfg), cfg))
    next(cross_entropy(agent, rows, cfg.token_budget)).backward()
    return max(held)


def round_by_batch(layer):
    """As a GPU's kernels do, and a CPU's at times, give a 16-bit layer errors that depend on the batch's size."""

    def with_errors(layer, inputs, out):
        noise = torch.randn(out.shape, generator=torch.Generator().manual_seed(out.numel()))
        return out * (1 + 2**-7 * noise).to(out)

    layer.register_forward_hook(with_errors)


def outside_the_clip(base, dtype):
    """The fraction of ratios outside a narrow clip, in each step of an update that moves nothing."""
    cfg = settings(base, dtype=dtype, lora_rank=4, lr=0.0, epochs=1, minibatches=2, clip=1e-5, episodes=16)
    learner = Learner(load.trainable(base, cfg), cfg)
    round_by_batch(learner.agent.body.visual.merger)
    round_by_batch(learner.agent.net.get_decoder().layers[0].mlp)
    episodes = play(learner.agent, cfg)
    score_rollouts(learner.agent, learner.value_head, episodes, cfg)
    learner.finish = lambda steps: {"outside": [step["clip_fraction"] for step in steps]}
    return ppo.update(learner, episodes, [], cfg)["outside"]


def rows_encoded(base):
    """How many prompts this rank encodes for the first 128 rows of the warm start."""
    cfg = settings(base)
    chat = load.from_files(base, cfg).chat
    with mock.patch.object(chat, "encode_prompt", wraps=chat.encode_prompt) as encode:
        list(itertools.islice(sft.demonstrations(cfg.make_pool(train=True), chat, cfg, Counter()), 128))
    return encode.call_count


def served_teacher():
    generator = torch.Generator().manual_seed(0)
    factors, error = samplers.low_rank({name: torch.randn(12, 10, generator=generator) for name in "abc"}, 4)
    return {name: b @ a for name, (a, b) in factors.items()} | {"error": torch.tensor(error)}


def work(base, out):
    with parallel.atomic(out / "gradient-served") as folder:
        weights.write_shards(served_teacher().items(), folder)
    with parallel.atomic(out / "bfloat16") as folder:
        weights.write_shards(gradient(base, False, 0, torch.bfloat16).items(), folder)
    for shard in (False, True):
        for count in (0, 1, 2):
            with parallel.atomic(out / f"gradient-{shard}-{count}") as folder:
                weights.write_shards(gradient(base, shard, count).items(), folder)
        for how in ("kl", "sft"):
            stage(
                "train",
                task=LEVER,
                model=base,
                sft_steps=2,
                sft_lr=1e-4,
                shard=shard,
                guidance=how,
                eval_episodes=1,
                out=out / f"run-{shard}-{how}",
            )
    for lora_rank in (0, 4):
        with parallel.atomic(out / f"gradient-shared-{lora_rank}") as folder:
            weights.write_shards(shared_gradient(base, lora_rank).items(), folder)
    stage("train", task=LEVER, model=base, sft_steps=0, lora_rank=4, out=out / "run-lora")
    flags = {"task": f"{ROOT}/tests/toy.py:Talk", "model": base, "sft_steps": 0, "episodes": 6, "token_budget": 100}
    stage("train", **flags, algo="grpo", group_size=3, guidance="kl", max_new_tokens=16, out=out / "run-grpo")
    stage("train", **flags, placement="loss", epochs=2, shard=True, out=out / "run-loss")
    stage("train", **flags, algo="opd", teacher=out / "run-grpo/agent", iterations=4, lr=1e-4, out=out / "opd")
    flags |= {"algo": "grpo", "group_size": 3, "minibatches": 1, "max_new_tokens": 16}
    stage("train", **flags, out=out / "one-step")
    return {
        "held": parallel.WORLD > 1 and whole_gradients_held(base),
        "outside": [outside_the_clip(base, dtype) for dtype in ("float16", "bfloat16")],
        "encoded": rows_encoded(base),
    }


if __name__ == "__main__":
    base, out = map(Path, sys.argv[1:])
    parallel.cli.flags, flags = (lambda name, *rest: flags(name, *rest) if rest else {}), parallel.cli.flags
    parallel.launch("test", lambda given: work(base, out))
