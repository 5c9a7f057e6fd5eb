import random
import re

import numpy as np
import pytest

import envs
from envs import UserError
from envs.common import validation

pytest.importorskip("gem", reason="needs the text-gym extra")
MOVES = {
    "game:GuessTheNumber-v0-random": ["\\boxed{9}", "\\boxed{12}"],
    "game:Minesweeper-v0-hard": ["\\boxed{reveal 0 0}", "\\boxed{reveal 5 5}"],  # it lays its mines at the first move
    "game:Game2048-v0-easy": ["\\boxed{up}", "\\boxed{left}", "\\boxed{down}"],
    "rg:chain_sum": ["\\boxed{1}"],
    "2048-v0": ["[up]", "[left]", "[down]"],
}


@pytest.mark.parametrize("name", MOVES)
def test_the_seed_fixes_an_episode_whatever_plays_beside_it(name):
    def played(seeds):
        live = [envs.make("text-gym", id=name) for _ in seeds]
        seen = [[env.reset(seed=seed)[0].text] for env, seed in zip(live, seeds, strict=True)]
        for move in MOVES[name]:
            for env, texts in zip(live, seen, strict=True):
                texts.append(env.step(move)[0].text)
        return seen

    outside = random.getstate(), np.random.get_state()[1].tolist()
    (alone,), together = played([2**55 + 1]), played([7, 2**55 + 1, 8])
    assert alone == together[1] and len(set(map(str, together))) == 3
    assert (random.getstate(), np.random.get_state()[1].tolist()) == outside


@pytest.mark.parametrize(
    ("name", "move"), [("game:GuessTheNumber-v0-easy", "\\boxed{%d}"), ("GuessTheNumber-v0", "[%d]")]
)
def test_a_search_by_halves_wins(name, move):
    env, low, high = envs.make("text-gym", id=name), 1, 10 if ":" in name else 20
    env.reset(seed=5)
    while not (played := validation.play(env, f"Try {move % (guess := (low + high) // 2)}")).terminated:
        assert not played.info["success"] and played.thought == (0, 4)
        higher = played.observation.text.rfind("higher") > played.observation.text.rfind("lower")
        low, high = (guess + 1, high) if higher else (low, guess - 1)
    assert played.info["success"] and played.reward == 1


def test_a_reward_for_coming_close_is_no_success():
    env = envs.make("text-gym", kwargs='{"max_turns": 1}')
    env.reset(seed=0)
    number = env.game.env.game_number
    played = validation.play(env, f"\\boxed{{{number - 1 or 2}}}")
    assert played.terminated and played.reward == pytest.approx(8 / 9) and not played.info["success"]


def test_no_move_that_is_played_counts_as_thought():
    assert envs.make("text-gym", id="GuessTheNumber-v0").parse("Not [3], but [9]")[1] == (0, 4)
    assert envs.make("text-gym").parse("Not \\boxed{3}, but \\boxed{9}")[1] == (0, 19)


def test_kwargs_reach_the_generator_or_are_refused():
    env = envs.make("text-gym", id="rg:chain_sum", kwargs='{"min_terms": 6, "max_terms": 6}')
    assert all(len(re.findall(r"\d+", env.reset(seed=seed)[0].text)) == 6 for seed in range(5))
    with pytest.raises(UserError, match="takes no max_turn"):
        envs.make("text-gym", kwargs='{"max_turn": 1}')


def test_kwargs_reach_the_scorer_too():
    env = envs.make("text-gym", id="rg:chain_sum", kwargs='{"min_terms": 6, "max_terms": 6}')
    env.reset(seed=0)
    assert env.game.env.reward_fn.__self__.config.min_terms == 6


def test_a_game_that_pays_a_forfeit_with_a_text_pays_nothing():
    env = envs.make("text-gym", id="Cryptarithm-v0")
    env.reset(seed=0)
    assert [env.step("no move")[1:3] for _ in range(2)] == [(0, False), (0, True)]


def test_reasoning_problems_are_fresh_and_their_answers_are_paid():
    env = envs.make("text-gym", id="rg:chain_sum")
    assert len({env.reset(seed=seed)[0].text for seed in range(150)}) > 145  # of 500, about 130 would differ
    assert validation.play(env, f"\\boxed{{{env.game.env.data['answer']}}}").info["success"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("rg:countdown", "could run as code"),
        ("code:CodeContest", "no game: or rg: id"),
        ("math:GSM8K", "use --task dataset"),
        ("Set-v0", "does not tell whether it was won"),
        ("TicTacToe-v0", "for one player"),
        ("game:Absent", "not found"),
    ],
)
def test_what_cannot_be_played_safely_is_refused(name, cause):
    with pytest.raises(UserError, match=cause):
        envs.make("text-gym", id=name)
