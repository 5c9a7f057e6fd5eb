"""16-bit arithmetic, against the same work in fp32."""

import pytest
import safetensors.torch
import torch
from helpers import LEVER, nudge, play, settings, stage

import ppo
from envs import UserError
from gtr_turbo import load, parallel, samplers
from gtr_turbo.gauges import nudged
from gtr_turbo.learner import Learner
from gtr_turbo.policy import compute_dtype
from gtr_turbo.score import score_rollouts


def first_moments(base, episodes, **changes):
    """The gradient of one optimiser step, as Adam keeps it, and that update's statistics."""
    cfg = settings(base, lora_rank=4, minibatches=1, **changes)
    learner = Learner(nudge(load.trainable(base, cfg), 0.005), cfg)
    score_rollouts(learner.agent, learner.value_head, episodes, cfg)
    stats = ppo.update(learner, episodes, [], cfg)
    state = learner.state()
    return torch.cat([state[f"adam.{name}.exp_avg"].flatten() for name in learner.agent.trainable()]), stats


@pytest.fixture(scope="module")
def episodes(base):
    return play(load.from_files(base, settings(base)), settings(base))


def test_ppo_on_a_gpu_computes_in_fp16_unless_the_model_or_the_user_says_otherwise(base, monkeypatch):
    monkeypatch.setattr(parallel, "GPU", True)
    assert compute_dtype(settings(base), "qwen2_5_vl") == torch.float16
    assert compute_dtype(settings(base), "gemma3") == torch.bfloat16
    assert compute_dtype(settings(base, algo="grpo"), "qwen2_5_vl") == torch.bfloat16
    assert compute_dtype(settings(base, dtype="float32"), "qwen2_5_vl") == torch.float32


def test_an_fp32_adapter_on_a_gpu_is_kept_from_vllm(base, monkeypatch):
    monkeypatch.setattr(samplers, "GPU", True)
    assert samplers.choose(settings(base, dtype="float32", sampler="auto"), lora=True) is samplers.Transformers
    with pytest.raises(UserError, match="adapters in 16 bits only"):
        samplers.choose(settings(base, dtype="float32", sampler="vllm"), lora=True)


def test_the_loss_scale_keeps_a_small_gradient_that_fp16_would_lose(base, episodes, monkeypatch):
    surrogate = ppo.surrogate
    monkeypatch.setattr(ppo, "surrogate", lambda *given: 1e-6 * surrogate(*given))
    exact, _ = first_moments(base, episodes, dtype="float32")
    scaled, stats = first_moments(base, episodes, dtype="float16")
    assert (scaled - exact).norm() < 0.03 * exact.norm() and (stats["loss_scale"], stats["overflows"]) == (2**16, 0)
    monkeypatch.setattr("gtr_turbo.learner.LOSS_SCALE", 1.0)
    assert (first_moments(base, episodes, dtype="float16")[0] - exact).norm() > 0.5 * exact.norm()


def test_a_step_that_overflows_is_taken_again_and_counted(base, episodes, monkeypatch):
    monkeypatch.setattr("gtr_turbo.learner.LOSS_SCALE", 2.0**26)
    found, stats = first_moments(base, episodes, dtype="float16")
    assert stats["overflows"] > 0 and stats["loss_scale"] == 2**26 / 4 ** stats["overflows"]
    exact, _ = first_moments(base, episodes, dtype="float32")
    assert stats["skipped_steps"] == 0 and (found - exact).norm() < 0.03 * exact.norm()


def test_activations_that_overflow_stop_sampler_and_scorer_with_advice(base, episodes):
    cfg = settings(base, dtype="float16")
    policy = load.frozen(base, cfg)
    mlp = policy.net.get_decoder().layers[0].mlp
    mlp.gate_proj.weight *= 1e4
    mlp.up_proj.weight *= 1e4
    for use in (lambda: play(policy, cfg), lambda: score_rollouts(policy, None, episodes, cfg)):
        with pytest.raises(UserError, match="overflow float16; use --dtype bfloat16"):
            use()


def test_the_likeliest_logits_are_those_of_fp32(base):
    policy = load.frozen(base, settings(base, dtype="bfloat16"))
    hidden = torch.randn(20, policy.head.in_features, generator=torch.Generator().manual_seed(0)).to(parallel.DEVICE)
    exact = (hidden @ policy.head.weight.float().T)[:, : policy.chat.vocab].topk(8)
    torch.testing.assert_close(policy.logits(hidden).gather(-1, exact.indices), exact.values)


def test_rounding_fills_a_narrow_clip_in_bf16_but_not_in_fp16_and_the_run_warns(base, tmp_path, capsys):
    flags = {"task": LEVER, "model": base, "sft_steps": 0, "iterations": 1, "clip": 0.001, "temperature": 0.2}
    found = {}
    for dtype in ("float16", "bfloat16"):
        line = stage("train", **flags, episodes=40, dtype=dtype, out=tmp_path / dtype)
        found[dtype] = line["rounding_clip_fraction"], "warning: rounding alone" in capsys.readouterr().err
    assert found["float16"][0] < 0.05 < 0.1 < found["bfloat16"][0], found
    assert [warned for _, warned in found.values()] == [False, True]


def test_a_nudge_is_undone_exactly():
    weights = torch.randn(1000) * 1e-3
    before = weights.clone()
    with nudged([weights]):
        assert (weights - before).std() == pytest.approx(1e-7, rel=0.1)
    assert torch.equal(weights, before)


def test_a_served_delta_is_the_best_of_its_rank_and_its_error_is_reported(tmp_path):
    generator = torch.Generator().manual_seed(0)
    u, v = (torch.linalg.qr(torch.randn(size, 24, generator=generator)).Q for size in (64, 48))
    singular = 1e-5 * 0.7 ** torch.arange(24)  # far under what a 16-bit sum with a weight would keep
    delta = u * singular @ v.T
    error = samplers.save_low_rank({"layer": delta}, 8, tmp_path)
    least = float(singular[8:].norm() / singular.norm())  # by Eckart and Young's theorem
    factors = safetensors.torch.load_file(tmp_path / "adapter_model.safetensors")
    served = factors["base_model.model.layer.lora_B.weight"] @ factors["base_model.model.layer.lora_A.weight"]
    assert error == pytest.approx(least, rel=0.01) == float((served - delta).norm() / delta.norm())
