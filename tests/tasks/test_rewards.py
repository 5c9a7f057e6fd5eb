"""A user's own reward functions, in our form, TRL's and verl's, and what counts as their success."""

import io
import json
import zlib

import datasets
import pytest
from PIL import Image

import envs
from envs import UserError
from envs.common import validation
from envs.common.pool import Pool

pytestmark = pytest.mark.quick
CHAT = [{"role": "user", "content": "2 + 2?"}]
ROW = {"prompt": "2 + 2?", "solution": "4", "level": 3}


@pytest.fixture
def played(tmp_path):
    def play(code, names="f", reply="4", row=ROW, **options):
        """A file is read once a process, so each has a name of its own."""
        (source := tmp_path / f"mine_{zlib.crc32(code.encode())}.py").write_text(code)
        (data := tmp_path / f"{zlib.crc32(repr(row).encode())}.json").write_text(json.dumps(row))
        play.env = envs.make("dataset", True, data=str(data), reward=f"{source}:{names}", **options)
        validation.start(play.env, 0, {})
        return validation.play(play.env, reply)

    return play


@pytest.mark.parametrize(
    ("result", "reward", "success"),
    [
        ("{'score': -1.0, 'acc': False, 'pred': '5', 'steps': [1, 2], 'judge': None}", -1, 0),
        ("{'overall': 0.9, 'accuracy': 1, 'format': 0}", 0.9, 1),
        ("{'overall': 0.1, 'accuracy': 0, 'format': 1}", 0.1, 0),
        ("{'reward': 5, 'score': 1, 'success': 0.5}", 1, 0.5),
        ("{'score': 1.0, 'pred': '4'}", 1, None),
        ("{'accuracy': True}", 1, 1),
        ("2 * False + 1.5", 1.5, None),
        ("len(reply) / row['level']", 1 / 3, None),
        ("np.float32(2)", 2, None),
    ],
)
def test_the_reward_and_the_success_of_a_result(played, result, reward, success):
    step = played(f"import numpy as np\ndef f(reply, row): return {result}")
    assert (step.reward, step.info["success"]) == (reward, success)


def test_a_dict_of_several_scores_names_its_total(played):
    code = "def f(reply, row): return {'accuracy': 1, 'length': 350, 'format': 0.5}"
    with pytest.raises(UserError, match=r"names no total.* total=accuracy,length,format"):
        played(code)
    assert played(code, total="accuracy,format").reward == 1.5
    with pytest.raises(UserError, match="no score 'formt'"):
        played(code, total="accuracy,formt")


def test_success_is_the_score_that_we_are_told(played):
    code = "def f(reply): return 2 * (reply == '4') + 1.5\ndef em(reply): return reply == '4'"
    for reply, right in (("4", 1), ("5", 0)):
        assert played(code, "f,em", reply, success="em").info["success"] == right
        assert played(code, "f", reply, success="f", solved=3).info["success"] == right
    with pytest.raises(UserError, match="solved=X"):
        played(code, "f", "5", success="f")
    with pytest.raises(UserError, match="no score 'exact', only f"):
        played(code, success="exact")


def test_a_success_that_is_only_sometimes_there_is_refused(played):
    played("def f(reply): return {'score': 1, 'acc': 1} if reply == '4' else 0")
    with pytest.raises(UserError, match="no score 'acc'"):
        validation.play(played.env, "5")


@pytest.mark.parametrize("side", ["inf", "nan"])
def test_only_the_reward_must_be_finite(played, side):
    step = played(f"def f(reply): return {{'score': 1, 'pred': float('{side}')}}")
    assert (step.reward, step.info["scores"]) == (1, {"score": 1, "pred": None})
    with pytest.raises(ValueError, match="the reward inf"):
        played("def f(reply): return float('inf')")


@pytest.mark.parametrize("nothing", ["None", "float('nan')"])
def test_a_function_that_does_not_apply_gives_no_verdict(played, nothing):
    code = f"def f(completions): return [{nothing}]\ndef g(completions): return [-1]"
    assert played(code).info == {"success": None, "scores": {"f": None}, "unscored": True}
    step = played(code, "f,g")
    assert (step.reward, step.info) == (-1, {"success": None, "scores": {"f": None, "g": -1}})


@pytest.mark.parametrize(
    "code",
    [
        "def f(predict_str, ground_truth, score=1.0): return score * (predict_str == ground_truth)",
        "def f(solution_str, ground_truth, **kwargs): return solution_str == ground_truth and len(kwargs) == 2",
        "def f(reward_input): return {'overall': reward_input['response'] == reward_input['ground_truth']}",
        "def f(reward_inputs, weight=1): return [x['response'] == x['ground_truth'] for x in reward_inputs]",
        "def f(completions, answer): return [completions == answer]",
        "def f(row, reply): return reply == row['answer']",
    ],
)
def test_arguments_are_bound_by_name(played, code):
    row = {"Question": "2 + 2?", "Answer": "4", "score": 7}
    assert [played(code, reply=reply, row=row).reward for reply in "45"] == [1, 0]


@pytest.mark.parametrize("arguments", ["text, gold", "reply, answer", "completions, trainer_state", "**kwargs"])
def test_an_argument_that_we_do_not_know_is_refused_with_those_that_we_do(played, arguments):
    with pytest.raises(UserError, match=r"It may take reply, row, .* the columns prompt, solution, level"):
        played(f"def f({arguments}): return 1")


def test_a_ground_truth_that_the_data_lacks_is_refused(played):
    with pytest.raises(UserError, match="answer=COLUMN"):
        played("def f(solution_str, ground_truth): return 0", row={"prompt": "?", "label": "4"})


def test_the_prompts_form_decides_that_of_trls_completions_and_a_function_is_called_once(played):
    code = (
        "calls = []\ndef f(completions, **_): calls.append(1); return [len(calls) * len(completions[0][0]['content'])]"
    )
    with pytest.raises(TypeError) as error:
        played(code)
    assert "completions=messages" in error.value.__notes__[0]
    assert played(code, completions="messages").reward == 2
    assert played(code, row={"prompt": CHAT}).reward == 3


def test_a_function_cannot_change_a_later_episodes_row(played):
    played("def f(reply, row): row['seen'].append(1); return len(row['seen'])", row=[ROW | {"seen": []}] * 2)
    validation.start(played.env, 0, {})
    assert validation.play(played.env, "4").reward == 1


def test_trls_function_gets_what_datasets_and_trl_give_it(tmp_path, own_datasets_cache):
    prepare = pytest.importorskip("trl.data_utils").prepare_multimodal_messages
    Image.new("RGB", (28, 28), "red").save(png := io.BytesIO(), "PNG")
    rows = datasets.Dataset.from_list([{"prompt": CHAT, "images": [{"bytes": png.getvalue()}], "answer": 1}])
    rows = rows.cast_column("images", datasets.List(datasets.Image()))
    rows = rows.cast_column("answer", datasets.ClassLabel(names=["cat", "dog"]))
    rows.to_parquet(data := tmp_path / "a.parquet")
    (tmp_path / "mine.py").write_text("def f(completions, **kwargs): return [0]")
    env = envs.make("dataset", data=str(data), reward=f"{tmp_path}/mine.py:f")
    validation.start(env, 0, {})
    validation.play(env, "dog")
    ((_, given, _),) = env.reward.last
    ((picture,),) = given["images"]
    assert picture.tobytes() == rows[0]["images"][0].tobytes() and given["answer"] == [rows[0]["answer"]] == [1]
    assert given["prompts"] == [prepare(CHAT, [picture])] and "prompt" not in given


def test_a_reward_that_always_stalls_stops_the_run_and_workers_wait_side_by_side(played, tmp_path):
    code = """import asyncio, os, pathlib
async def f(reply):
    folder = pathlib.Path(__file__).parent
    (folder / f"{reply}.began").touch()
    while len(list(folder.glob("*.began"))) < 2:  # until another reply is being scored
        await asyncio.sleep(0.01)
    return 1"""
    (tmp_path / "waits.py").write_text(code)
    (tmp_path / "a.jsonl").write_text(json.dumps(ROW))
    options = {"data": str(tmp_path / "a.jsonl"), "reward": f"{tmp_path}/waits.py:f"}
    (pool := Pool("dataset", options, 0.1)).run([(slot, validation.start, (0, {})) for slot in range(50)])
    with pytest.raises(UserError, match="stalls again and again"):
        pool.run([(slot, validation.play, ("a",)) for slot in range(50)])
    assert len(pool.envs) == 47

    (tmp_path / "a.began").unlink()
    (pool := Pool("dataset", options, 30, workers=2)).run([(slot, validation.start, (0, {})) for slot in range(2)])
    assert [step.reward for step in pool.run([(slot, validation.play, (str(slot),)) for slot in range(2)])] == [1, 1]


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
    step = played(TRL, "correctness_reward,short,compute_score", reply, success="correctness_reward", solved=2)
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


@pytest.mark.parametrize("solution", ["$4$", "no formula"])
def test_trls_accuracy_reward_runs_on_a_file_in_open_r1s_shape(played, solution):
    function = pytest.importorskip("trl.rewards").accuracy_reward
    row = {"problem": "2 + 2?", "prompt": CHAT, "solution": solution}
    step = played("from trl.rewards import accuracy_reward as f", reply="\\boxed{4}", row=row, success="f")
    (wanted,) = function([[{"role": "assistant", "content": "\\boxed{4}"}]], [solution])
    assert step.info["success"] == wanted == (1 if "4" in solution else None)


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
