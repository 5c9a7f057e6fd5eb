"""Time an iteration's passes (score, guidance, update) on an expert's episodes, under any checkout of this project.

    python bench/passes.py CHECKOUT SETTINGS_AS_JSON

bench/speed.py runs it on today's code and on the first release's, so it uses only what both have.
"""

import json
import random
import resource
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, sys.argv[1])

from gtr_turbo import config
import envs.common.pool
import guidance
import merge
import model
import ppo
import sft
from gtr_turbo.records import Episode, turns_of
from gtr_turbo.score import review
from gtr_turbo.weights import Checkpoint


def expert_episodes(agent: model.Policy, cfg: config.Config) -> list[Episode]:
    """With random rewards. Hands that have no solution, and end at once, are left out."""
    task, episodes, rng = cfg.make_env(train=True), [], random.Random(0)
    while len(episodes) < cfg.episodes:
        turns = envs.common.pool.demonstrate(task, rng.randrange(2**30), {})
        rows = sft.encoded(task, agent.chat, turns, cfg)
        for turn in turns_of(rows):
            turn.thought, turn.action, turn.reward = (0, turn.tokens * 3 // 4), "any", rng.random()
            turn.sampled = [0.0] * turn.tokens
        if len(turns) > 1:
            episodes.append(Episode(len(episodes), len(episodes), 0, 0, rows))
    return episodes


def main() -> None:
    cfg = config.resolve(json.loads(sys.argv[2]))
    agent, tokens = model.load_trainable(cfg.model, cfg), []
    learner, teacher, episodes = ppo.Learner(agent, cfg), model.twin(agent, cfg), expert_episodes(agent, cfg)
    for policy in (agent, teacher):
        policy.net.get_input_embeddings().register_forward_pre_hook(lambda _, ids: tokens.append(ids[0].numel()))
    with tempfile.TemporaryDirectory() as scratch:
        agent.save(adapter := Path(scratch, "adapter"))
        with merge.Stored(cfg, [Checkpoint(adapter)]).worn_by(teacher.net, teacher.dtype):
            start = time.process_time()
            review(agent, learner.value_head, episodes, cfg)
            guidance.kl_guidance(agent, teacher, episodes, cfg)
        ppo.update(learner, None, episodes, [], cfg)
    seconds, peak_mb = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps({"seconds": seconds, "tokens": sum(tokens), "peak_mb": peak_mb}))


if __name__ == "__main__":
    main()
