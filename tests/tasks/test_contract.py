"""One contract for every task."""

import json

import pytest
import thor
from helpers import ROOT, data
from hypothesis import example, given
from hypothesis import strategies as st

import envs

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.text("0123456789+-*/()= "),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)
PIECES = ["search[", "click[", "answer[", "]", "{", "}", "A", "7"]
PIECES += [f"<{slash}{tag}>" for tag in ("think", "answer", "tool_call") for slash in ("", "/")]
VALUES |= (MARKUP := st.lists(st.sampled_from(PIECES)).map("".join))
OBJECTS = st.dictionaries(st.sampled_from(["cards", "formula", "thoughts", "action"]), VALUES).map(json.dumps)
REPLIES = (
    st.text() | MARKUP | OBJECTS | st.tuples(st.text(), OBJECTS, st.integers(0, 99)).map(lambda t: t[0] + t[1][: t[2]])
)


EXAMPLES = [f"{ROOT}/examples/{name.lower()}.py:{name}" for name in ("Taller", "Errand", "Guess")]


@pytest.fixture(scope="module", params=[*envs.TASKS, *EXAMPLES])
def env(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        options = {}
        if request.param.startswith("alfworld"):
            pytest.importorskip("alfworld", reason="needs the alfworld extra")
            options["data"] = str(data("alfworld"))
            thor.install(patch)
            patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        if library := {"babyai": "minigrid", "text-gym": "gem"}.get(request.param):
            pytest.importorskip(library, reason=f"needs the {request.param} extra")
        if request.param == "dataset":
            file = tmp_path_factory.mktemp("data") / "sums.json"
            file.write_text(json.dumps([{"problem": f"{n} + {n}?", "answer": 2 * n} for n in range(9)]))
            options["data"] = str(file)
        if file := {"search": "hotpotqa/hotpot_train_sample.json", "webshop": "webshop"}.get(request.param):
            options["data"] = str(data(file))
        env = envs.make(request.param, **options)
        env.reset(seed=0)
        yield env


def episode(env, seed, reply):
    """What was seen and paid, when each turn gets reply()."""
    observation, seen = env.reset(seed=seed)[0], []
    for _ in range(env.max_turns):
        action = env.parse(reply())[0]
        following, reward, terminated, truncated, info = env.step(action)
        seen.append((observation.text, [picture.tobytes() for picture in observation.pictures], action, reward))
        if terminated or truncated:
            assert "success" in info
            return seen
        observation = following
    pytest.fail("the episode did not end")


def test_seeds_repeat_and_demonstrations_parse(env):
    played = [episode(env, seed, lambda: env.demonstrate() or '{"action": "1"}') for seed in (0, 1, 5, 0)]
    assert played[0] == played[-1]
    assert len(set(map(repr, played))) > 1 or type(env).__name__ == "Alfworld"  # its stand-in has one scene
    assert all(action is not None for turns in played for _, _, action, _ in turns)


def test_episodes_end_whatever_is_said(env):
    assert all(action is None for _, _, action, _ in episode(env, 0, lambda: ""))


@given(REPLIES)
@example('{"a":' * 5000 + '"action": 1}')
@example('{"thoughts": "' + "9" * 5000 + '", "action": ' + "9" * 5000 + "}")
@example('{"thoughts": "' + "(" * 5000 + '", "cards": [1e999, NaN], "action": "\\ud800"}')
@example('{"thoughts": "٣+²", "action": "__import__(\'os\')"}')
def test_any_string_is_a_safe_reply(env, reply):
    if type(env).__name__ != "AlfworldText":  # a TextWorld game takes seconds to reset, and goes on taking replies
        env.reset(seed=0)
    action, (start, end) = env.parse(reply)
    assert 0 <= start <= end <= len(reply) and (action is None or isinstance(action, str))
    assert all(isinstance(verdict, bool) for verdict in env.judge(reply).values())
    assert isinstance(env.step(action)[1], float)
