"""EZPoints, NumberLine, Blackjack and the Gymnasium adapter."""

import itertools
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path

import gymnasium
import pytest
from gymnasium.envs.toy_text import blackjack as reference
from helpers import stage

import envs
from envs import blackjack
from envs.common import cards


def test_ezpoints_deals_only_solvable_hands_and_truncates_at_the_7th_action():
    env, seconds = envs.make("ezpoints"), Counter()
    for seed in range(600):
        env.reset(seed=seed)
        seconds[env.ranks[1]] += env.ranks[0] == 3
        assert env.ranks[0] >= 2 and [env.step(symbol)[1] for symbol in (*env.plan(), "=")] == [0, 0, 0, 10]
    assert set(+seconds) == {4, 9} and env.parse('{"action": "-"}')[0] is None
    env.reset(seed=0)
    assert [env.step("+")[1:4] for _ in range(7)] == [(0, False, False)] * 6 + [(-1, False, True)]


def test_numberline_by_hand():
    env = envs.make("numberline")
    env.reset(seed=0)
    env.position, env.target = 1, 3
    steps = [env.step(action)[1:3] for action in ["-", "-", None, "+", "+", "+"]]
    assert steps == [(-1, False)] * 3 + [(0, False)] * 2 + [(1, True)]
    env.reset(seed=0)
    assert [env.step(None)[3] for _ in range(10)] == [False] * 9 + [True]


def test_blackjack_equals_gymnasiums_on_the_same_cards(monkeypatch):
    ours, theirs, rng = (
        envs.make("blackjack", text=True),
        reference.BlackjackEnv(natural=False, sab=False),
        random.Random(0),
    )
    for _ in range(2000):
        a, b = itertools.tee(iter(lambda: rng.randint(1, 13), None))
        monkeypatch.setattr(ours, "draw", lambda a=a: (next(a), 0))
        monkeypatch.setattr(reference, "draw_card", lambda _, b=b: cards.value(next(b)))
        ours.reset(seed=0)
        (worth, shown, _), done = theirs.reset(seed=0)[0], False
        while not done:
            assert (blackjack.total(*blackjack.held(ours.player)), ours.seen()["dealer"]) == (worth, shown)
            hit = rng.random() < 0.5
            (worth, shown, _), reward, done, _, _ = theirs.step(int(hit))
            assert ours.step("hit" if hit else "stand")[1:3] == (reward, done)


def test_blackjacks_expert_has_the_known_optimum():
    deals = list(itertools.product(blackjack.DRAWS, repeat=3))
    assert sum(blackjack.best(a + b, 1 in (a, b), shown)[0] for a, b, shown in deals) / len(deals) == pytest.approx(
        -0.047, abs=5e-4
    )


FROZEN_LAKE = {"kwargs": '{"is_slippery": false}', "actions": "left,down,right,up"}


def test_frozen_lake_plays_as_gymnasiums_own():
    env, own = envs.make("gym", **FROZEN_LAKE), gymnasium.make("FrozenLake-v1", is_slippery=False)
    pictures = {env.reset(seed=0)[0].pictures[0].tobytes()}
    own.reset(seed=0)
    for name in ["down", "down", "right", "down", "right", "right"]:
        observation, *outcome, info = env.step(name)
        assert tuple(outcome) == own.step(["left", "down", "right", "up"].index(name))[1:4]
        pictures.add(observation.pictures[0].tobytes())
    assert info["success"] and len(pictures) == 7
    with pytest.raises(envs.UserError, match="needs discrete actions"):
        envs.make("gym", id="Pendulum-v1")


def test_a_task_without_demonstrations_skips_the_warm_start_and_says_so(tmp_path, capsys):
    options = {"kwargs": '{"max_episode_steps": 2}'}
    flags = {"iterations": 1, "episodes": 2, "eval_episodes": 0, "sampler": "transformers", "out": tmp_path}
    assert stage("train", task="gym", task_option=options, model="nano", **flags)["turns"] == 2
    assert "no demonstrations, so the warm start is skipped" in capsys.readouterr().err


def test_the_card_games_import_none_of_the_code_for_users_files():
    code = "import sys, envs, envs.common.pool; [envs.make(name) for name in list(envs.TASKS)[:4]]; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=Path(envs.__file__).parent.parent, text=True)
    assert "envs.blackjack" in loaded and "envs.data" not in loaded
