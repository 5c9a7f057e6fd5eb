"""16-bit arithmetic, against the same work in fp32."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from helpers import LEVER, nudge, play, save, settings, stage, tensors
from on_ranks import round_by_batch

import ppo
from envs import UserError
from gtr_turbo import load, parallel, samplers
from gtr_turbo.diagnostics import perturbed
from gtr_turbo.learner import Learner
from gtr_turbo.policy import Policy, compute_dtype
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


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_pictures_features_do_not_depend_on_its_batch(base, episodes, dtype):
    policy = load.frozen(base, settings(base, dtype=dtype))
    round_by_batch(policy.body.visual.merger)
    pictures = list({picture: 0 for episode in episodes for row in episode.rows for picture in row.pictures})

    def first_of(batch):
        policy.features.clear()
        return policy.encode_pictures(batch).pooler_output[0]

    assert torch.equal(first_of(pictures), first_of(pictures[:1]))
    policy.batches_pictures = True
    assert not torch.equal(first_of(pictures), first_of(pictures[:1]))


def test_a_perturbation_is_undone_exactly():
    weights = torch.randn(1000) * 1e-3
    before = weights.clone()
    with perturbed([weights], 1e-7):
        assert (weights - before).std() == pytest.approx(1e-7, rel=0.1)
    assert torch.equal(weights, before)


def test_a_served_delta_is_the_best_of_its_rank_and_its_error_is_reported():
    generator = torch.Generator().manual_seed(0)
    u, v = (torch.linalg.qr(torch.randn(size, 24, generator=generator)).Q for size in (64, 48))
    singular = 1e-5 * 0.7 ** torch.arange(24)  # far under what a 16-bit sum with a weight would keep
    delta = u * singular @ v.T
    factors, error = samplers.low_rank({"layer": delta}, 8)
    least = float(singular[8:].norm() / singular.norm())  # by Eckart and Young's theorem
    a, b = factors["layer"]
    assert error == pytest.approx(least, rel=0.01) == float((b @ a - delta).norm() / delta.norm())


# Small changes to a base that is stored in bf16

opened = transformers.AutoModelForImageTextToText.from_pretrained


@pytest.fixture(scope="module")
def bf16_base(base, tmp_path_factory):
    folder = shutil.copytree(base, tmp_path_factory.mktemp("bf16") / "model")
    opened(base, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def linears(weights):
    """The decoder's matrices as one vector."""
    weights = dict(weights)
    names = sorted(name for name in weights if "language_model" in name and "proj.weight" in name)
    return torch.cat([weights[name].detach().cpu().flatten().double() for name in names])


def by_peft(base, adapter):
    """The base's matrices, and what the adapter adds to them in fp64."""
    net = opened(base, dtype=torch.float64)
    start = linears(net.state_dict())
    merged = peft.PeftModel.from_pretrained(net, adapter).merge_and_unload()
    return start, linears(merged.state_dict()) - start


def kept(weights, start, change):
    """How far some weights have moved in the direction of a change, as a fraction of it."""
    return float((linears(weights) - start) @ change / change.square().sum())


def assert_kept_everywhere(folder, start, change):
    """Returns what rounding to the nearest bf16 would have kept."""
    plain = opened(folder).state_dict()
    assert (linears(plain) - start - change).norm() < 1e-3 * change.norm()
    for dtype in ("bfloat16", "float16"):
        cfg = settings(folder, lora_rank=4, dtype=dtype)
        agent = load.trainable(folder, cfg)
        assert kept(agent.dense(), start, change) == pytest.approx(1, abs=0.05)
        for other in (load.frozen_copy(agent, cfg), load.frozen(folder, cfg)):
            assert torch.equal(linears(other.dense()), linears(agent.dense()))
    return kept({name: x.bfloat16() for name, x in plain.items()}, start, change)


@pytest.mark.parametrize(("lr", "steps"), [(1e-4, 3), (1e-6, 40)])
def test_a_lora_warm_start_is_kept(bf16_base, tmp_path, monkeypatch, lr, steps):
    def with_adapter(policy, folder, write_whole=Policy.write_whole):
        policy.save_adapter(tmp_path)
        write_whole(policy, folder)

    monkeypatch.setattr(Policy, "write_whole", with_adapter)
    flags = {"lora_rank": 64, "dtype": "bfloat16", "sft_lr": lr, "sft_steps": steps, "sft_batch": 2}
    stage("sft", task=LEVER, model=bf16_base, **flags, out=tmp_path / "warm")
    nearest = assert_kept_everywhere(tmp_path / "warm", *by_peft(bf16_base, tmp_path))
    assert lr == 1e-4 or nearest < 0.9


def test_an_exported_merge_is_kept(bf16_base, tmp_path):
    agent = load.trainable(bf16_base, settings(bf16_base, lora_rank=4, dtype="bfloat16"))
    save(nudge(agent, 1e-4, only="lora_B"), adapter := tmp_path / "adapter")
    stage("merge", base=bf16_base, checkpoints=[adapter], method="linear", out=tmp_path / "merged")
    assert json.loads((tmp_path / "merged/config.json").read_text())["dtype"] == "float32"
    assert assert_kept_everywhere(tmp_path / "merged", *by_peft(bf16_base, adapter)) < 0.9


def test_a_16_bit_runs_teacher_is_written_on_its_unrounded_base(base, tmp_path):
    flags = {"sft_steps": 0, "iterations": 1, "lora_rank": 4, "dtype": "bfloat16", "lr": 1e-5}
    stage("train", task=LEVER, model=base, **flags, out=tmp_path / "run")
    stage("merge", base=base, checkpoints=[tmp_path / "run/agent"], out=tmp_path / "merged")
    start, wanted, got = (
        torch.cat([x.flatten() for _, x in sorted(tensors(folder).items())])
        for folder in (base, tmp_path / "merged", tmp_path / "run/teacher")
    )
    assert (got - wanted).norm() < 0.01 * (wanted - start).norm()


@pytest.mark.parametrize(("dtype", "step"), [(torch.bfloat16, 2**-7), (torch.float16, 2**-10)])
def test_stochastic_rounding_picks_a_neighbour_in_proportion(dtype, step):
    for sign in (1, -1):
        values = sign * load.rounded(torch.full([100_000], sign * (1 + step / 4)), dtype, "w").float()
        assert values.unique().tolist() == [1, 1 + step]
        assert (values > 1).float().mean() == pytest.approx(0.25, abs=0.005)
    exact = torch.tensor([0.0, 1.0, -3.5]).repeat(1000)
    assert torch.equal(load.rounded(exact, dtype, "w").float(), exact)
