"""Run by test_vllm.py in a process of its own: measure a real engine against the trainer's scorer."""

import dataclasses
import json
import sys
import tempfile

from helpers import nudge, save, settings

import merge
import rollout
from gtr_turbo import load, problems, samplers
from gtr_turbo.records import rows_of
from gtr_turbo.score import score_rollouts

base, lora_rank = sys.argv[1], int(sys.argv[2])
cfg = settings(base, sampler="vllm", lora_rank=lora_rank, freeze_vision=lora_rank > 0, dtype="float32")
agent = load.trainable(base, cfg)
engine = samplers.choose(cfg)(agent, cfg)
pool, results = cfg.make_pool(train=True), {}


def measure(name, policy, iteration=0, **changes):
    now = dataclasses.replace(cfg, **changes)
    with engine.serving(policy):
        episodes = rollout.rollout(engine, policy.chat, pool, problems.for_training(pool.rules, now, iteration), now)
    replies = [row.ids[row.turns[0].start :] for row in rows_of(episodes)]
    sampled = [row.turns[0].sampled for row in rows_of(episodes)]
    results[name] = {"gap": score_rollouts(policy, None, episodes, now), "replies": replies, "sampled": sampled}
    if measure.before:  # what the last weights sampled, under these: it shows that the test could tell them apart
        results[name]["stale_gap"] = score_rollouts(policy, None, *measure.before)
    measure.before = episodes, now


measure.before = None
measure("start", agent)
measure("again", agent)
measure("other seed", agent, iteration=1)
measure("update", nudge(agent, 0.05))
measure("second update", nudge(agent, 0.02, seed=1))
if lora_rank:
    with tempfile.TemporaryDirectory() as folder:
        save(agent, f"{folder}/adapter")
        teacher = load.frozen_copy(agent, cfg)
        saved = merge.Checkpoints([f"{folder}/adapter"], dataclasses.replace(cfg, density=0.3))
        merge.AdapterHistory(teacher, saved).merged()
    measure("teacher", teacher)
    for policy in [agent, teacher] * 49:  # in fp32, each of these replaces the engine's weights
        with engine.serving(policy):
            pass
    measure("restored", agent)
else:
    measure("vision only", nudge(agent, 0.1, only="visual"))
measure("cold", agent, temperature=0.2)
measure("penalty", agent, repetition_penalty=1.2)
measure("hot", nudge(agent, 0.3), temperature=2.0, episodes=48)  # near uniform, so banned ids would come up
engine.close()
print(json.dumps({"banned": agent.chat.banned, "results": results}))
