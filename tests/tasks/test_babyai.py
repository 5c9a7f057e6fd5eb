import json

import numpy as np
import pytest

import envs
from envs import UserError
from envs.common import validation

pytest.importorskip("minigrid", reason="needs the babyai extra")


@pytest.mark.parametrize("level", ["GoToObj", "BabyAI-GoToLocal-v0", "PickupLoc", "PutNextLocal"])
def test_the_bot_wins_and_its_thoughts_pass_the_checks(level):
    env = envs.make("babyai", id=level, tile=4)
    for seed in range(5):
        turns, lost = validation.expert_episode(env, seed, {})
        assert turns and not lost and turns[0][0].text.endswith(f"Mission: {env.level.mission}")
        env.reset(seed=seed)
        assert all(all(validation.play(env, reply).checks.values()) for _, reply in turns)


def test_a_thought_is_true_of_the_pixels():
    """In GoToObj, the one thing is all that has a colour, apart from the agent."""
    env, seen = envs.make("babyai", id="GoToObj", tile=8), 0
    for seed in range(40):
        picture = np.asarray(env.reset(seed=seed)[0].pictures[0], int)
        coloured = np.ptp(picture, axis=2).reshape(7, 8, 7, 8).max(axis=(1, 3)) > 30  # [row, column]
        coloured[6, 3] = False
        if "grey" in env.level.mission:
            continue
        places = [f"{6 - y} ahead, {abs(x - 3)} {'left' if x < 3 else 'right'}" for y, x in np.argwhere(coloured)]
        assert [json.loads(env.demonstrate())["target"]] == (places or ["out of view"])
        assert env.judge('{"front": "red door", "target": "9 ahead, 0 left"}') == {
            "front_seen": False,
            "target_seen": False,
        }
        seen += bool(places)
    assert seen > 5


def test_the_bot_takes_over_after_the_agents_own_moves():
    env = envs.make("babyai", id="GoToLocal")
    env.reset(seed=3)
    for action in ("left", "left", None, "right"):
        env.demonstrate()
        assert not env.step(action)[2]
    while not (played := validation.play(env, env.demonstrate())).terminated:
        assert not played.truncated
    assert played.info["success"] and 0 < played.reward < 1


def test_progress_is_paid_in_training_alone_and_sums_to_the_shortest_way():
    """The shortest way is found by trying every sequence of moves, on copies of the level."""
    env = envs.make("babyai", True, id="GoToObjS6", tile=4, progress=10.0)
    for seed in range(3):
        env.reset(seed=seed)
        ways, start = [[]], (env.level.agent_pos, env.level.agent_dir)

        def wins(way, start=start):
            env.level.agent_pos, env.level.agent_dir = start
            return [env.level.step(env.level.actions[move])[2] for move in way][-1]

        while not (way := next(filter(wins, filter(None, ways)), None)):
            ways = [[*way, move] for way in ways for move in ("left", "right", "forward")]
        env.reset(seed=seed)
        assert [int(env.step(move)[1]) for move in way] == [10] * len(way)

    env = envs.make("babyai", id="GoToObjS6", progress=10.0)
    env.reset(seed=0)
    assert all(0 <= env.step("left")[1] <= 1 for _ in range(4))


def test_progress_does_not_charge_for_picking_a_thing_up():
    env = envs.make("babyai", True, id="PickupLoc", tile=4, progress=1.0)
    for seed in range(6):
        env.reset(seed=seed)
        while not (played := validation.play(env, env.demonstrate())).terminated:
            pass
        assert played.action == "pickup" and 0 < played.reward <= 1


def test_evaluation_plays_no_layout_that_training_draws():
    """This level has 72 layouts, so any leak would show."""
    drawn = []
    for train in (True, False):
        env = envs.make("babyai", train, id="GoToObjS4", tile=4)
        drawn.append({env.reset(seed=seed) and str(env.level.grid.encode()) for seed in range(150)})
    assert len(drawn[0]) > 30 and len(drawn[1]) > 3 and not drawn[0] & drawn[1]


def test_an_unknown_level_is_named():
    with pytest.raises(UserError, match=r"no BabyAI level GoTo0.*GoToObj"):
        envs.make("babyai", id="GoTo0")
