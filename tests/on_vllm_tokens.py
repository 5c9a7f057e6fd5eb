"""Run by test_vllm.py: a real template with tools, many end tokens and 2,000 padded ids, through both samplers."""

import json
import sys
from pathlib import Path

import templates
import transformers
from helpers import ROOT

import rollout
from gtr_turbo import load, nano, problems, samplers
from gtr_turbo.config import Config
from gtr_turbo.records import rows_of
from gtr_turbo.score import score_rollouts

folder = templates.build("qwen2_5", Path(sys.argv[1]))
size = transformers.AutoConfig.from_pretrained(folder).vocab_size
transformers.set_seed(0)
shapes = transformers.LlamaConfig(**nano.TEXT, vocab_size=size + 2000, eos_token_id=list(range(100, 130)))
transformers.LlamaForCausalLM(shapes).save_pretrained(folder)

task = {"task": f"{ROOT}/tests/toy.py:Caller", "episodes": 12, "max_new_tokens": 12, "context": 2048}
cfg = Config(**task, temperature=1.0, sampler="vllm", dtype="float32")
policy, pool = load.frozen(folder, cfg), cfg.make_pool(train=True)
engine, found = samplers.for_policy(policy, cfg), {}
for sampler in (engine, samplers.Transformers(policy, cfg)):
    with sampler.serving(policy):
        episodes = rollout.rollout(sampler, policy.chat, pool, problems.for_training(pool.rules, cfg, 1), cfg)
    replies = [reply for episode in episodes for reply in episode.replies]
    gap = score_rollouts(policy, None, episodes, cfg)
    found[sampler.name] = {"gap": gap, "replies": replies, "rows": len(rows_of(episodes))}
engine.close()
assert policy.chat.calls.native and "<tools>" in policy.chat.spelt(episodes[0].rows[0].ids)
print(json.dumps({"found": found, "vocab": size, "banned": policy.chat.banned, "stops": policy.chat.stops}))
