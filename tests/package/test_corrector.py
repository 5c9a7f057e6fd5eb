import base64
import io
import json
import threading
import time

import pydantic
import pytest
from helpers import KEY, LEVER, free_port, metrics, play, settings, stage
from openai._models import FinalRequestOptions
from openai.types.chat.completion_create_params import CompletionCreateParamsNonStreaming
from PIL import Image

import envs
import guidance
from envs import UserError
from gtr_turbo import config, corrector, load
from gtr_turbo.records import rows_of


def endpoint(**changes):
    return corrector.connect(config.Config(task="points24", guidance="corrector", corrector="a-model", **changes))


def case(thoughts="hm"):
    observation = envs.make("points24").reset(seed=0)[0]
    return observation.text, observation.pictures, json.dumps({"thoughts": thoughts, "action": "7"})


def says(**answer):
    return {"content": json.dumps(answer)}


def exhaust(value):
    """pydantic checks the API's iterables only as they are read."""
    if not isinstance(value, str) and hasattr(value, "__iter__"):
        for item in value.values() if isinstance(value, dict) else value:
            exhaust(item)


def test_the_endpoint_gets_the_picture_and_the_thought_and_may_call_the_solver(server):
    call = {"id": "c1", "type": "function", "function": {"name": "solutions", "arguments": '{"ranks": [3, 3, 8, 8]}'}}

    def answer(body):
        last = body["messages"][-1]
        if last["role"] != "tool":
            return {"content": None, "tool_calls": [call]}
        return says(verdict="reject", thought=f'{{"thoughts": "{json.loads(last["content"])[0]}", ')

    server.answer = answer
    ((reply, (start, end)),), counts = endpoint().correct([case()])
    assert (reply[start:end], reply[end:]) == ('{"thoughts": "8/(3-8/3)", ', '"action": "7"}')
    assert counts == {"corrector_tokens": 20, "corrector_skipped": 0}
    first, second = server.requests
    schema = pydantic.TypeAdapter(CompletionCreateParamsNonStreaming)  # generated from the API's specification
    for request in server.requests:
        exhaust(schema.validate_python(request))
    picture, text = first["messages"][1]["content"]
    png = base64.b64decode(picture["image_url"]["url"].removeprefix("data:image/png;base64,"))
    assert Image.open(io.BytesIO(png)).tobytes() == case()[1][0].tobytes()
    assert text["text"].endswith('{"thoughts": "hm", ') and case()[0] in text["text"] and first["temperature"] == 0.4
    assert second["messages"][-1]["tool_call_id"] == "c1" and second["messages"][-2]["tool_calls"] == [call]


def test_requests_are_concurrent_and_bad_answers_are_skipped_and_counted(server):
    loop = {"tool_calls": [{"id": "c", "type": "function", "function": {"name": "x", "arguments": "{"}}]}
    answers = [says(verdict="accept"), {"content": "sure!"}, says(verdict="reject"), None, loop, 500, "slow"]
    together, arrived = threading.Barrier(len(answers), timeout=20), set()

    def answer(body):
        i = int(body["messages"][1]["content"][1]["text"].rsplit("#")[-1][0])
        if i not in arrived:
            arrived.add(i)
            together.wait()
            time.sleep(3 * (answers[i] == "slow"))
        return answers[i]

    server.answer = answer
    corrections, counts = endpoint(corrector_timeout=2).correct([case(f"#{i}") for i in range(len(answers))])
    assert corrections == [None] * 7 and counts["corrector_skipped"] == 6 and not together.broken
    assert sum("#5" in json.dumps(request) for request in server.requests) == 1 + corrector.RETRIES


def test_a_correction_never_brings_an_action_or_breaks_the_format(server):
    server.answer = lambda body: says(verdict="reject", thought='{"thoughts": "new", "action": "4"}')
    assert endpoint().correct([case()])[0] == [('{"thoughts": "new", "action": "7"}', (0, 20))]
    server.answer = lambda body: says(verdict="reject", thought="just prose")
    with pytest.raises(UserError, match="no usable answer for any of 8 turns"):
        endpoint().correct([case()] * 8)


@pytest.mark.parametrize("thought", ['{"thoughts": "new"}', {"thoughts": "new"}, '{"thoughts": "new", '])
@pytest.mark.parametrize("reply", [case()[2], "lost for words"])
def test_a_target_always_parses_whatever_the_agent_said(server, thought, reply):
    server.answer = lambda body: says(verdict="reject", thought=thought)
    ((corrected, span),), _ = endpoint().correct([(*case()[:2], reply)])
    assert corrected[slice(*span)] == '{"thoughts": "new", ' and json.loads(corrected)["action"]
    server.answer = lambda body: says(verdict="reject", thought="just prose")
    assert endpoint().correct([(*case()[:2], reply)])[0] == [None]


def test_the_clients_retries_cover_a_minute_and_a_reasoning_model_gets_no_temperature(server):
    def answer(body):
        if "temperature" in body:
            return 400
        return [429, 503][len(server.requests) % 2] if len(server.requests) < 14 else says(verdict="accept")

    server.answer = answer
    mine = endpoint()
    assert mine.correct([case()]) == ([None], {"corrector_tokens": 10, "corrector_skipped": 0})
    client, options = mine.remote.client, FinalRequestOptions(method="post", url="")
    assert sum(client._calculate_retry_timeout(left, options) for left in range(1, client.max_retries + 1)) >= 60
    server.answer = lambda body: 429
    with pytest.raises(UserError, match="RateLimitError"):
        mine.correct([case()])


def test_a_dead_endpoint_stops_the_run_with_a_message(server, monkeypatch, tmp_path):
    server.answer = lambda body: 503
    with pytest.raises(UserError, match=r"the corrector a-model at 127.0.0.1 fails: InternalServerError: .*503"):
        endpoint().correct([case()] * 50)
    monkeypatch.setenv("OPENAI_API_KEY", "wrong")
    with pytest.raises(UserError, match="AuthenticationError"):
        endpoint()
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{free_port()}/v1")
    monkeypatch.setattr(corrector, "FIRST_RETRIES", 0)
    with pytest.raises(UserError, match="APIConnectionError"):
        stage("train", task="points24", model="nano", guidance="corrector", corrector="m", out=tmp_path / "run")
    assert not any(tmp_path.iterdir())


def test_a_run_logs_the_tokens_used_and_never_stores_the_key(server, base, tmp_path):
    server.answer = lambda body: says(verdict="reject", thought='{"thoughts": "z", ')
    stage("train", task=LEVER, model=base, sft_steps=0, guidance="corrector", corrector="m", out=tmp_path)
    for line in metrics(tmp_path)[1:]:
        assert (
            line["corrector_tokens"]
            == 10 * (line["targets"] + line["corrector_skipped"])
            == 10 * round(line["turns"] * 12)
        )
        assert line["targets"] > line["corrector_skipped"]
    assert not any(KEY.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_the_solver_corrects_only_wrong_thoughts_and_follows_the_agents_own_actions():
    env = envs.make("points24", ranks=13)
    seed = next(s for s in range(99) if env.reset(seed=s) and env.values == sorted(set(env.values)) and env.plan())
    good = env.demonstrate()
    env.step(env.parse(good)[0])
    wanted = env.demonstrate()
    misread = json.dumps(json.loads(wanted) | {"cards": [1, 1, 1, 1], "action": ")"})
    first, second, third = corrector.by_solver(env, seed, {}, [good, misread, good])
    assert first is None and second == (wanted, (0, wanted.index('"action"')))
    assert json.loads(third[0])["formula"].endswith(")") and "no solution" in third[0]


def test_solver_targets_hold_the_experts_thought_after_the_turns_own_prompt(base):
    cfg = settings(base, guidance="corrector")
    policy = load.from_files(base, cfg)
    episodes = play(policy, cfg)
    targets, _ = guidance.corrector_guidance(None, cfg.make_pool(True), policy.chat, episodes, cfg)
    prompts = [(row.ids[: row.turns[0].start], row.pictures) for row in rows_of(episodes)]
    assert 0 < len(targets) < len(prompts)
    for row in targets:
        assert (row.ids[: row.turns[0].start], row.pictures) in prompts
        assert policy.chat.decode(row.ids[row.turns[0].start :]) in ('{"thoughts": "x', '{"thoughts": "y')
