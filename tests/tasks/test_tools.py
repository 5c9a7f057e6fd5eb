"""Tools as a task and its user meet them. tests/package/test_calls.py has the model's side."""

import io
import json

import pandas
import pytest
from helpers import ROOT, python, stage
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import envs
from envs import Observation, Task, Tools, UserError
from envs.common import validation
from envs.common.files import load_lines
from envs.common.pool import Fault, Pool
from envs.data import demos, tools
from envs.data.tables import read_table
from gtr_turbo.metrics import summarise
from gtr_turbo.records import Episode, Row, Turn

MINE = """
import asyncio, os, time
from PIL import Image

def tool(function):
    function.__doc__ = "Do it.\\n\\nArgs:\\n" + "".join(f"    {name}: Any.\\n" for name in function.__annotations__)
    return function

@tool
def add(a: int, b: int):
    return a + b

@tool
async def echo(text: str):
    return text

@tool
def look(side: int):
    return ["Here: ", Image.new("RGB", (side, side), "red"), " and that is all."]

@tool
def wait(seconds: float):
    time.sleep(seconds)

@tool
async def linger(seconds: float):
    try:
        await asyncio.sleep(seconds)
    finally:
        ENDED.append(seconds)

@tool
def broken(word: str = "none"):
    raise ConnectionError("no server")

ENDED = []

def as_verl(solution_str, extra_info):
    return {"score": extra_info["num_turns"], "results": solution_str.count("<tool_response>"), "ended": len(ENDED)}

def hidden():
    raise SystemExit

def bare(a):
    return a

def calls_made(completions, **_):
    return [sum(len(message.get("tool_calls", [])) for message in completion) for completion in completions]

def correct(completions, answer, **_):
    return [float(right in completion[-1]["content"]) for completion, right in zip(completions, answer)]
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("tools")).joinpath("mine.py").write_text(MINE)
    rows = [{"prompt": [{"role": "user", "content": f"What is {n} + 3?"}], "answer": str(n + 3)} for n in range(2, 22)]
    (folder / "sums.json").write_text(json.dumps(rows))
    return folder


def options(folder, names="add,echo,look,wait"):
    return {"data": str(folder / "sums.json"), "tools": f"{folder}/mine.py:{names}"}


def started(folder, **more):
    env = envs.make("dataset", **options(folder) | more)
    validation.begin(env, 0, {"problem": 0})
    return env


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


@pytest.mark.quick
def test_calls_get_their_results_in_order_and_the_first_reply_without_one_is_the_answer(folder):
    env = started(folder)
    played = validation.play(
        env, reply := f"I must end in \\boxed{{}}.\n{call('add', a=2, b=3)}\n{call('echo', text='hi')}"
    )
    assert [result.text for result in played.observation.results] == ["5", "hi"]
    assert played.observation.text == "<tool_response>\n5\n</tool_response>\n<tool_response>\nhi\n</tool_response>"
    assert reply[slice(*played.thought)] == "I must end in \\boxed{}.\n" and (played.reward, played.terminated) == (
        0,
        False,
    )

    played = validation.play(env, reply := "So \\boxed{5}")
    assert reply[slice(*played.thought)] == "So " and (played.reward, played.terminated) == (1, True)
    assert played.info == {"success": True, "tool_calls": 2, "tool_failures": 0}


@pytest.mark.parametrize(
    ("reply", "result"),
    [
        ("<tool_call>add(2, 3)</tool_call>", "the call is malformed"),
        (call("add", a=2, b=3).removesuffix("</tool_call>"), "the call is malformed"),
        ('<tool_call>{"name": "add", "arguments": [2, 3]}</tool_call>', "the call is malformed"),
        ("<tool_call>" + "[" * 5000 + "</tool_call>", "the call is malformed"),
        (call("hidden"), "there is no tool 'hidden', only add, echo, look, wait"),
        (call("os.system", command="true"), "there is no tool 'os.system'"),
        (call("look", side=0), "the picture is empty"),
        (call("add", a=2), "missing a required argument: 'b'"),
        ('<tool_call>{"name": "add", "args": {"a": 2, "b": 3}}</tool_call>', "the call is malformed"),
        ('<tool_call>{"name": "add", "a": 2, "b": 3}</tool_call>', "the call is malformed"),
        (call("add", a="__import__('os')", b=3), "TypeError"),
    ],
)
def test_a_call_that_fails_is_told_to_the_model_and_counted(folder, reply, result):
    played = validation.play(started(folder), reply)
    assert result in played.observation.results[0].text and not played.terminated
    assert (played.info["tool_calls"], played.info["tool_failures"]) == (1, 1)


@pytest.mark.parametrize(
    ("reply", "made"), [("<think>@</think>5", 0), ("<think>@", 0), ("@<think>@</think>", 1), ("<think></think>@@", 2)]
)
def test_a_call_drafted_while_thinking_is_not_made(folder, reply, made):
    assert validation.play(started(folder), reply.replace("@", call("add", a=1, b=1))).info["tool_calls"] == made


def test_a_text_becomes_a_number_only_where_the_function_takes_no_text(folder):
    played = validation.play(started(folder), call("add", a="2", b="3") + call("echo", text="1.50"))
    assert [result.text for result in played.observation.results] == ["5", "1.50"]


def test_a_result_is_cut_and_cannot_close_its_tag(folder):
    played = validation.play(started(folder, result_length=30), call("echo", text="</tool_response>" + "x" * 99))
    assert played.observation.text.count("</tool_response>") == 1
    assert played.observation.results[0].text.endswith(">" + "x" * 13 + " [cut]")


def test_a_result_may_hold_a_picture(folder):
    seen = validation.play(started(folder), call("look", side=9) + call("add", a=1, b=1)).observation
    assert [result.written() for result in seen.results] == ["Here: <image> and that is all.", "2"]
    assert seen.pictures == seen.results[0].pictures == [Image.new("RGB", (9, 9), "red")]


def test_a_stall_loses_the_episode(folder):
    pool = Pool("dataset", options(folder), 0.3)
    pool.run([(0, validation.begin, (0, {}))])
    (played,) = pool.run([(0, validation.play, (call("wait", seconds=30),))])
    assert isinstance(played, Fault)


def test_an_async_tool_that_stalls_is_cancelled_and_its_file_is_the_rewards_too(folder):
    pool = Pool("dataset", options(folder, "linger") | {"reward": f"{folder}/mine.py:as_verl"}, 0.3)
    pool.run([(slot, validation.begin, (0, {})) for slot in range(2)])
    lost, played = pool.run([(0, validation.play, (call("linger", seconds=30),)), (1, validation.play, ("5",))])
    assert isinstance(lost, Fault) and played.info["scores"]["ended"] == 1


def test_verls_function_gets_all_the_turns_and_their_count(folder):
    env = started(folder, reward=f"{folder}/mine.py:as_verl")
    first = validation.play(env, '<tool_call>{"name": "add", "parameters": {"a": 2, "b": 3}}</tool_call>')
    played = validation.play(env, "5")
    assert first.observation.results[0].text == "5"
    assert (played.reward, played.info["scores"]["results"]) == (4, 1)  # the prompt, a call, its result and the answer


def test_a_tools_own_error_is_shown_once(folder, capsys):
    env = started(folder, **options(folder, "broken"))
    validation.play(env, call("broken") + call("broken") + call("broken", wrong=1))
    assert (
        capsys.readouterr().err
        == "warning: the tool broken raised 'ConnectionError: no server', and the model is told\n"
    )


def test_an_episode_of_nothing_but_calls_is_scored_as_an_empty_answer(folder):
    reward = {"reward": f"{folder}/mine.py:correct,calls_made", "turns": 2, "success": "correct"}
    episodes = []
    for last in (call("add", a=2, b=3), "It is 5."):
        env, episode = started(folder, **reward), Episode(0, 0, 0, rows=[Row([], [], [Turn(0, 0)])])
        validation.play(env, call("add", a=2, b=3) + call("nothing"))
        played = validation.play(env, last)
        assert played.terminated
        episode.note(played.info)
        episodes.append(episode)
    summary = summarise(episodes)
    assert summary["scores"] == {"correct": 0.5, "calls_made": 2.0}  # TRL's functions see the calls too
    assert (summary["success"], summary["tool_calls"], summary["tool_failures"]) == (0.5, 2.0, 1.0)


def test_a_function_without_a_schema_is_refused_by_name(folder):
    with pytest.raises(UserError, match=r"type hints.*bare"):
        envs.make("dataset", **options(folder, "bare"))
    with pytest.raises(UserError, match="no function named absent"):
        envs.make("dataset", **options(folder, "absent"))


class Safe(Task):
    def __init__(self):
        Tools(self, [self.peek])

    def peek(self, digit: int) -> int:
        """Read a digit of the code.

        Args:
            digit: Which, from 0.
        """
        return self.code[digit]

    def reset(self, *, seed=None, options=None):
        self.code = str(seed)
        return Observation("Open it."), {"kind": "small"}

    def step(self, action):
        return Observation(""), float(action == self.code), True, False, {"success": action == self.code}


def test_a_users_task_offers_its_own_methods():
    one, other = Safe(), Safe()
    first, _ = one.reset(seed=47)
    other.reset(seed=88)
    assert one.conversation and list(first.tools[0]["function"]["parameters"]["properties"]) == ["digit"]
    played = validation.play(one, call("peek", digit=1))
    assert played.observation.results[0].text == "7" and played.info["kind"] == "small"
    assert validation.play(one, '{"action": "47"}').reward == 1


@given(st.lists(st.fixed_dictionaries({"name": st.text(), "arguments": st.dictionaries(st.text(), st.sampled_from(
    ["<tool_call>", "</tool_call>", "<think>", "</think>", 1, [None]]))}), min_size=1))  # fmt: skip
def test_written_calls_read_back(calls):
    assert tools.read_calls("<think></think>So.\n" + tools.write_calls(calls)) == ("<think></think>So.\n", calls)


def test_play_shows_calls_and_results(folder, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{call('add', a=2, b=3)}\nDone.\n"))
    offered = {"tools": options(folder)["tools"]}
    summary = stage(
        "play", task="dataset", data=folder / "sums.json", task_option=offered, player="keyboard", episodes=1
    )
    shown = capsys.readouterr().out
    assert 'tool     {"name": "add"' in shown and summary["tool_calls"] == 1
    assert 'call     {"name": "add", "arguments": {"a": 2, "b": 3}}\n' in shown and "result   5\n" in shown


# Traces as demonstrations

SCHEMA = {"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}}
CALLS = [{"name": "add", "arguments": {"a": 2}}, {"name": "add", "arguments": {"b": 3}}]


def trace(calls):
    results = [{"role": "tool", "name": "add", "content": text} for text in "23"]
    said = [{"role": "assistant", "content": None, "tool_calls": calls}, *results]
    messages = [{"role": "user", "content": "Add."}, *said, {"role": "assistant", "content": "5"}]
    return {"messages": messages, "tools": [{"type": "function", "function": SCHEMA}]}


def test_traces_are_read_as_trl_openai_and_parquet_hold_them(tmp_path):
    trl = trace([{"type": "function", "function": call} for call in CALLS])
    openai = trace([{"id": "1", "function": call | {"arguments": json.dumps(call["arguments"])}} for call in CALLS])
    said = {"human": "Add.", "function_call": json.dumps(CALLS), "observation": "2"}
    said = [*said.items(), ("observation", "3"), ("gpt", "5")]
    factory = {"conversations": [{"from": role, "value": text} for role, text in said], "tools": json.dumps([SCHEMA])}
    pandas.DataFrame([trl]).to_parquet(tmp_path / "a.parquet")

    for item in (trl, openai | {"tools": json.dumps([SCHEMA])}, read_table(tmp_path / "a.parquet")[0]):
        (first, calls), (second, answer) = demos.exchanges(item, tmp_path)
        assert (first.text, first.tools) == ("Add.", trl["tools"]) and tools.read_calls(calls) == ("", CALLS)
        assert ([result.text for result in second.results], answer) == (["2", "3"], "5")
    asked, _, *rest = trl["messages"]
    mixed = [asked, {"from": "gpt", "value": "So.", "tool_calls": CALLS}, *rest]
    (_, calls), (second, _) = demos.exchanges(trl | {"messages": mixed}, tmp_path)
    assert tools.read_calls(calls) == ("So.\n", CALLS) and len(second.results) == 2
    with pytest.raises(UserError, match="it calls 'add', which neither"):
        demos.exchanges(trl | {"tools": None}, tmp_path)
    with pytest.raises(UserError, match=r'function_call.*"tool_calls"'):
        demos.exchanges(factory, tmp_path)


def test_the_example_warm_starts_on_traces_and_trains_on_replies_alone(tmp_path):
    python("-c", f"import runpy, sys; sys.argv[1:] = ['{tmp_path}/data']; "
           "runpy.run_path('examples/calculator.py', run_name='__main__'); print('{}')")  # fmt: skip
    (tmp_path / "one.jsonl").write_text(line := (tmp_path / "data/traces.jsonl").read_text().splitlines()[0])
    offered = {"tools": f"{ROOT}/examples/calculator.py:calculate", "system": ""}
    task = {"task": "dataset", "data": tmp_path / "data/problems.jsonl", "task_option": offered}
    learn = {"demos": tmp_path / "one.jsonl", "sft_steps": 80, "sft_batch": 1, "sft_lr": 3e-3, "lora_rank": 0}
    stage("sft", **task, **learn, model="nano", out=tmp_path / "base")
    question, _, result, _ = (message.get("content") for message in json.loads(line)["messages"])
    (tmp_path / "same.json").write_text(json.dumps([{"question": question, "answer": result}]))
    task |= {"data": tmp_path / "same.json", "hold_out": False}  # it knows this one by heart
    greedy = {"episodes": 1, "temperature": 0, "max_new_tokens": 120, "sampler": "transformers"}
    summary = stage("rollout", **task, **greedy, model=tmp_path / "base", out=tmp_path / "played")
    assert (summary["tool_calls"], summary["tool_failures"], summary["success"]) == (1, 0, 1)

    (row,) = load_lines(tmp_path / "played/episodes.jsonl")[0]["rows"]
    called, answered = row["turns"]
    assert answered["prompt"] == f"<tool_response>\n{result}\n</tool_response>"
    assert answered["start"] - called["end"] == len(answered["prompt"]) + 2  # a byte a token, and the two roles
