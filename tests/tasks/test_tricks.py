"""Tricks: its deals against two plain strategies, and its judge against thoughts written by hand."""

import re

import pytest

import envs
from envs.tricks import LEVELS

pytestmark = pytest.mark.quick


def position(hand, leads, taken=0):
    env = envs.make("tricks")
    env.reset(seed=0)
    env.hand, env.leads, env.taken = hand, leads, taken
    return env


def wins(env, choose):
    while True:
        _, reward, ended, _, info = env.step(str(choose(env.winners or env.hand)))
        if ended:
            assert reward == (10 if info["success"] else -1)
            return info["success"]
        assert reward == 0


@pytest.mark.parametrize("level", LEVELS)
def test_every_deal_is_won_by_the_lowest_winner_and_lost_by_the_highest(level):
    env = envs.make("tricks", level=level)
    for seed in range(100):
        env.reset(seed=seed)
        assert not wins(env, max)
        env.reset(seed=seed)
        assert wins(env, min)


@pytest.mark.parametrize("action", ["2", "4", "9", "07", "", None])
def test_a_card_that_is_too_low_or_not_held_ends_the_game(action):
    _, reward, ended, _, info = position([7, 2, 5, 8], [4, 6, 1]).step(action)
    assert (reward, ended, info["success"]) == (-1, True, False)


TRUE = "Round two, the second. I hold 8, 2 and 7. The dealer has 6. I top it with 7 or 8. I play 7.\nAction: 7"


@pytest.mark.parametrize(
    ("old", "new", "false"),
    [
        ("", "", None),
        ("second", "third", "trick"),
        ("8, 2 and 7", "8 and 7", "hand"),
        ("8, 2 and 7", "8, 2, 2 and 7", "hand"),
        ("has 6", "has 66", "lead"),
        ("The dealer has 6. ", "", "lead"),
        ("7 or 8", "7", "winners"),
        ("I play", "I can beat it with 2. I play", "winners"),
    ],
)
def test_one_false_or_missing_fact_makes_the_thought_false(old, new, false):
    checks = position([7, 2, 8], [4, 6, 1], taken=1).judge(TRUE.replace(old, new))
    failed = {name for name, passed in checks.items() if not passed}
    assert failed == ({f"{false}_true", "thought_true"} if false else set())


@pytest.mark.parametrize("level", LEVELS)
def test_demonstrations_are_true_and_fit_nano_but_do_not_know_the_rule(level):
    env, won = envs.make("tricks", level=level), 0
    token = "|".join(map(re.escape, sorted(env.phrases(), key=len, reverse=True))) + "|."
    for seed in range(200):
        env.reset(seed=seed)
        ended = False
        while not ended:
            reply = env.demonstrate()
            assert env.judge(reply)["thought_true"]
            assert len(re.findall(token, reply)) < env.nano_recipe["max_new_tokens"]
            _, _, ended, _, info = env.step(env.parse(reply)[0])
        won += info["success"]
    assert 20 < won < 100


def test_in_pixels_the_position_is_in_the_picture_alone():
    def seen(hand, lead):
        env = envs.make("tricks", pixels=True)
        env.reset(seed=0)
        env.hand, env.leads = hand, [lead] * 3
        observation = env.observe()
        assert not observation.text
        return [observation.pictures[0].crop((x, 0, x + 28, 28)).tobytes() for x in range(0, 140, 28)]

    first, later = seen([7, 2, 5, 9], 4), seen([4, 5], 7)
    assert len(set(first)) == 5
    assert later[:3] == [first[1], first[0], first[3]] and later[3] not in first


def test_what_the_game_does_not_have_is_refused():
    with pytest.raises(envs.UserError, match="needs level=easy"):
        envs.make("tricks", level="hard", pixels=True)
    with pytest.raises(envs.UserError, match="easy or hard"):
        envs.make("tricks", level="medium")
