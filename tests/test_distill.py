import dataclasses
import math
import shutil

import pytest
import torch
import transformers
from helpers import LEVER, TALK, assert_same_run, metrics, play, settings, stage

import ppo
import train
from envs import UserError
from gtr_turbo import load, nano, score, turnopd
from gtr_turbo.learner import Learner
from gtr_turbo.records import Episode, Row, rows_of
from gtr_turbo.score import ForwardPass, Sampling, score_rollouts
from gtr_turbo.settings import resolve


def test_top_k_by_hand():
    student, teacher = torch.tensor([[[0.1, 0.6, 0.3]], [[0.8, 0.05, 0.15]]]).log()
    assert score.top_kl(student, teacher, 2).item() == pytest.approx(2 / 3 * math.log(8 / 3) + math.log(4 / 9) / 3)


def gradient(learner, teacher, rows, cfg, **changes):
    learner.teacher = teacher
    loss = ppo.backward(learner, rows, [], dataclasses.replace(cfg, **changes))["loss"]
    flat = torch.cat([param.grad.flatten() for param in learner.params.values()])
    learner.optimiser.zero_grad()
    return loss, flat


@pytest.mark.quick
def test_exact_equals_a_naive_loop_and_topk_over_the_whole_vocabulary(base, teacher, monkeypatch):
    cfg = settings(base, task=TALK, algo="opd", episodes=4, temperature=0.8, token_budget=100)
    learner, teacher = Learner(load.trainable(base, cfg), cfg), load.frozen(teacher, cfg)
    episodes, wanted = play(learner.agent, cfg), 0
    turnopd.weigh_turns(episodes, 0.7)
    for row in rows_of(episodes):
        for turn in row.turns:
            for at in range(turn.start, turn.end):
                prompt = Row(row.ids[:at], row.pictures[: turn.pictures])
                prompt.reply([0])
                p, q = (ForwardPass(x, [prompt], Sampling(0.8)).log_softmax(slice(1)) for x in (learner.agent, teacher))
                wanted += turn.weight * torch.nn.functional.kl_div(q, p, log_target=True, reduction="sum").item()
    exact = gradient(learner, teacher, rows_of(episodes), cfg, estimator="exact")
    assert exact[0] == pytest.approx(wanted, rel=1e-4) and wanted > 0.001
    monkeypatch.setattr(score, "CHUNK_LOGITS", 1000)  # three tokens' logits at a time
    whole = gradient(learner, teacher, rows_of(episodes), cfg, top_k=10**6)
    torch.testing.assert_close(whole, exact, atol=1e-5, rtol=1e-4)
    assert abs(gradient(learner, teacher, rows_of(episodes), cfg, top_k=2)[0] - wanted) > 0.1 * wanted


def test_sampled_has_exacts_gradient_in_expectation(base, teacher):
    """The expectation is taken in full: a row for each id that could be sampled, weighted by its probability."""
    cfg = settings(base, algo="opd", episodes=1, temperature=1.5)
    learner, teacher = Learner(load.trainable(base, cfg), cfg), load.frozen(teacher, cfg)
    played, chat = play(learner.agent, cfg)[0].rows[0], learner.agent.chat
    rows = []
    for token in set(range(chat.vocab)) - set(chat.banned):
        rows.append(Row(played.ids[: played.turns[0].start + 1], played.pictures))
        rows[-1].reply([token], sampled=[0.0])
    score_rollouts(learner.agent, None, [Episode(0, 0, 0, 0, rows)], cfg)
    for row in rows:
        row.turns[0].weight = math.exp(row.turns[0].logprobs[0])
    sampled, exact = (gradient(learner, teacher, rows, cfg, estimator=name) for name in ("sampled", "exact"))
    assert exact[1].norm() > 0.01
    torch.testing.assert_close(sampled, exact, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("estimator", ["topk", "exact", "sampled"])
def test_a_student_nears_a_larger_teacher_of_another_architecture(text_model, tmp_path, estimator):
    sizes = nano.TEXT | {"hidden_size": 192, "num_hidden_layers": 1, "vocab_size": 320}  # padded further, too
    torch.manual_seed(0)
    net = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**sizes, initializer_range=0.05))
    net.lm_head.weight.data[:40] = 0.2 * net.model.embed_tokens.weight.data.mean(0)
    net.model.embed_tokens.weight.data += 1  # so that it likes some ids wherever it is
    net.save_pretrained(tmp_path / "teacher")
    transformers.AutoTokenizer.from_pretrained(text_model).save_pretrained(tmp_path / "teacher")
    flags = {
        "task": "numberline",
        "task_option": {"text": "true"},
        "model": text_model,
        "teacher": tmp_path / "teacher",
    }
    sizes = {"sft_steps": 0, "iterations": 8, "episodes": 8, "max_new_tokens": 16, "eval_episodes": 0, "lora_rank": 0}
    rest = {"lr": 3e-3, "context": 512, "schedule": "tcod", "tcod_eta": 9, "sampler": "transformers"}
    stage("train", **flags, **sizes, **rest, algo="opd", estimator=estimator, out=tmp_path / "run")
    lines = metrics(tmp_path / "run")[1:]
    assert lines[-1]["teacher_kl"] < 0.7 * lines[0]["teacher_kl"]


def test_the_cap_cuts_training_but_not_evaluation_and_survives_a_resume(base, teacher, tmp_path, monkeypatch):
    flags = {"task": TALK, "model": base, "algo": "opd", "teacher": teacher, "sft_steps": 0, "iterations": 6}
    flags |= {"episodes": 4, "eval_episodes": 2}
    evaluated, evaluate, iterate = [], train.Trainer.evaluate, train.Trainer.iterate
    monkeypatch.setattr(train.Trainer, "evaluate", lambda *a: evaluated.append(evaluate(*a)) or evaluated[-1])
    stage("train", **flags, out=tmp_path / "whole")
    lines = metrics(tmp_path / "whole")[1:]
    assert [line["cap"] for line in lines[:3]] == [4] * 3 and all(line["turns"] == line["cap"] for line in lines)
    assert lines[-1]["cap"] < 4 and {played["turns"] for played in evaluated} == {4}

    monkeypatch.setattr(train.Trainer, "iterate", lambda self, i: iterate(self, i) if i < 5 else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        stage("train", **flags, out=tmp_path / "resumed")
    monkeypatch.setattr(train.Trainer, "iterate", iterate)
    stage("train", **flags, out=tmp_path / "resumed")
    assert_same_run(tmp_path / "whole", tmp_path / "resumed")


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_the_runs_own_merge_can_teach_once_something_else_moves_the_student(base, tmp_path, lora_rank):
    flags = {
        "sft_steps": 0,
        "iterations": 3,
        "lr": 5e-3,
        "minibatches": 1,
        "guidance": "corrector",
        "lora_rank": lora_rank,
    }
    stage("train", task=LEVER, model=base, algo="opd", teacher="merged", **flags, out=tmp_path)
    first, *_, last = (line["teacher_kl"] for line in metrics(tmp_path)[1:])
    assert abs(first) < 1e-6 and last > 1e-5


def test_distilling_by_hand(base, teacher, tmp_path):
    stage("rollout", task=LEVER, model=base, train=True, algo="opd", out=tmp_path / "played")
    flags = {"rollouts": tmp_path / "played", "model": base, "out": tmp_path / "out"}
    with pytest.raises(UserError, match="--teacher M"):
        stage("ppo", **flags)
    assert stage("ppo", **flags, teacher=teacher, estimator="exact")["loss"] > 0.01


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"schedule": "tcod"}, "--algo opd"),
        ({"estimator": "topk"}, "does not go with"),
        ({"algo": "opd", "estimator": "k3"}, "does not go with"),
        ({"algo": "opd", "guidance": "kl"}, "no reward"),
        ({"algo": "opd", "schedule": "vanilla", "turn_weights": False}, "--schedule turnopd"),
    ],
)
def test_contradictions_are_refused(flags, words):
    with pytest.raises(UserError, match=words):
        resolve("train", {"task": LEVER, **flags})


def test_a_teacher_must_be_named_and_end_its_replies_alike_but_need_not_see(text_model, tmp_path):
    flags = {"task": "numberline", "algo": "opd", "sft_steps": 0, "iterations": 1, "episodes": 2, "eval_episodes": 0}
    flags |= {"context": 512, "sampler": "transformers", "model": tmp_path / "nano", "out": tmp_path / "run"}
    flags["model"].mkdir()
    nano.create(flags["model"], [], 0)
    with pytest.raises(UserError, match="needs --teacher"):
        stage("train", **flags)
    with pytest.raises(UserError, match="reads only text"):
        stage("train", **flags, teacher=text_model)
    flags["task_option"] = {"text": "true"}
    assert stage("train", **flags, teacher=text_model)["teacher_kl"] > 0

    template = shutil.copytree(text_model, tmp_path / "other") / "chat_template.jinja"
    template.write_text(template.read_text().replace("<|end|>", "<|video_pad|>"))
    shutil.rmtree(tmp_path / "run/state")
    (tmp_path / "run/metrics.jsonl").unlink()  # as if it had stopped just after the warm start
    with pytest.raises(UserError, match="has another chat template"):
        stage("train", **flags, teacher=template.parent)


@pytest.mark.parametrize(("algo", "iterations"), [("ppo", 20), ("opd", 100)])
def test_a_recipe_may_give_distillation_its_own_length(algo, iterations):
    assert resolve("train", {"task": "alfworld-text", "algo": algo}, gpu=True).iterations == iterations
