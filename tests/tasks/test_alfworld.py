import json
import subprocess
import sys
import threading

import pytest
import thor
from helpers import data, metrics, stage

import envs
from envs import UserError
from envs.alfworld import KINDS
from envs.common import pool, validation

pytest.importorskip("alfworld", reason="needs the alfworld extra")


@pytest.mark.slow
def test_the_expert_wins_all_32_games_through_our_env_and_parser():
    env, argv, won = envs.make("alfworld-text", data=str(data("alfworld"))), list(sys.argv), []
    for split in ("valid_train", "valid_seen", "valid_unseen"):
        env.games = envs.make("alfworld-text", data=str(data("alfworld")), split=split).games
        for problem in range(len(env.games)):
            env.reset(seed=0, options={"problem": problem})
            while not ((played := validation.play(env, env.demonstrate())).terminated or played.truncated):
                pass
            won += [played.info["kind"]] * played.info["success"]
    assert len(won) == 32 and set(won) == set(KINDS) and sys.argv == argv


def test_whole_commands_match_and_the_expert_plans_again_after_a_detour(monkeypatch):
    monkeypatch.setenv("ALFWORLD_DATA", str(data("alfworld")))
    env = envs.make("alfworld-text", types="pick_heat_then_place_in_recep")
    assert env.problems == 1 and "Your task is to" in env.reset(seed=0)[0].text
    planned = env.parse(env.demonstrate())[0]
    detour = next(command for command in env.commands if command.startswith("go to") and command != planned)
    assert env.step(detour + "00")[0].text.startswith("Nothing happens.")
    assert env.step(f" {detour.upper()} ")[0].text.startswith("You arrive")
    assert any(validation.play(env, env.demonstrate()).info["success"] for _ in range(12))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": "absent"}, "holds no solvable"),
        ({"split": "test"}, "check --data and --split"),
        ({"types": "x"}, "unknown task type"),
    ],
)
def test_bad_data_is_explained(options, message):
    with pytest.raises(UserError, match=message):
        envs.make("alfworld-text", **{"data": str(data("alfworld"))} | options)


def test_nano_trains_in_workers_and_evaluation_plays_each_game_once(tmp_path):
    flags = {
        "task": "alfworld-text",
        "data": data("alfworld"),
        "task_option": {"types": ",".join(KINDS[3:5])},
        "sampler": "transformers",
    }
    stage(
        "train",
        **flags,
        model="nano",
        sft_steps=3,
        iterations=1,
        episodes=2,
        eval_episodes=0,
        context=900,
        out=tmp_path / "run",
    )
    assert metrics(tmp_path / "run")[1]["ends"] == {"overflow": 2}
    found = stage("rollout", **flags, model=tmp_path / "run" / "agent", context=900, out=tmp_path / "test")
    assert found["episodes"] == 2 and list(found["by_kind"]) == sorted(KINDS[3:5])


@pytest.fixture
def visual(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
    thor.install(monkeypatch)
    return lambda **options: envs.make("alfworld", data=str(data("alfworld")), **options)


def test_the_visual_form_shows_no_description_and_pays_as_the_paper_does(visual):
    env = visual()
    assert env.reset(seed=0)[0].pictures[0].getpixel((0, 0)) == (200, 100, 0)
    steps = [env.step(a) for a in ("go to cabinet 10", "take mug 1 from desk 1", None, "move mug 1 to shelf 1")]
    assert [step[1:3] for step in steps] == [(-1, False), (0.5, False), (-0.5, False), (51, True)]
    text = steps[1][0].text
    assert "put a mug in shelf" in text and "; take mug 1 from desk 1\nCommands: look" in text and "SECRET" not in text


def test_the_visual_forms_expert_puts_things_down(visual):
    verbs = [json.loads(reply)["action"][:4] for _, reply in validation.expert_episode(visual(), 0, {})[0]]
    assert verbs == ["look", "take", "move"]  # alfworld's expert always looks first


@pytest.mark.parametrize(
    ("train", "actions", "turns", "last"),
    [
        (True, ["look"], 5, (-3, True, False)),
        (True, ["look", "go to cabinet 1"], 41, (-3, False, True)),
        (False, ["look"], 50, (0, False, True)),
    ],
)
def test_the_visual_forms_limits(visual, train, actions, turns, last):
    env = visual(train=train)
    env.reset(seed=0)
    steps = [env.step(actions[turn % len(actions)])[1:4] for turn in range(turns)]
    assert steps == [(0, False, False)] * (turns - 1) + [last]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_crash_in_the_simulators_thread_loses_one_episode(visual):
    many = pool.Pool("alfworld", {"data": str(data("alfworld"))}, 10)
    start, crash = (0, validation.start, (0, {})), (0, validation.play, ('{"action": "crash"}',))
    _, fault, again = many.run([start, crash, start])
    assert "thread has died" in fault.message and isinstance(again, envs.Observation)


def test_a_sofa_keeps_its_name(visual):
    from alfworld.agents.utils.misc import extract_admissible_commands_with_heuristics as commands

    visual().reset(seed=0)
    seen = "You see a sofa 1, and a shelf 2.", "You see a spatula 3.", ""
    assert {"go to shelf 2", "take spatula 3 from sofa 1"} <= set(commands(*seen, "sofa 1", []))
    assert {"go to sofa 1", "take spatula 3 from shelf 2"} <= set(commands(*seen, "shelf 2", []))


def test_a_game_that_is_won_at_reset_ends_at_its_first_step(visual, monkeypatch):
    monkeypatch.setattr(thor.ThorEnv, "get_goal_satisfied", lambda self: True)
    env = visual()
    env.reset(seed=0)
    assert env.step("look")[4]["success"]


def test_why_unity_cannot_start_is_said_at_once(visual, monkeypatch):
    def start(self, **_):  # as AI2-THOR's does
        threading.Thread(target=subprocess.check_call, args=["false"]).start()
        threading.Event().wait(30)

    monkeypatch.setattr(thor.ThorEnv, "__init__", start)
    with pytest.raises(RuntimeError, match=r"Unity cannot start; .* exit status 1"):
        visual().reset(seed=0)


def test_nano_trains_on_the_visual_form(visual, tmp_path):
    flags = {
        "sft_steps": 2,
        "sft_batch": 2,
        "iterations": 1,
        "episodes": 2,
        "eval_episodes": 0,
        "env_workers": 0,
        "max_new_tokens": 4,
    }
    assert (
        stage(
            "train", task="alfworld", model="nano", data=data("alfworld"), sampler="transformers", out=tmp_path, **flags
        )["turns"]
        == 5
    )


def test_valid_train_stands_in_for_training_alone_and_says_so(tmp_path):
    (game := tmp_path / "valid_train/pick_and_place_simple-1/trial").mkdir(parents=True)
    (game / "game.tw-pddl").write_text('{"solvable": true}')
    assert envs.make("alfworld-text", train=True, data=str(tmp_path)).remark.endswith("valid_train")
    for split in ("", "train"):
        with pytest.raises(UserError, match="holds no solvable"):
            envs.make("alfworld-text", data=str(tmp_path), split=split)
