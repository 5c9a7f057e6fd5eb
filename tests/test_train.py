"""The loop and the stages as commands."""

import json

import pytest
import torch
import transformers
from helpers import LEVER, argv, assert_same_weights, metrics, nudge, play, python, save, settings, stage, tensors

import merge
import train
from gtr_turbo import load
from gtr_turbo.score import score_rollouts

pytestmark = pytest.mark.quick


def test_a_run_keeps_the_contract_and_exports_what_it_trained(base, tmp_path):
    run = tmp_path / "a run"
    summary = python(
        "train.py",
        *argv(task=LEVER, model=base, sft_steps=0, eval_episodes=4, lora_rank=4, lr=3e-3, estimator="abs", out=run),
    )
    assert summary["sampler"] == "transformers"
    lines = metrics(run)
    assert [line["iteration"] for line in lines] == [0, 1, 2]
    assert all({"success", "return", "turns", "teacher_kl", "logprob_gap", "seconds"} <= set(line) for line in lines)
    assert all({"eval_success", "teacher_success"} <= set(line) for line in (lines[0], lines[2]))
    assert lines[1]["teacher_kl"] < 1e-5 < lines[2]["teacher_kl"] and max(m["logprob_gap"] for m in lines[1:]) < 1e-3
    assert json.loads((run / "config.json").read_text())["versions"]["torch"] == torch.__version__.split("+")[0]

    # Here, in another process: the exported adapter is the trainer's state, by our loader and by transformers' own.
    cfg = settings(base, lora_rank=4)
    trained = load.trainable(run / "base", cfg)
    state = tensors(run / "state" / "0002")
    trained.net.load_state_dict({name: state[f"agent.{name}"] for name in trained.trainable()}, strict=False)
    episodes = play(trained, cfg)
    assert score_rollouts(load.from_files(run / "agent", cfg), None, episodes, cfg) < 1e-4
    assert score_rollouts(load.from_files(run / "base", cfg), None, episodes, cfg) > 1e-2
    ids = torch.tensor([[1, 2, 3]])
    opened = {
        name: transformers.AutoModelForImageTextToText.from_pretrained(run / name) for name in ("agent", "teacher")
    }
    torch.testing.assert_close(opened["agent"](ids).logits, trained.net(ids).logits)


@pytest.mark.parametrize("how", ["kl", "sft"])
def test_the_stages_chain_by_files(base, tmp_path, how):
    out = {name: tmp_path / name for name in ("played", "guided", "agent", "merged", "played2", "guided2", "agent2")}
    assert stage("rollout", task=LEVER, model=base, train=True, out=out["played"])["episodes"] == 12
    first = stage("guidance", rollouts=out["played"], model=base, teacher=base, guidance=how, out=out["guided"])
    stats = stage("ppo", rollouts=out["guided"], model=base, out=out["agent"])
    stage("merge", base=base, checkpoints=[out["agent"]], out=out["merged"])
    stage("rollout", task=LEVER, model=out["agent"], train=True, seed=1, out=out["played2"])
    second = stage(
        "guidance", rollouts=out["played2"], model=out["agent"], teacher=out["merged"], guidance=how, out=out["guided2"]
    )
    assert stage("ppo", rollouts=out["guided2"], model=out["agent"], out=out["agent2"])["logprob_gap"] < 1e-3
    assert first["teacher_kl"] < 1e-5 < second["teacher_kl"] if how == "kl" else stats["target_loss"] > 0
    assert tensors(out["agent2"] / "learner")["adam.value_head.0.weight.step"] == 4  # it went on from the first two


def test_the_dagger_store_keeps_the_targets_of_all_iterations(base, tmp_path, monkeypatch):
    sizes, update = [], train.ppo.update
    monkeypatch.setattr(train.ppo, "update", lambda *given: sizes.append(len(given[2])) or update(*given))
    stage("train", task=LEVER, model=base, sft_steps=0, guidance="sft", out=tmp_path)
    first, second = (line["targets"] for line in metrics(tmp_path)[1:])
    assert sizes == [first, first + second] and first > 0


def test_a_static_teacher_stays_the_base(base, tmp_path):
    stage("train", task=LEVER, model=base, sft_steps=0, teacher="static", out=tmp_path)
    assert_same_weights(tmp_path / "teacher", base)


def test_the_bf16_base_stays_bit_identical_as_agent_and_teacher_take_turns_and_a_tiny_delta_survives(base, tmp_path):
    cfg = settings(base, lora_rank=4, dtype="bfloat16", episodes=1, max_new_tokens=1)
    agent = nudge(load.trainable(base, cfg), 1e-4, only="lora_B")
    before = {name: tensor.clone() for name, tensor in agent.dense()}
    save(agent, tmp_path / "adapter")
    teacher = load.frozen_copy(agent, cfg)
    history = merge.AdapterHistory(teacher, merge.Checkpoints([tmp_path / "adapter"], cfg))
    for _ in range(10):
        history.merged()
        play(teacher, cfg)
        merged = dict(teacher.dense())
        torch.testing.assert_close(dict(agent.dense()), before, atol=0, rtol=0)
        history.free()
        play(agent, cfg)
    torch.testing.assert_close(dict(agent.dense()), before, atol=0, rtol=0)
    name = "model.language_model.layers.0.mlp.up_proj.weight"
    assert (merged[name] != before[name]).float().mean() == pytest.approx(0.8, abs=0.01)
    assert (merged[name].bfloat16() != before[name]).float().mean() < 0.5  # what folding would have kept
    assert teacher.net.lm_head.weight is agent.net.lm_head.weight

    history.merged()
    save(teacher, tmp_path / "teacher")
    stored = name.replace(".language_model", "")
    written, delta = tensors(tmp_path / "teacher")[stored] - tensors(base)[stored], merged[name] - before[name]
    assert (written - delta).norm() < 0.01 * delta.norm()
