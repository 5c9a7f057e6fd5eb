"""A user's own reward functions, in our form, TRL's and verl's, and what counts as their success."""

import json

import pytest

import envs
from envs import UserError
from envs.common import validation

pytestmark = pytest.mark.quick
CHAT = [{"role": "user", "content": "2 + 2?"}]
ROW = {"prompt": "2 + 2?", "solution": "4", "level": 3}


@pytest.fixture
def played(tmp_path):
    def play(code, names="f", reply="4", row=ROW, **options):
        (tmp_path / "mine.py").write_text(code)
        (data := tmp_path / "rows.jsonl").write_text(json.dumps(row))
        env = envs.make("dataset", True, data=str(data), reward=f"{tmp_path}/mine.py:{names}", **options)
        validation.start(env, 0, {})
        return validation.play(env, reply)

    return play


@pytest.mark.parametrize(
    ("result", "reward", "success"),
    [
        ("{'acc': 0, 'format': 1}", 1, 0),
        ("{'acc': 1, 'format': -1}", 0, 1),
        ("{'is_correct': False, 'format': 2}", 2, 0),
        ("{'score': -1.0, 'acc': False, 'pred': '5', 'steps': [1, 2], 'judge': None}", -1, 0),
        ("{'score': 1.0, 'pred': '4'}", 1, 1),
        ("{'overall': 0.9, 'accuracy': 1, 'format': 0}", 0.9, 1),
        ("None", 0, 0),
        ("0.9", 0.9, 0),
        ("np.float32(2)", 2, 1),
    ],
)
def test_the_reward_and_the_success_of_a_result(played, result, reward, success):
    step = played(f"import numpy as np\ndef f(reply, row): return {result}")
    assert (step.reward, step.info["success"]) == (reward, success)


def test_where_no_score_plainly_is_the_success_the_user_is_asked(played):
    code = "def f(reply, row): return {'em': 0, 'format': 1}"
    with pytest.raises(UserError, match=r"em or format\? .*success=NAME"):
        played(code)
    assert [played(code, success=name).info["success"] for name in ("em", "format")] == [0, 1]


@pytest.mark.parametrize(
    "result", ["{'format_acc': 1, 'exact_match': 0}", "{'overall': 1, 'format': 1, 'answer': 0}", "{'format': 1}"]
)
def test_a_score_that_a_format_could_fill_is_no_success(played, result):
    with pytest.raises(UserError, match="success=NAME"):
        played(f"def f(reply, row): return {result}")


def test_a_function_for_the_format_is_no_success_whatever_its_name(played):
    code = "def answer_reward(reply, row): return 0\ndef correct_format(reply, row): return 1"
    with pytest.raises(UserError, match="answer_reward or correct_format"):
        played(code, "answer_reward,correct_format")


@pytest.mark.parametrize("reply", ["4", ""])
@pytest.mark.parametrize(
    "said", ["completions[0]", "completions[0][0]['content']", "completions[0][-1].get('content')"]
)
def test_trls_function_may_read_a_plain_questions_completion_as_a_text_or_as_messages(played, said, reply):
    code = f"def f(completions, answer, **kwargs): return [{said} == answer[0]]"
    assert played(code, reply=reply, row={"question": "2 + 2?", "answer": "4"}).reward == (reply == "4")


@pytest.mark.parametrize("result", ["'1'", "[1.0]", "{'score': 'high', 'n': 1}", "{}"])
def test_a_result_that_is_no_number_is_refused(played, result):
    with pytest.raises(UserError, match="f must return a number"):
        played(f"def f(reply, row): return {result}")


TRL = """
import asyncio

def correctness_reward(prompts, completions, solution, **kwargs):
    assert prompts == ["2 + 2?"] and kwargs["level"] == [3]
    return [2.0 * (said == right) for said, right in zip(completions, solution)]

async def short(completions, log_metric, **kwargs):
    await asyncio.sleep(0)
    log_metric("length", 1)
    return [1.5 if len(said) < 3 else None for said in completions]

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return 0.25 * (solution_str == ground_truth)

def by_tokens(completion_ids, **kwargs): ...
"""


@pytest.mark.parametrize(("reply", "reward", "success"), [("4", 3.75, 1), ("5", 1.5, 0), ("five", 0, 0)])
def test_several_functions_are_summed_and_none_adds_nothing(played, reply, reward, success):
    step = played(TRL, "correctness_reward,short,compute_score", reply)
    assert (step.reward, step.info["success"]) == (reward, success)
    assert list(step.info["scores"]) == ["correctness_reward", "short", "compute_score"]


def test_functions_may_come_from_several_files(played, tmp_path):
    (tmp_path / "other.py").write_text("def accuracy(reply, row): return 0.5")
    assert played(TRL, f"short,{tmp_path}/other.py:accuracy").reward == 2


def test_an_argument_that_we_cannot_give_is_named(played):
    with pytest.raises(UserError, match=r"by_tokens .*completion_ids"):
        played(TRL, "by_tokens")


@pytest.mark.parametrize("reply", ["<think>Easy.</think>4", "4"])
def test_trls_own_function_gives_what_it_gives_when_called_directly(played, reply):
    function = pytest.importorskip("trl.rewards").think_format_reward
    step = played("from trl.rewards import think_format_reward as f", reply=reply, row={"prompt": CHAT})
    assert [step.reward] == function([[{"role": "assistant", "content": reply}]]) == [len(reply) > 1]


def test_verls_function_gets_its_columns(played):
    row = {"prompt": CHAT, "data_source": "sums", "reward_model": {"ground_truth": [4]}, "extra_info": {"n": 2}}
    code = """def f(data_source, solution_str, ground_truth, extra_info):
        return {"score": extra_info["n"], "acc": (data_source, ground_truth) == ("sums", [4]), "pred": solution_str}"""
    step = played(code, row=row)
    assert (step.reward, step.info) == (2, {"success": 1, "scores": {"score": 2, "acc": 1}})


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_function_may_use_a_process_pool(played, tmp_path, method):
    code = f"""import multiprocessing
def check(reply): return reply == "4"
def f(reply, row):
    with multiprocessing.get_context("{method}").Pool(1) as pool:
        return pool.apply_async(check, [reply]).get(60)"""
    (tmp_path / f"by_{method}.py").write_text(code)
    assert played("def g(reply, row): ...", f"g,{tmp_path}/by_{method}.py:f", success="f").reward == 1
