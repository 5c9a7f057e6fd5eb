import itertools
import json
import math
import re
from collections import Counter
from fractions import Fraction

import pytest
from helpers import data
from hypothesis import given
from hypothesis import strategies as st

import envs
from envs.common import validation
from envs.points24 import Points24, evaluate, solve, written


def run(ranks, actions, **options):
    env = envs.make("points24", **options)
    env.reset(seed=0, options={"ranks": ranks})
    return [env.step(action)[1:4] for action in actions]


def test_reproduces_the_original_traces():
    traces = [json.loads(line) for line in data("points24_traces.jsonl").read_text().splitlines()]
    assert len(traces) == 200
    for trace in traces:
        steps = run(trace["ranks"], trace["actions"])
        assert [reward for reward, _, _ in steps] == trace["rewards"]
        ends = [(False, False)] * (len(steps) - 1) + [(trace["end"] == "terminated", trace["end"] == "truncated")]
        assert [step[1:] for step in steps] == ends


@pytest.mark.parametrize(
    ("ranks", "formula", "reward"),
    [
        ([3, 3, 8, 8], "8 / ( 3 - 8 / 3 )", 10),  # lost to rounding in floats
        ([2, 4, 1, 1], "2 4 * 1 * 1", -1),
        ([5, 2, 1, 1], "5 * * 2 - 1 * 1", -1),
        ([7, 7, 2, 1], "7 * 7 / / 2 * 1", -1),
        ([4, 6, 1, 1], "+ 4 * 6 * 1 * 1", -1),
        ([4, 6, 1, 1], "4 * 6", -1),
        ([11, 12, 2, 2], "10 + 10 + 2 + 2", 10),
    ],
)
def test_formulas(ranks, formula, reward):
    assert run(ranks, [*formula.split(), "="])[-1] == (reward, True, False)


def test_only_training_ends_at_the_first_mistake():
    assert run([1, 2, 3, 4], ["9", None]) == [(-1, False, False)] * 2
    assert run([1, 2, 3, 4], [None], train=True) == [(-1, True, False)]


def test_the_solver_finds_the_known_share_and_its_demonstrations_win():
    env, solvable, deals = envs.make("points24", text=True), 0, 0
    for hand in itertools.combinations_with_replacement(range(1, 11), 4):
        env.reset(options={"ranks": hand})
        done = False
        while not done:
            assert all(env.judge(env.demonstrate()).values())
            _, _, done, _, info = env.step(env.parse(env.demonstrate())[0])
        assert info["success"] == bool(solve(hand)) and all(map(env.wins, solve(hand)))
        solvable += info["success"]
        deals += info["success"] * 24 // math.prod(map(math.factorial, Counter(hand).values())) * 4 ** hand.count(10)
    assert solvable == 566
    assert round(deals / 13**4, 4) == 0.7309


def by_python(symbols):
    """The value by Python's own arithmetic."""
    text = " ".join(f"Fraction({symbol})" if symbol.isdigit() else symbol for symbol in symbols)
    if re.search(r"(^|[-+*/(] )[-+]|\( \)", text):  # a unary sign, or an empty tuple
        return None
    try:
        return eval(text, {"Fraction": Fraction})
    except (SyntaxError, TypeError, ZeroDivisionError):
        return None


NUMBER = st.integers(1, 10).map(lambda n: [str(n)])
WELL_FORMED = st.recursive(
    NUMBER,
    lambda inner: (
        inner.map(lambda f: ["(", *f, ")"])
        | st.tuples(inner, st.sampled_from("+-*/"), inner).map(lambda t: [*t[0], t[1], *t[2]])
    ),
)


@given(WELL_FORMED | st.lists(st.sampled_from(Points24.action_names[:-1]), max_size=9))
def test_evaluate_agrees_with_pythons_grammar(symbols):
    assert evaluate(tuple(symbols)) == by_python(symbols)


@pytest.mark.parametrize(
    ("reply", "action", "thought"),
    [
        ('{"thoughts": "hm", "action": "+"}', "+", '{"thoughts": "hm", '),
        ('```json\n{"thoughts": "a\nb",\n "action": 10}\n```', "10", '```json\n{"thoughts": "a\nb",\n '),
        ('{"thoughts": "\\"action\\": 1", "action": "2"}', "2", '{"thoughts": "\\"action\\": 1", '),
        ('{"thoughts": "hm", "action": "11"}', None, '{"thoughts": "hm", '),
        ('{"thoughts": "hm", "action": "1', None, '{"thoughts": "hm", '),
        ("I would add", None, "I would add"),
    ],
)
def test_parse(reply, action, thought):
    found, (start, end) = envs.make("points24").parse(reply)
    assert (found, reply[start:end]) == (action, thought)


def test_the_cards_are_in_the_picture_and_not_in_the_text():
    env = envs.make("points24", size="112x28")
    seen = [env.reset(seed=0, options={"ranks": [rank, 1, 1, 1]})[0] for rank in range(1, 14)]
    assert len({o.text for o in seen}) == 1
    assert len({o.pictures[0].tobytes() for o in seen}) == 13
    assert written(["2", "4", "+", "10"]) == "2 4+10"


def dealt(env, seeds):
    """The values of each deal, with the kind that its last step reports, and whether the warm start learns from it."""
    for seed in seeds:
        turns, _ = validation.expert_episode(env, seed, {})
        env.reset(seed=seed)
        yield tuple(env.values), env.step("=")[4]["kind"], bool(turns)


def test_shares_of_hands_are_taught_and_held_out():
    env = envs.make("points24", taught=0.2, held_out=0.1)
    kinds = Counter(map(env.kind_of, itertools.combinations_with_replacement(range(1, 11), 4)))
    assert kinds == {"taught": 143, "untaught": 501, "held-out": 71}  # of 715
    assert env.kind_of([13, 1, 12, 5]) == env.kind_of([1, 5, 10, 10])


def test_the_warm_start_sees_only_taught_hands_and_training_no_held_out_one():
    options = {"taught": 0.3, "held_out": 0.3, "text": True, "ranks": 5}
    trained = list(dealt(envs.make("points24", train=True, **options), range(300)))
    tested = list(dealt(envs.make("points24", **options), range(300, 600)))
    assert {(kind, shown) for _, kind, shown in trained} == {("taught", True), ("untaught", False)}
    held_out = {hand for hand, kind, _ in tested if kind == "held-out"}
    assert held_out and not held_out & {hand for hand, *_ in trained}
    assert len({(hand, kind) for hand, kind, _ in trained + tested}) == len({hand for hand, *_ in trained + tested})


@pytest.mark.parametrize("options", [{"held_out": 1}, {"taught": 1.5}, {"held_out": "nan"}])
def test_shares_that_cannot_be_played_are_refused(options):
    with pytest.raises(envs.UserError, match="held_out"):
        envs.make("points24", train=True, **options)
