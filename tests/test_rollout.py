import dataclasses
import math
from collections import Counter

import pytest
import torch
from helpers import LEVER, QUIZ, nudge, play, settings, stage

from envs import Observation, UserError
from gtr_turbo import load, records, samplers
from gtr_turbo.metrics import summarise
from gtr_turbo.records import rows_of
from gtr_turbo.score import ForwardPass, Sampling

pytestmark = pytest.mark.quick


def sampled(episodes):
    return [[row.ids for row in episode.rows] for episode in episodes]


def test_seeds_fix_the_episodes_whatever_the_batch(base):
    cfg = settings(base)
    policy = load.from_files(base, cfg)
    first = sampled(play(policy, cfg))
    assert first == sampled(play(policy, dataclasses.replace(cfg, live_episodes=1)))
    assert first != sampled(play(policy, cfg, iteration=1))
    assert first != sampled(play(policy, dataclasses.replace(cfg, seed=1)))


def test_tokens_are_drawn_with_their_probabilities(base):
    cfg = settings(base)
    policy = load.from_files(base, cfg)
    prompt = policy.chat.encode_prompt("", Observation("Pull."))
    prompt.ids += policy.chat.encode('{"thoughts": "')
    engine, sampling, n = samplers.Transformers(policy, cfg), Sampling(temperature=2.0), 3000
    with engine.serving(policy):
        counts = Counter(ids[0] for ids, _ in engine.generate([prompt] * n, list(range(n)), sampling))
    prompt.reply([policy.chat.stop])
    wanted = ForwardPass(policy, [prompt], sampling).log_softmax(slice(None))[0].exp()
    assert all(abs(counts[i] - n * p) < 5 * math.sqrt(n * p) + 2 for i, p in enumerate(wanted.tolist()))


def test_sampled_ids_are_kept_even_where_their_text_would_tokenise_otherwise(base, monkeypatch):
    cfg = settings(base, max_new_tokens=40)
    policy = load.from_files(base, cfg)
    text = '{"thoughts": "x", "action": "a"}'
    spelled = [i for character in text for i in policy.chat.encode(character)]
    assert spelled != policy.chat.encode(text)
    monkeypatch.setattr(
        samplers.Transformers, "generate", lambda _, rows, *a: [(spelled, [0.0] * len(spelled)) for _ in rows]
    )
    for row in rows_of(play(policy, cfg)):
        assert row.ids[row.turns[0].start :] == spelled and row.turns[0].action == "a"


def test_a_row_that_would_not_fit_ends_its_episode_and_is_never_cut(base, monkeypatch):
    cfg = settings(base, context=40, episodes=16)
    task = type(cfg.make_env(True))
    monkeypatch.setattr(task, "step", lambda env, action: (Observation("long " * 20), 0.0, False, False, {}))
    episodes = play(load.from_files(base, cfg), cfg)
    assert summarise(episodes)["ends"] == {"overflow": 16} and all(len(e.rows) == 1 for e in episodes)


def test_a_turn_limit_keeps_the_last_observation_for_bootstrapping(base, monkeypatch):
    cfg = settings(base)
    monkeypatch.setattr(type(cfg.make_env(True)), "max_turns", 1)
    episodes = play(load.from_files(base, cfg), cfg)
    assert {(e.end, e.last is not None) for e in episodes} == {("done", False), ("truncated", True)}


def test_episodes_carry_the_version_of_their_weights_and_survive_their_files(base, tmp_path):
    cfg = settings(base)
    policy = nudge(load.trainable(base, cfg))
    policy.version = 7
    episodes = play(policy, cfg)
    assert {episode.version for episode in episodes} == {7}
    records.save(tmp_path, {"tokenizer": "t"}, episodes, [episodes[0].rows[0]])
    assert records.load(tmp_path, "t") == (episodes, [episodes[0].rows[0]])
    assert len(list(tmp_path.glob("pictures/*"))) == len(
        {p.image.tobytes() for row in rows_of(episodes) for p in row.pictures}
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="vLLM can start here")
def test_asking_for_vllm_never_falls_back(base, tmp_path):
    with pytest.raises(UserError, match="--sampler vllm cannot start"):
        stage("rollout", task=LEVER, model=base, out=tmp_path / "out", sampler="vllm")
    assert stage("rollout", task=LEVER, model=base, out=tmp_path / "out", sampler="auto")["sampler"] == "transformers"


def test_a_grpo_task_is_evaluated_with_one_try_at_each_problem_unless_more_are_asked_for(base, tmp_path):
    def played(name, **flags):
        summary = stage("rollout", task=QUIZ, model=base, out=tmp_path / name, **flags)
        episodes, _ = records.load(tmp_path / name, records.read_header(tmp_path / name)["tokenizer"])
        return Counter(episode.options["problem"] for episode in episodes), [key for key in summary if "pass@" in key]

    assert played("once") == (dict.fromkeys(range(5), 1), [])
    assert played("twice", group_size=2) == (dict.fromkeys(range(5), 2), ["pass@2"])
    assert list(played("training", train=True)[0].values()) == [4, 4, 4]
