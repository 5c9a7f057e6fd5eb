"""Run by test_vllm.py in a process of its own: measure a real engine against the trainer's scorer."""

import dataclasses
import json
import sys
import tempfile

from helpers import nudge, settings

import merge
import model
import rollout
import sampler
from gtr_turbo.records import rows_of
from gtr_turbo.score import review
from gtr_turbo.weights import Checkpoint

base, lora_rank = sys.argv[1], int(sys.argv[2])
cfg = settings(base, sampler="vllm", lora_rank=lora_rank, freeze_vision=lora_rank > 0, dtype="float32")
agent = model.load_trainable(base, cfg)
engine = sampler.choose(cfg)(agent, cfg)
pool, results = cfg.make_pool(train=True), {}


def measure(name, policy, stream=0, **changes):
    now = dataclasses.replace(cfg, **changes)
    with engine.serving(policy):
        episodes = rollout.rollout(engine, policy.chat, pool, now, stream)
    replies = [row.ids[row.turns[0].start :] for row in rows_of(episodes)]
    sampled = [row.turns[0].sampled for row in rows_of(episodes)]
    results[name] = {"gap": review(policy, None, episodes, now), "replies": replies, "sampled": sampled}
    if measure.before:  # what the last weights sampled, under these: it shows that the test could tell them apart
        results[name]["stale_gap"] = review(policy, None, *measure.before)
    measure.before = episodes, now


measure.before = None
measure("start", agent)
measure("again", agent)
measure("other seed", agent, stream=1)
measure("update", nudge(agent, 0.05))
measure("second update", nudge(agent, 0.02, seed=1))
if lora_rank:
    with tempfile.TemporaryDirectory() as folder:
        agent.save(f"{folder}/adapter")
        teacher = model.twin(agent, cfg)
        history = merge.Stored(dataclasses.replace(cfg, density=0.3), [Checkpoint(f"{folder}/adapter")])
        with history.worn_by(teacher.net, teacher.dtype):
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
