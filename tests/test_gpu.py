"""The GPU's results against the CPU's, in fp32. All other tests hide the GPU; these give it back to a new process."""

import pytest
import torch
from helpers import GPUS, LEVER, argv, nudged_copy, python, stage, tensors

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="needs a CUDA GPU")]


def on_gpu(script, **flags):
    return python(f"{script}.py", *argv(**flags), CUDA_VISIBLE_DEVICES=GPUS)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_guidance_and_the_update_equal_the_cpus(base, tmp_path, lora_rank):
    stage("rollout", task=LEVER, model=base, train=True, out=tmp_path / "played")
    flags = {"rollouts": tmp_path / "played", "model": base, "teacher": nudged_copy(base, tmp_path / "teacher")}
    flags |= {"placement": "loss", "beta": 1, "lora_rank": lora_rank, "dtype": "float32"}
    cpu, gpu = stage("ppo", **flags, out=tmp_path / "cpu"), on_gpu("ppo", **flags, out=tmp_path / "gpu")
    assert gpu["logprob_gap"] < 5e-3  # to what the CPU sampled. Convolutions take TF32
    for name in ("entropy", "thought_kl", "value_loss", "grad_norm"):
        assert gpu[name] == pytest.approx(cpu[name], rel=0.02), name


def test_a_merge_equals_the_cpus(base, tmp_path):
    flags = {"base": base, "checkpoints": [nudged_copy(base, tmp_path / name) for name in "abc"], "density": 0.3}
    stage("merge", **flags, out=tmp_path / "cpu")
    on_gpu("merge", **flags, out=tmp_path / "gpu")
    torch.testing.assert_close(tensors(tmp_path / "gpu"), tensors(tmp_path / "cpu"), atol=1e-6, rtol=0)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_the_preflight_passes_in_16_bits(tmp_path, lora_rank):
    flags = {"task": LEVER, "model": "nano", "sampler": "auto", "lora_rank": lora_rank, "eval_episodes": 4}
    assert on_gpu("train", **flags, placement="loss", preflight=True, out=tmp_path / "run")["projected_seconds"] > 0
