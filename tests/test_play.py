import json

import pytest
from helpers import LEVER, QUIZ, ROOT, TALK, process, stage, without_torch
from PIL import Image

import play
from envs import UserError
from gtr_turbo import records


@pytest.mark.quick
def test_the_expert_plays_without_torch_and_the_pictures_are_saved(tmp_path):
    done = without_torch("play.py", "--task", "numberline", "--out", tmp_path)
    assert json.loads(done.stdout.splitlines()[-1])["success"] == 1
    assert "warning:" not in done.stderr
    assert str(tmp_path / "1-1-1.png") in done.stdout and Image.open(tmp_path / "1-1-1.png").size == (300, 300)


def test_a_person_plays_and_a_reply_cannot_steer_the_terminal(tmp_path):
    typed = "\x1b[2J\n" + '{"action": \\\n"a"}\n'
    out = process("play.py", "--task", TALK, "--player", "keyboard", "--out", tmp_path, typed=typed).stdout
    assert "\x1b" not in out
    assert out.index("does not parse") < out.index("action   a\nreward   1") < out.index("stopped")


def test_a_tasks_traceback_comes_through_and_an_unseeded_task_is_warned_of(tmp_path):
    source = (ROOT / "tests/toy.py").read_text()
    (tmp_path / "bug.py").write_text(source.replace("self.left -= 1", "self.left /= 0"))
    (tmp_path / "loose.py").write_text(
        source.replace('"!" * self.rng.randrange(3)', "str(random.SystemRandom().random())")
    )
    for name, said in {"bug": "self.left /= 0", "loose": "warning: the same seed"}.items():
        assert said in process("play.py", "--task", f"{tmp_path}/{name}.py:Lever", "--out", tmp_path / name).stderr


def test_the_experts_score_is_never_given_as_a_models(base, tmp_path):
    with pytest.raises(UserError, match=r"cannot run the model .* rollout\.py"):
        stage("play", task=LEVER, model=base)
    assert stage("play", task=LEVER, model=base, player="expert", out=tmp_path)["player"] == "expert"


def test_it_says_how_the_file_and_the_reward_were_understood(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("Problem,Solution,Level\n2 + 2?,4,1\n")
    (tmp_path / "mine.py").write_text("def f(completions, solution): return [0.5]")
    flags = {"task": "dataset", "data": tmp_path / "a.csv", "task_option": {"reward": f"{tmp_path}/mine.py:f"}}
    summary = stage("play", **flags, out=tmp_path / "out")
    shown = "".join(capsys.readouterr())
    for line in ("question=problem, answer=solution", "f was given solution = ['4']", "f returned 0.5", "no score is"):
        assert line in shown
    assert summary["success"] is None and "interval" not in summary


def test_a_model_at_an_endpoint_sees_the_conversation(server, tmp_path):
    server.answer = lambda body: {"content": '{"action": "a"}'}
    summary = stage("play", task=TALK, player="a-model", episodes=1, out=tmp_path)
    assert (summary["return"], summary["success"]) == (4, 1)
    assert [message["role"] for message in server.requests[-1]["messages"]] == ["user", "assistant"] * 3 + ["user"]
    parts = [part for message in server.requests[-1]["messages"][::2] for part in message["content"]]
    assert sum(part["type"] == "image_url" for part in parts) == len(list(tmp_path.glob("*.png"))) > 0


@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize("task", [LEVER, QUIZ], ids=["endless", "finite, in groups"])
def test_it_plays_the_episodes_that_rollout_py_does_but_one_of_each_group(base, tmp_path, monkeypatch, task, train):
    shown, aloud = [], play.play
    monkeypatch.setattr(play, "play", lambda *given: shown.append(given[2]) or aloud(*given))
    flags = {"task": task, "seed": 3, "train": train}
    stage("rollout", **flags, model=base, episodes=8, out=tmp_path / "rollouts")
    episodes, _ = records.load(tmp_path / "rollouts", records.read_header(tmp_path / "rollouts")["tokenizer"])
    wanted = [(first.seed, first.options) for first, *_ in records.groups_of(episodes)]
    stage("play", **flags, episodes=len(wanted), out=tmp_path / "pictures")
    assert [(episode.seed, episode.options) for episode in shown] == wanted and len(wanted) > 1
