import dataclasses
import json
import random

import numpy as np
import pytest
from helpers import stage
from PIL import Image

import envs
import rollout
import sft
from envs import UserError, vstar
from envs.common import pool, scenes, validation
from envs.vstar import ABLATIONS, CALL, FORCED
from gtr_turbo import config, load, problems
from gtr_turbo.records import rows_of
from gtr_turbo.score import ForwardPass, Sampling
from gtr_turbo.settings import resolve

SMALL = {"scene": 56, "offset": 28, "crop": 28}
POINTS = [(14, 14), (42, 14), (14, 42), (42, 42)]


def call(x, y):
    return f"<think>there</think>\n{CALL.format(x, y)}"


def answer(text):
    return f"<think>so</think> <answer>{text}</answer>"


def say(env, *replies):
    """The last step's observation, reward, end and scores."""
    for reply in replies:
        observation, reward, over, _, info = env.step(env.parse(reply)[0])
    return observation, reward, over, info["scores"]


def started(**options):
    env = envs.make("vstar", **SMALL | options)
    env.reset(seed=0)
    return env


def test_four_distinct_calls_score_a_format_of_1_60():
    env = started()
    assert say(env, *(call(*point) for point in POINTS))[0].prefill == FORCED
    _, reward, over, scores = say(env, f"{'ABCD'[env.right]}</answer>")
    assert scores == pytest.approx({"raw_accuracy": 1, "accuracy": 1, "format": 1.6, "tool_calls": 4})
    assert over and reward == pytest.approx(0.6 + 0.4 * 1.6)


@pytest.mark.parametrize(
    ("replies", "form"),
    [
        ([], 1.0),
        ([call(5, 5)], 1.0),
        ([call(5, 5), call(5, 5), call(11, 12)], 1.0),  # 9.2 px away
        ([call(5, 5), call(11, 13)], 1.2),  # 10 px
        ([call(0, 0), call(6, 0), call(12, 0)], 1.2),  # the second is not counted, so it does not shadow the third
        ([call(5, 5), call(-1, 10**400)], 1.2),  # outside the picture, but well formed
        ([call(5.0, 5)], 0),
        ([call("true", 5)], 0),
        ([call("5, 5", 5)], 0),
        ([call(5, 5).replace("search_coordinate", "zoom")], 0),
        ([call(5, 5) + " and more"], 0),
        ([CALL.format(5, 5) + "<think>late</think>"], 0),
        ([call(5, 5) + "<observation>made up</observation>"], 0),
        ([answer(" ")], 0),
        ([call(5, 5).replace("there", "as in <answer>A</answer>")], 0),  # it does not end the episode
        (["<think>only</think>"], 0),
    ],
)
def test_the_format_by_hand_and_accuracy_apart_from_it(replies, form):
    env = started()
    _, reward, over, scores = say(env, *replies, answer("ABCD"[env.right]))
    assert over and scores["format"] == pytest.approx(form) and reward == pytest.approx(0.6 + 0.4 * form)


def test_an_answer_without_a_thought_and_no_answer_at_all():
    env = started()
    assert say(env, f"<answer>{'ABCD'[env.right]}</answer>")[1] == 0.6
    assert say(started(), *[call(*point) for point in POINTS], "</answer>")[1:3] == (0, True)


@pytest.mark.parametrize(
    ("said", "right"),
    [(s, True) for s in ("B", "b", "(B)", "B.", "Dark Red.", "B. dark red", "(B) dark  red")]
    + [(s, False) for s in ("A", "red", "dark", "dark red car", "A. dark red", "B. red", "B or C", "", "bdark red")],
)
def test_the_letter_aware_match(said, right):
    assert vstar.names_choice(said, ["red", "dark red", "b"], 1) == right
    assert not vstar.names_choice("b", ["red", "dark red", "b"], 2)


def test_only_the_letter_is_paid_but_the_text_is_a_success_in_training_as_in_evaluation():
    for train in (True, False):
        env = started(train=train)
        _, reward, _, _, info = env.step(answer(env.options[env.right]))
        assert (info["success"], reward, info["scores"]["raw_accuracy"]) == (True, 0.4, False)


def test_an_answer_is_in_the_crop_and_not_in_the_overview(monkeypatch):
    overviews, crops = set(), set()
    for print_ in list(scenes.PRINTS):
        monkeypatch.setattr(random.Random, "choice", lambda self, items, p=print_: p if p in items else items[0])
        env = started()
        overviews.add(env.overview.tobytes())
        crops.add(say(env, call(14, 42))[0].pictures[0].tobytes())
    assert (len(overviews), len(crops)) == (1, 4)


@pytest.fixture(scope="module")
def nano(tmp_path_factory):
    out = tmp_path_factory.mktemp("vstar") / "base"
    stage("sft", task="vstar", model="nano", sft_steps=0, out=out)
    return out


class Script:
    """A sampler that says given replies, and notes what it was shown."""

    version = 0

    def __init__(self, chat, replies):
        self.replies = [chat.encode_reply(reply) for reply in replies]

    def generate(self, prompts, seeds, sampling):
        ids = self.replies.pop(0)
        return [(ids, [0.0] * len(ids))] * len(prompts)


@pytest.mark.parametrize("ablation", ABLATIONS)
def test_each_ablations_observation_and_mask(nano, ablation):
    cfg = resolve("sft", {"task": "vstar", "model": str(nano), "task_option": {"ablation": ablation}, "episodes": 1})
    policy, env, rethink = load.frozen(nano, cfg), cfg.make_env(False), ablation == "no123_rethink"
    replies = [answer("A") if rethink else call(*point) for point in POINTS] + ["C</answer>"]
    dealt = problems.for_evaluation(env, dataclasses.replace(cfg, group_size=1))
    (episode,) = rollout.rollout(Script(policy.chat, replies), policy.chat, cfg.make_pool(False), dealt, cfg)
    (row,), overview = episode.rows, env.reset(seed=episode.seed)[0].pictures[0]

    crops = [env.picture.crop((4 * x - 14, 4 * y - 14, 4 * x + 14, 4 * y + 14)) for x, y in POINTS]
    pictures, note = {
        "baseline": (crops, ""),
        "no_crop": ([overview.resize((28, 28))] * 4, ""),
        "black_image": ([Image.new("RGB", (28, 28), "black")] * 4, ""),
        "no2_noviz": ([], "Your point is noted."),
        "no23_multi_round": ([overview] * 4, "\nThis is the picture again. Build on your thoughts above."),
        "no123_rethink": ([], "Think about the question once more."),
    }[ablation]
    assert [picture.image for picture in row.pictures] == [overview, *pictures]
    text = policy.chat.backend.decode(policy.chat.collapsed(row), skip_special_tokens=False)
    seen = (
        f"<|user|><observation>\n{'<|vision_start|><|image_pad|><|vision_end|>' * bool(pictures)}{note}\n</observation>"
    )
    assert text.count(seen) == 4 and text.endswith(f"{seen}<|assistant|>{FORCED}C</answer><|end|>")
    assert ("<tool_call>" in text) != rethink

    trained = ForwardPass(policy, [row], Sampling()).ids.tolist()  # all that the loss ever sees
    assert policy.chat.backend.decode(trained, skip_special_tokens=False) == "".join(f"{r}<|end|>" for r in replies)
    assert episode.info["scores"]["format"] == pytest.approx(1.0 if rethink else 1.6)
    assert episode.info["scores"]["tool_calls"] == (0 if rethink else 4)


def test_the_warm_start_and_rl_build_the_same_ids(nano):
    cfg = resolve("sft", {"task": "vstar", "model": str(nano), "episodes": 1})
    chat, env = load.frozen(nano, cfg).chat, cfg.make_env(True)
    for seed in range(99):
        cfg.seed = seed
        turns, _ = validation.expert_episode(env, config.seed_of(seed, 0, 0), {})
        if turns[-1][0].prefill:
            break
    script = Script(chat, [reply for _, reply in turns])
    played = rollout.rollout(script, chat, cfg.make_pool(True), problems.for_training(env, cfg, 0), cfg)
    (ours,), (theirs,) = rows_of(played), sft.encoded(env, chat, cfg, turns, False)[1]
    assert played[0].success and len(turns) == 5 and ours.ids == theirs.ids
    assert [(t.start, t.end) for t in ours.turns] == [(t.start, t.end) for t in theirs.turns]


def dataset(folder, size=(100, 60), count=1, **fields):
    Image.new("RGB", size, "white").save(folder / "p.png")
    line = {"picture": "p.png", "question": "Which?", "options": ["one", "two", "three"], "answer": "two"} | fields
    (folder / "q.jsonl").write_text((json.dumps(line) + "\n") * count)
    return str(folder / "q.jsonl")


@pytest.mark.parametrize("size", [(2246, 1582), (5759, 1440), (301, 450), (20, 9), (3000, 40)])
def test_a_point_is_the_same_pixel_to_the_model_and_to_the_crop(nano, tmp_path, size):
    data, spot = dataset(tmp_path, size), (size[0] * 7 // 10, size[1] * 4 // 10)
    picture, radius = Image.new("RGB", size, "white"), max(2, size[0] // 150)
    picture.paste("blue", (spot[0] - radius, spot[1] - radius, spot[0] + radius, spot[1] + radius))
    picture.save(tmp_path / "p.png")
    chat, env = load.frozen(nano, config.Config()).chat, envs.make("vstar", data=data, offset=radius, crop=56)
    (overview,) = env.reset(seed=0, options={"grid": chat.grid})[0].pictures
    _, rows, columns = chat.layout(overview.size)["image_grid_thw"]
    assert (14 * columns, 14 * rows) == overview.size  # the processor leaves it alone
    y, x = np.argwhere(np.array(overview)[..., 0] < 128).mean(0) + 0.5  # where the model sees the spot
    assert say(env, call(round(x), round(y)))[0].pictures[0].getpixel((28, 28)) == (0, 0, 255)


def test_a_crop_is_clipped_and_stretched_and_a_point_outside_gives_a_note(tmp_path):
    env = envs.make("vstar", data=dataset(tmp_path, (1000, 600)), dot=True)
    env.reset(seed=0)
    (crop,) = say(env, call(18, 300))[0].pictures  # the square is x 0 to 200, y 118 to 482
    assert crop.size == (672, 672) and crop.getpixel((round(672 * 18 / 200), 336)) == (255, 0, 0)
    assert crop.getpixel((0, 0)) == (255, 255, 255)
    observation, _, over, _ = say(env, call(1001, 5))
    assert not over and not observation.pictures and "outside" in observation.text


def test_the_three_forms_of_data_give_the_same_question(tmp_path):
    (folder := tmp_path / "bench" / "direct_attributes").mkdir(parents=True)
    Image.new("RGB", (40, 30)).save(folder / "sa_1.JPG")
    (folder / "sa_1.json").write_text(json.dumps({"question": "Which?", "options": ["two", "one"], "bbox": [[1, 2]]}))
    shared = {"category": "direct_attributes"}
    text = "Which?\n(A) one\n(B) two\nAnswer with the option's letter from the given choices directly."
    own = shared | {"picture": "direct_attributes/sa_1.JPG", "question": "Which?", "options": ["one", "two"]}
    forms = {
        "hub": shared | {"image": "direct_attributes/sa_1.JPG", "text": text, "label": "B", "question_id": "0"},
        "text": own | {"answer": "two"},
        "labelled": own | {"options": ["A. one", "B. two"], "answer": "(b)"},
        "repeated": own | {"options": ["two", "one", "two"], "answer": "Two"},
        "letter": own | {"answer": "B"},
    }
    for name, line in forms.items():
        (folder.parent / name).write_text(json.dumps(line) + "\r\n\r\n", encoding="utf-8-sig")
    for name in ["", *forms]:
        env = envs.make("vstar", data=str(folder.parent / name))
        text = env.reset(seed=0)[0].text
        assert env.problems == 1 and text.endswith(("Which?\nA. one\nB. two", "Which?\nA. two\nB. one"))
        assert (env.options[env.right], env.kind) == ("two", "direct_attributes")
        assert env.rows[0].pictures == [folder / "sa_1.JPG"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"answer": "D"}, "neither"),
        ({"options": "ab"}, "list"),
        ({"options": ["two", None]}, "empty"),
        ({"picture": "x"}, "cannot read"),
        ({"question": ""}, "empty"),
    ],
)
def test_a_bad_line_is_named(tmp_path, fields, words):
    with pytest.raises(UserError, match=f"q.jsonl, line 1: .*{words}"):
        envs.make("vstar", data=dataset(tmp_path, **fields))


def test_evaluation_plays_each_item_once_with_options_shuffled_by_seed(nano, tmp_path):
    flags = {"task": "vstar", "model": nano, "data": dataset(tmp_path, count=30, category="c"), "max_new_tokens": 1}
    summary = stage("rollout", **flags, sampler="transformers", out=tmp_path / "out")
    played = [json.loads(line) for line in (tmp_path / "out/episodes.jsonl").read_text().splitlines()]
    assert sorted(e["options"]["problem"] for e in played) == list(range(30))
    assert list(summary["scores_by_kind"]["c"]) == ["raw_accuracy", "accuracy", "format", "tool_calls"]
    env, places = envs.make("vstar", data=flags["data"]), set()
    for episode in played:
        text = env.reset(seed=episode["seed"], options=episode["options"])[0].text
        assert f"\n{'ABC'[env.right]}. two" in text
        places.add(env.right)
    assert places == {0, 1, 2}


def test_folders_honour_an_answer_and_v_star_bench_is_its_two_official_ones(tmp_path):
    for name in ("direct_attributes", "relative_position", "OCR"):
        (tmp_path / name).mkdir()
        Image.new("I;16", (40, 30), 257 * 100).save(tmp_path / name / "a.png")
        (tmp_path / name / "a.json").write_text('{"question": "?", "options": ["red", "blue"], "answer": "blue"}')
    env = envs.make("vstar", data=str(tmp_path))
    found = [(env.rows.table[i]["category"], env.rows[i].answers) for i in range(env.problems)]
    assert found == [("direct_attributes", ["B"]), ("relative_position", ["B"])]
    assert env.reset(seed=0)[0].pictures[0].getpixel((0, 0)) == (100, 100, 100)


def test_a_picture_that_is_cut_short_loses_only_its_episode(tmp_path):
    data = dataset(tmp_path, (900, 900))
    (tmp_path / "p.png").write_bytes((tmp_path / "p.png").read_bytes()[:200])
    (fault,) = pool.Pool("vstar", {"data": data}, 10).run([(0, validation.start, (0, {}))])
    assert "p.png" in fault.message


def test_a_smaller_processor_gets_a_smaller_overview(tmp_path):
    option = {"size": '{"longest_edge": 3136}'}
    stage("sft", task="vstar", model="nano", sft_steps=0, processor_option=option, out=tmp_path / "m")
    assert load.frozen(tmp_path / "m", config.Config()).chat.grid == {"step": 28, "least": 784, "most": 3136}
