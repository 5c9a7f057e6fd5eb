import dataclasses
import math
import random

import pytest
import torch
from helpers import LEVER, ROOT, metrics, nudge, nudged_copy, play, settings, stage, tensors

import ppo
from bench import speed
from envs import Observation, UserError
from gtr_turbo import config, load
from gtr_turbo.learner import Learner, lr_scale
from gtr_turbo.records import Episode, Row, Turn, rows_of
from gtr_turbo.score import ForwardPass, Sampling, score_rollouts
from gtr_turbo.settings import resolve

GRPO = {"algo": "grpo", "group_size": 4, "episodes": 12}


def group(rewards, number=0):
    return [
        Episode(0, number, 0, 0, [Row([], [], [Turn(0, 1, reward=r / 2), Turn(1, 2, reward=r / 2)])]) for r in rewards
    ]


@pytest.mark.quick
def test_the_worked_example():
    episodes = group([1.24, 1.24, 0.64, 0]) + group([5, 5], 1) + group([3], 2)
    ppo.grpo_advantages(episodes, config.Config())
    for turn in (0, 1):
        found = [e.turns[turn].advantage for e in episodes]
        assert found == pytest.approx([0.7771, 0.7771, -0.2365, -1.3177, 0, 0, 0], abs=1e-4)


@pytest.mark.parametrize("how", ["reply", "context"])
def test_a_cut_episode_scores_zero_is_masked_and_counts_and_the_teacher_comes_after(how):
    episodes = group([1.24, 1.24, 0.64, 9])
    episodes[3].turns[0].cut, episodes[3].end = how == "reply", "overflow" if how == "context" else "done"
    episodes[0].turns[1].kl = 0.1
    assert ppo.grpo_advantages(episodes, config.Config(beta=2))["masked"] == 0.25
    assert [t.advantage for t in episodes[0].turns + episodes[2].turns] == pytest.approx(
        [0.7771, 0.5771, -0.2365, -0.2365], abs=1e-4
    )
    assert [t.weight for e in episodes for t in e.turns] == [1] * 6 + [0] * 2


def test_the_clips_and_the_reference_kl_by_hand():
    ratios, advantages = torch.tensor([1.25, 1.5, 0.7, 2.5, 5, 5]), torch.tensor([2.0, 2, -2, -2, -2, 2])
    found = ppo.surrogate(ratios.log(), advantages, config.Config(**config.ALGORITHMS["grpo"]))
    assert found.tolist() == pytest.approx([-2.5, -2.56, 1.6, 5, 6, -2.56])
    assert ppo.reference_kl(torch.tensor([0.0, 1, -1, 3, 200, -200])).tolist() == pytest.approx(
        [0, math.e - 2, 1 / math.e, 10, 10, 10]
    )


def test_the_rate_warms_up_and_then_stays():
    cfg = resolve("train", {"task": "vstar"}, gpu=True)
    assert (cfg.model, cfg.algo, cfg.guidance, cfg.lora_rank) == ("Qwen/Qwen2.5-VL-3B-Instruct", "grpo", "none", 0)
    assert [lr_scale(cfg, step) for step in (1, 10, 25, 26, 500)] == pytest.approx([0.04, 0.4, 1, 1, 1])


def test_loss_and_gradient_equal_trls(base, tmp_path):
    """TRL plays the batch, and takes its own advantages, old log-probs and reference log-probs."""
    task = f"{ROOT}/bench/speed.py:FirstMove"
    cfg = settings(base, task=task, **GRPO | {"iterations": 1, "max_new_tokens": 9, "reference_weight": 0.5})
    cfg.temperature = 1.3
    agent, reference = load.trainable(base, cfg), load.frozen(base, cfg)
    trainer = speed.trl_trainer(cfg, agent.chat.banned, str(tmp_path))
    agent.banned = reference.banned = agent.banned[:0]  # TRL's softmax bans nothing

    def move(scale, seed):
        trainer.model.load_state_dict(nudge(agent, scale, seed=seed).net.state_dict())

    move(0.005, 0)
    prompts = [trainer.train_dataset[i // 4] for i in range(12)]
    trainer.model.train()
    batch = trainer._generate_and_score_completions(prompts)
    episodes = []
    for i, (prompt, ids) in enumerate(zip(prompts, batch["completion_ids"].tolist(), strict=True)):
        ids = ids[: ids.index(agent.chat.stop) + 1] if agent.chat.stop in ids else ids
        row = agent.chat.encode_prompt("", Observation(prompt["prompt"][0]["content"], [prompt["image"]]))
        assert row.ids == batch["prompt_ids"][i].tolist()
        row.reply(ids, reward=trainer._logs["rewards"]["rewards"][i], sampled=[0] * len(ids))
        episodes.append(Episode(i, i // 4, 0, 0, [row]))
    score_rollouts(agent, None, episodes, cfg)
    ppo.grpo_advantages(episodes, cfg)
    for row, mask in zip(rows_of(episodes), batch["completion_mask"], strict=True):
        row.turns[0].weight = float(mask.any())  # TRL masks a cut reply too, but lets it keep its reward

    move(0.02, 1)
    trainer.current_gradient_accumulation_steps = 1
    theirs = trainer.compute_loss(trainer.model, batch)
    theirs.backward()
    small = dataclasses.replace(cfg, token_budget=1000)
    learner = Learner(agent, cfg)
    learner.reference = reference
    ours = ppo.backward(learner, rows_of(episodes), [], small)
    assert 0.1 < ours["clip_fraction"] < 0.9 and ours["reference_kl"] > 0.01
    assert ours["loss"] == pytest.approx(theirs.item(), abs=1e-5)
    for name, param in agent.trainable().items():
        torch.testing.assert_close(param.grad, trainer.model.get_parameter(name).grad, atol=1e-5, rtol=1e-3)


@pytest.mark.quick
def test_the_loss_of_conversations_equals_a_naive_loop_over_reply_tokens(base):
    cfg = settings(base, task=f"{ROOT}/tests/toy.py:Talk", **GRPO, max_new_tokens=12, token_budget=100)
    learner, reference = Learner(load.trainable(base, cfg), cfg), load.frozen(base, cfg)
    episodes = play(learner.agent, cfg)
    score_rollouts(learner.agent, None, episodes, cfg)
    ppo.grpo_advantages(episodes, cfg)
    agent, terms = nudge(learner.agent, 0.04), []
    for row, turn in [(e.rows[0], turn) for e in episodes if not e.out_of_tokens for turn in e.turns]:
        alone = row.prompt(turn)
        alone.reply(row.ids[turn.start : turn.end])
        now, then = (ForwardPass(policy, [alone], Sampling()).logprobs().tolist() for policy in (agent, reference))
        for new, old, ref in zip(now, turn.logprobs, then, strict=True):
            ratio, a = math.exp(new - old), turn.advantage
            loss = min(max(-ratio * a, -min(max(ratio, 0.8), 1.28) * a), 3 * abs(a))
            terms.append(loss + 0.01 * min(math.exp(ref - new) - (ref - new) - 1, 10))
    learner.reference = reference
    found = ppo.backward(learner, rows_of(episodes), [], cfg)["loss"]
    assert found == pytest.approx(sum(terms) / len(terms), abs=1e-5)


def test_a_group_shares_its_problem_but_not_its_samples_and_stays_in_one_minibatch(base):
    cfg = settings(base, **GRPO, minibatches=3)
    episodes = play(load.frozen(base, cfg), cfg)
    groups = [episodes[i : i + 4] for i in (0, 4, 8)]
    assert [len({(e.seed, repr(e.rows[0].prompt(e.turns[0]))) for e in some}) for some in groups] == [1, 1, 1]
    assert len({e.seed for e in episodes}) == 3 and len({tuple(e.rows[0].ids) for e in episodes}) > 6
    found = [set(map(id, rows)) for rows in ppo.minibatches(episodes, cfg, random.Random(0))]
    assert all(set(map(id, rows_of(some))) in found for some in groups)


@pytest.mark.parametrize("extra", [{}, {"guidance": "kl", "estimator": "abs"}, {"lora_rank": 4, "lr": 3e-3}])
def test_reward_rises_with_the_warm_start_as_reference(base, tmp_path, extra):
    sizes = {"iterations": 8, "episodes": 64, "minibatches": 4, "final_lr": 1, "out": tmp_path}
    stage("train", task=LEVER, model=base, sft_steps=0, algo="grpo", **sizes, **extra)
    lines = metrics(tmp_path)[1:]
    assert lines[0]["success"] < 0.65 and lines[-1]["success"] > 0.8
    assert lines[-1]["reference_kl"] > 5 * lines[-1]["approx_kl"]  # the whole run's drift, and one iteration's
    assert (lines[-1]["teacher_kl"] or 0) > 0 if "guidance" in extra else lines[-1]["teacher_kl"] is None
    assert not any("value_head" in name for name in tensors(tmp_path / "state/0008"))


def test_an_update_of_one_step_scores_in_its_own_pass_and_ends_as_if_it_had_scored_first(base, tmp_path, monkeypatch):
    flags = {"task": LEVER, "model": base, "sft_steps": 0, "minibatches": 1, "iterations": 2, "lr": 1e-3, **GRPO}
    with monkeypatch.context() as patch:
        patch.setattr("train.score_rollouts", None)
        skipped = stage("train", **flags, out=tmp_path / "skipped")
    monkeypatch.setattr(config.Config, "scores_in_update", False)
    scored = stage("train", **flags, out=tmp_path / "scored")
    for key in ("entropy", "logprob_gap", "grad_norm", "reference_kl"):
        assert 0 < skipped[key] == pytest.approx(scored[key], abs=1e-5), key


def test_the_stages_by_hand_follow_the_rollouts_algorithm(base, tmp_path):
    stage("rollout", task=LEVER, model=base, train=True, **GRPO, out=tmp_path / "played")
    flags = {"rollouts": tmp_path / "played", "model": base, "minibatches": 1}
    assert stage("ppo", **flags, out=tmp_path / "a")["reference_kl"] == pytest.approx(0, abs=1e-7)
    assert stage("ppo", **flags, reference=nudged_copy(base, tmp_path / "r"), out=tmp_path / "b")["reference_kl"] > 1e-3


@pytest.mark.parametrize(
    ("flags", "words"),
    [({"episodes": 12}, "multiple of --group-size"), ({"group_size": 1}, "at least 2"), ({"gamma": 1}, "--algo ppo")],
)
def test_mistakes_are_refused_before_the_warm_start(tmp_path, flags, words):
    with pytest.raises(UserError, match=words):
        stage("train", task=LEVER, algo="grpo", out=tmp_path / "run", **flags)
    assert not (tmp_path / "run").exists()


def test_the_papers_recipe_keeps_its_episodes_under_grpo():
    cfg = resolve("train", {"task": "points24", "algo": "grpo", "group_size": 16}, gpu=True)
    assert cfg.episodes == 152
