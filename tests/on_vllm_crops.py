"""Run by test_vllm.py: the gap between a real engine and the trainer, over conversations of four appended crops.

All episodes have the same overview and the same ids. They differ only in their crops' pixels, so a cache that went by
ids alone would serve one episode's crops to another. Each crop spans more than a cache block.
"""

import json
import sys

import envs
from envs.vstar import CALL
from gtr_turbo import load, samplers
from gtr_turbo.records import Row
from gtr_turbo.score import ForwardPass, Sampling
from gtr_turbo.settings import resolve

base, caching = sys.argv[1], sys.argv[2] == "True"
cfg = resolve(
    "train", {"task": "vstar", "model": base, "sampler": "vllm", "dtype": "float32", "prefix_caching": caching}
)
agent = load.frozen(base, cfg)
engine, chat, sampling = samplers.choose(cfg)(agent, cfg), agent.chat, Sampling(1.0, 1.0, 8)
points = [(14, 14), (42, 14), (14, 42), (42, 42)]
games = [envs.make("vstar", scene=56, offset=28, crop=336) for _ in points]
rows = [chat.encode_prompt(env.system, env.reset(seed=1)[0]) for env in games]
gaps, wrong_crops, cached, generate = [], [], [], engine.llm.generate


def counting(*arguments, **options):
    results = generate(*arguments, **options)
    cached.extend(result.num_cached_tokens for result in results)
    return results


def gap(prompt, ids, logprobs):
    row = Row(prompt.ids, prompt.pictures)
    row.reply(ids)
    return max(
        abs(a - b) for a, b in zip(ForwardPass(agent, [row], sampling).logprobs().tolist(), logprobs, strict=True)
    )


engine.llm.generate = counting
with engine.serving(agent):
    for turn in range(4):
        for i, env in enumerate(games):
            rows[i].reply(chat.encode_reply(f"<think>{'Let me look. ' * 12}</think>{CALL.format(1, 1)}"))
            seen = env.step(f"<think></think>{CALL.format(*points[(i + turn) % 4])}")[0]
            rows[i] = chat.encode_prompt(env.system, seen, rows[i])
        assert all(row.ids == rows[0].ids for row in rows)
        replies = engine.generate(rows[:1], [0], sampling) + engine.generate(rows[1:], [1, 2, 3], sampling)
        gaps += [gap(row, *reply) for row, reply in zip(rows, replies, strict=True)]
        wrong_crops += [gap(rows[0], *reply) for reply in replies[1:]]
block = engine.llm.llm_engine.vllm_config.cache_config.block_size
print(json.dumps({"gap": max(gaps), "wrong_crops": min(wrong_crops), "cached_blocks": max(cached) // block}))
