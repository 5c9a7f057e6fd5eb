import math

import pytest
import torch
import transformers
from helpers import LEVER, data, nudged_copy, settings, stage, tensors
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import merge
from envs import UserError
from gtr_turbo import config, load, weights

pytestmark = pytest.mark.quick


def assert_close(got, wanted, atol=1e-6):
    torch.testing.assert_close(got, wanted, atol=atol, rtol=0)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("ties_sma_density0.8", {}),
        ("ties_ema0.5_density0.3", {"weighting": "ema", "density": 0.3}),
        ("linear_sma", {"method": "linear"}),
    ],
)
def test_equals_mergekit(name, flags, tmp_path):
    ties = data("ties")
    stage("merge", base=ties / "base", checkpoints=sorted(ties.glob("step*")), out=tmp_path / "out", **flags)
    got = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict()
    wanted = load_file(ties / "expected" / f"{name}.safetensors")
    assert_close({key: got[key] for key in wanted}, wanted)


def test_the_scale_multiplies_mergekits_delta(tmp_path):
    ties = data("ties")
    stage("merge", base=ties / "base", checkpoints=sorted(ties.glob("step*")), out=tmp_path / "out", merge_scale=1.5)
    start, got = tensors(ties / "base"), tensors(tmp_path / "out")
    for key, merged in load_file(ties / "expected" / "ties_sma_density0.8.safetensors").items():
        assert_close(got[key], start[key] + 1.5 * (merged - start[key]))


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_teacher_at_scale_0_stays_the_warm_start(base, tmp_path, lora_rank):
    stage("train", task=LEVER, model=base, sft_steps=0, lora_rank=lora_rank, merge_scale=0, iterations=1, out=tmp_path)
    assert_close(tensors(tmp_path / "teacher"), tensors(base))


def naive_ties(deltas, density, decay):
    trimmed = []
    for delta in deltas:
        least = sorted(map(abs, delta), reverse=True)[max(1, math.floor(density * len(delta))) - 1]
        trimmed.append([x if abs(x) >= least else 0 for x in delta])
    ws, result = [decay ** (len(deltas) - 1 - i) for i in range(len(deltas))], []
    for column in zip(*trimmed, strict=True):
        sign = 1 if sum(w * x for w, x in zip(ws, column, strict=True)) >= 0 else -1
        agreeing = [(w, x) for w, x in zip(ws, column, strict=True) if x * sign > 0]
        result.append(sum(w * x for w, x in agreeing) / (sum(w for w, _ in agreeing) or 1))
    return result


@given(
    st.lists(st.lists(st.integers(-3, 3), min_size=7, max_size=7), min_size=1, max_size=5),  # many ties and zeros
    st.sampled_from([0.01, 0.3, 0.8, 1.0]),
    st.sampled_from(["sma", "ema"]),
)
def test_the_running_sums_equal_the_papers_form_and_that_a_naive_loop(deltas, density, weighting):
    cfg = config.Config(density=density, weighting=weighting)
    sums = merge.Sums(torch.zeros(7), cfg)
    for delta in torch.tensor(deltas).float():
        sums.add(delta, merge.trim_threshold(delta, cfg))
    decay = 0.5 if weighting == "ema" else 1.0
    stated = merge.ties(torch.tensor(deltas).float(), decay ** torch.arange(len(deltas)).flip(0), density)
    assert_close(sums.merged(), stated)
    assert stated.tolist() == pytest.approx(naive_ties(deltas, density, decay), abs=1e-6)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_the_loops_teacher_equals_merge_py_and_moves_with_each_update(base, tmp_path, lora_rank):
    run = tmp_path / "run"
    stage("train", task=LEVER, model=base, sft_steps=0, iterations=3, keep_every=1, lora_rank=lora_rank, out=run)
    kept, merges = sorted(run.glob("checkpoints/*")), [tensors(run / "base")]
    for count in (1, 2, 3):
        stage("merge", base=run / "base", checkpoints=kept[:count], out=tmp_path / str(count))
        merges.append(tensors(tmp_path / str(count)))
        assert max((merges[-1][k] - merges[-2][k]).abs().max() for k in merges[0]) > 1e-5
    assert_close(tensors(run / "teacher"), merges[-1])


def test_kept_sums_equal_a_merge_afresh_and_read_each_checkpoint_once(base, tmp_path, monkeypatch):
    cfg, files, reads = config.Config(weighting="ema"), weights.Checkpoint(base), []
    names = [name for name in files.files if name.endswith("q_proj.weight")][:2]
    adapters = [nudged_copy(base, tmp_path / name, lora_rank=4) for name in "abc"]
    afresh = {name: merge.Checkpoints(adapters, cfg).merged_delta(name, files[name]) for name in names}

    read = weights.Checkpoint.delta
    monkeypatch.setattr(weights.Checkpoint, "delta", lambda *args: reads.append(args[1]) or read(*args))
    history = merge.Checkpoints([], cfg, room=16 * files[names[0]].numel())  # room for one tensor's sums
    for adapter in adapters:
        history.files.append(weights.Checkpoint(adapter))
        kept = {name: history.merged_delta(name, files[name]) for name in names}
    assert_close(kept, afresh, atol=0)
    assert [reads.count(name) for name in names] == [3, 1 + 2 + 3]


def test_copies_of_one_checkpoint_at_density_1_return_it(base, teacher, tmp_path):
    stage("merge", base=base, checkpoints=[teacher] * 3, density=1, out=tmp_path / "out")
    assert_close(tensors(tmp_path / "out"), tensors(teacher))


def test_an_adapter_merges_as_peft_merges_it(base, tmp_path):
    import peft

    net = transformers.AutoModelForImageTextToText.from_pretrained(base)
    lora = peft.LoraConfig(
        r=4, lora_alpha=6, use_rslora=True, target_modules=["q_proj", "qkv"], init_lora_weights=False
    )
    wrapped = peft.get_peft_model(net, lora)
    wrapped.save_pretrained(tmp_path / "adapter")
    stage("merge", base=base, checkpoints=[tmp_path / "adapter"], density=1, out=tmp_path / "out")
    wanted = wrapped.merge_and_unload().state_dict()
    assert_close(transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "out").state_dict(), wanted)
    (tmp_path / "whole").mkdir()
    load.from_files(tmp_path / "adapter", settings(base)).write_whole(tmp_path / "whole")
    assert_close(tensors(tmp_path / "whole"), tensors(tmp_path / "out"))


def test_scaling_a_up_and_b_down_changes_nothing(base, tmp_path):
    adapters = [nudged_copy(base, tmp_path / name, lora_rank=4) for name in "ab"]
    stage("merge", base=base, checkpoints=adapters, out=tmp_path / "before")
    scaled = {name: t * (8 if "lora_A" in name else 1 / 8) for name, t in tensors(adapters[0]).items()}
    save_file(scaled, adapters[0] / "adapter_model.safetensors")
    stage("merge", base=base, checkpoints=adapters, out=tmp_path / "after")
    assert_close(tensors(tmp_path / "after"), tensors(tmp_path / "before"))


def test_sharded_tied_bf16_folders(tmp_path, monkeypatch):
    shape = {
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "vocab_size": 50,
    }
    nets = []
    for i, shard in enumerate(["2KB", "5KB", "1GB"]):
        torch.manual_seed(i)
        nets.append(
            transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape, tie_word_embeddings=True)).bfloat16()
        )
        nets[-1].save_pretrained(tmp_path / str(i), max_shard_size=shard)
    monkeypatch.setattr(weights, "SHARD_BYTES", 4000)
    stage(
        "merge",
        base=tmp_path / "0",
        checkpoints=[tmp_path / "1", tmp_path / "2"],
        method="linear",
        out=tmp_path / "out",
    )
    assert len(list(tmp_path.glob("out/*.safetensors"))) > 2
    a, b = (net.float().state_dict() for net in nets[1:])
    got = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict()
    assert_close(got, {name: (a[name] + b[name]) / 2 for name in a})


NORM = "model.norm.weight"


@pytest.mark.parametrize(
    ("lora_rank", "damage", "message"),
    [
        (0, lambda t: t.pop(NORM), "norm.weight is missing"),
        (0, lambda t: t.update({NORM: torch.ones(3)}), f"model.safetensors: the tensor {NORM} has shape"),
        (0, lambda t: t[NORM].fill_(math.nan), f"model.safetensors: the tensor {NORM} holds NaN"),
        (4, lambda t: t.update({"x.lora_A.weight": torch.ones(4, 3)}), "x.lora_A.weight has no counterpart"),
        (4, lambda t: t.pop(next(iter(t))), "not half of a pair"),
    ],
)
def test_a_bad_checkpoint_is_named_and_leaves_no_output(base, tmp_path, lora_rank, damage, message):
    bad = nudged_copy(base, tmp_path / "bad", lora_rank=lora_rank)
    content = tensors(bad)
    damage(content)
    save_file(content, next(bad.glob("*.safetensors")))
    with pytest.raises(UserError, match=message):
        stage("merge", base=base, checkpoints=[bad], out=tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["bad"]


def test_an_adapter_for_another_base_is_refused(base, tmp_path):
    adapter, other = nudged_copy(base, tmp_path / "adapter", lora_rank=4), nudged_copy(base, tmp_path / "other")
    for _ in ("by its fingerprint", "by the base that PEFT records"):
        with pytest.raises(UserError, match="was trained on"):
            stage("merge", base=other, checkpoints=[adapter], out=tmp_path / "out")
        save_file(tensors(adapter), adapter / "adapter_model.safetensors")
