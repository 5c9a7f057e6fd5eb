"""Run by test_parallel.py, on one rank and on two. It saves what must not depend on their number."""

import sys
from pathlib import Path

import torch
from helpers import LEVER, ROOT, nudge, play, rows_that_share, settings, stage

import ppo
from gtr_turbo import load, parallel, weights
from gtr_turbo.learner import Learner
from gtr_turbo.records import rows_of
from gtr_turbo.score import cross_entropy, score_rollouts


def gradient(base, shard, count):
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
    parallel.step(learner.optimiser, cfg.grad_clip)
    return {name: 10 * t for name, t in learner.state().items() if name.endswith("exp_avg")}  # Adam keeps a tenth of it


def shared_gradient(base, lora_rank):
    """One rank runs flat rows, as the oracle. Two share prefixes, with an adapter or sharded."""
    cfg = settings(base, lora_rank=lora_rank, shard=True, share_prefixes=parallel.WORLD > 1)
    agent = load.trainable(base, cfg)
    for part in cross_entropy(agent, rows_that_share(agent.chat), budget=500):
        part.backward()
    optimiser = torch.optim.AdamW(parallel.param_groups(agent.trainable().values()))
    parallel.step(optimiser, 1e9)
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


def work(base, out):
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
    return {"ranks": parallel.WORLD, "held": parallel.WORLD > 1 and whole_gradients_held(base)}


if __name__ == "__main__":
    base, out = map(Path, sys.argv[1:])
    parallel.cli.flags, flags = (lambda name, *rest: flags(name, *rest) if rest else {}), parallel.cli.flags
    parallel.launch("test", lambda given: work(base, out))
