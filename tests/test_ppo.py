import dataclasses
import math
import random

import pytest
import torch
from helpers import LEVER, metrics, nudge, play, settings, stage

import ppo
from gtr_turbo import config, load
from gtr_turbo.learner import Learner, lr_scale
from gtr_turbo.records import Episode, Row, Turn, mean, rows_of, turns_of
from gtr_turbo.score import ForwardPass, Sampling, score_rollouts
from gtr_turbo.settings import resolve

pytestmark = pytest.mark.quick


def test_gae_equals_its_definition():
    rng = random.Random(0)
    rewards, values = [rng.random() for _ in range(5)], [rng.random() for _ in range(6)]
    errors = [rewards[t] + 0.9 * values[t + 1] - values[t] for t in range(5)]
    wanted = [sum((0.9 * 0.95) ** k * error for k, error in enumerate(errors[t:])) for t in range(5)]
    assert ppo.gae(rewards, values[:5], values[5], 0.9, 0.95) == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("placement", "targets", "raw"),
    [
        # errors: 0 - 0.2 + 0.5 * 2 - 1 = -0.2, 10 - 0.6 - 2 = 7.4, and with the bootstrap -1 + 0.5 * 4 - 0 = 1
        ("reward", [1 + (-0.2 + 0.25 * 7.4) + 3, 2 + 7.4 + 3, 0 + 1 - 2], [4.65, 10.4, -1]),
        ("advantage", [1 + (0 + 0.25 * 8) + 3, 2 + 8 + 3, 0 + 1 - 2], [5 - 0.2, 11 - 0.6, -1]),
    ],
)
def test_advantages_by_hand(placement, targets, raw):
    won = [Turn(0, 1, action="a", value=1, kl=0.1), Turn(0, 1, action="a", reward=10, value=2, kl=0.3)]
    cut = [Turn(0, 1, action=None, reward=-1)]
    episodes = [
        Episode(0, 0, 0, 0, [Row([], [], won)]),
        Episode(1, 1, 0, 0, [Row([], [], cut)], last=Row([], [], [Turn(0, 1, value=4)])),
    ]
    ppo.ppo_advantages(episodes, config.Config(gamma=0.5, gae_lambda=0.5, beta=2, placement=placement))
    raw = torch.tensor(raw, dtype=torch.float64)
    assert [turn.value_target for turn in won + cut] == pytest.approx(targets)
    assert [turn.advantage for turn in won + cut] == pytest.approx(
        ((raw - raw.mean()) / raw.std(correction=0)).tolist()
    )


def test_clipping_by_hand():
    ratios, gains = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.05]), torch.tensor([2.0, -2, 2, -2, 1])
    assert ppo.surrogate(ratios.log(), gains, config.Config(clip=0.1)).tolist() == pytest.approx(
        [-2.2, 3, -1, 1.8, -1.05]
    )
    values, old, targets = torch.tensor([[1.0, -1], [0, 0], [2, 2]])
    assert ppo.value_loss(values, old, targets, 0.1).tolist() == pytest.approx([1.9**2 / 2, 4.5])


def prepared(base, **changes):
    cfg = settings(base, **changes)
    learner = Learner(load.trainable(base, cfg), cfg)
    episodes = play(learner.agent, cfg)
    for turn in turns_of(rows_of(episodes)):
        turn.sampled = [logprob + random.gauss(0, 0.3) for logprob in turn.sampled]
    gap = score_rollouts(learner.agent, learner.value_head, episodes, cfg)
    ppo.ppo_advantages(episodes, cfg)
    return learner, episodes, cfg, gap


def test_the_first_ratio_is_1_despite_noise_in_the_samplers_logprobs(base):
    learner, episodes, cfg, gap = prepared(base, clip=1e-4)
    parts = ppo.losses(learner, rows_of(episodes), cfg)
    assert gap > 0.3 and parts["clip_fraction"] == 0 and parts["approx_kl"] < 1e-6


def test_the_loss_equals_a_naive_loop_over_turns(base):
    learner, episodes, cfg, _ = prepared(base, thought_weight=0.3, temperature=0.8)
    agent, policy, value = nudge(learner.agent, 0.04), 0, 0
    for row in rows_of(episodes):
        (turn,) = row.turns
        change = ForwardPass(agent, [row], Sampling(0.8)).logprobs() - torch.tensor(turn.logprobs)
        ratio = math.exp(0.3 * change[: turn.thought[1]].sum().item() + change[turn.thought[1] :].sum().item())
        policy -= min(ratio * turn.advantage, min(max(ratio, 0.8), 1.2) * turn.advantage)
        prompt = row.prompt(turn)
        state = agent.hidden(torch.tensor([prompt.ids]), agent.positions([prompt], turn.start), prompt.pictures)[:, -1]
        value += (learner.value_head(state).item() - turn.value_target) ** 2 / 2
    parts = ppo.losses(learner, rows_of(episodes), cfg)
    assert parts["clip_fraction"] > 0
    assert (parts["policy_loss"].item(), parts["value_loss"].item()) == pytest.approx((policy, value), abs=1e-3)


def test_the_gradient_does_not_depend_on_the_micro_batches(base):
    learner, episodes, cfg, _ = prepared(base, freeze_vision=False, detach_value=False)
    rows, gradients = rows_of(episodes), []
    for budget in (1, 50, 10_000):
        ppo.backward(learner, rows, rows[:5], dataclasses.replace(cfg, token_budget=budget))
        gradients.append({name: param.grad for name, param in learner.params.items()})
        learner.optimiser.zero_grad()
    for other in gradients[1:]:
        torch.testing.assert_close(other, gradients[0], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_small_updates_survive_bf16(base, lora_rank):
    learner, episodes, cfg, _ = prepared(base, dtype="bfloat16", lora_rank=lora_rank, lr=1e-6)
    before = {name: param.detach().clone() for name, param in learner.agent.trainable().items()}
    ppo.update(learner, episodes, [], cfg)
    assert {t.dtype for t in [*learner.params.values(), *learner.state().values()]} == {torch.float32}
    assert {p.dtype for p in learner.agent.vision()} == {torch.bfloat16}
    assert mean((param != before[name]).float().mean() for name, param in learner.agent.trainable().items()) > 0.5


@pytest.mark.parametrize("sign", [1, -1])
def test_reward_rises_and_falls_with_the_advantages_sign(base, tmp_path, monkeypatch, sign):
    surrogate = ppo.surrogate
    monkeypatch.setattr(
        ppo, "surrogate", lambda log_ratio, advantage, *rest: surrogate(log_ratio, sign * advantage, *rest)
    )
    sizes = {"sft_steps": 0, "iterations": 8, "episodes": 64, "minibatches": 4}
    rewards = {"gamma": 0, "valid_reward": 0, "invalid_reward": 0}
    stage("train", task=LEVER, model=base, **sizes, **rewards, final_lr=1e-3, out=tmp_path)
    success = [line["success"] for line in metrics(tmp_path)[1:]]
    assert 0.3 < success[0] < 0.65
    assert success[-1] > 0.85 if sign > 0 else success[-1] < 0.2


def test_the_papers_cosine_ends_at_iteration_26():
    cfg = resolve("train", {"task": "points24", "cosine_share": 25 / 30}, gpu=True)
    rates = [cfg.lr * lr_scale(cfg, iteration) for iteration in range(1, 31)]
    optimiser = torch.optim.SGD([torch.zeros(1)], lr=1e-5)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, T_max=25, eta_min=1e-9)
    for found in rates[:25]:
        assert found == pytest.approx(cosine.get_last_lr()[0])
        optimiser.step()
        cosine.step()
    assert rates[25:] == pytest.approx([1e-9] * 5)
