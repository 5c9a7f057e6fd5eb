"""--task dataset, and the other tasks that read tables. The files are written with the library that publishers use."""

import io
import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer

import datasets
import pytest
from helpers import metrics, stage
from PIL import Image

import envs
from envs import Observation, UserError
from envs.common import validation
from envs.data.answers import final_answer, matches
from gtr_turbo import config, problems

pytestmark = pytest.mark.usefixtures("own_datasets_cache")
RED, BLUE = (Image.new("RGB", (28, 28), colour) for colour in ("red", "blue"))


def png(image):
    image.save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def saved(rows, path, **features):
    table = datasets.Dataset.from_list(rows) if path.suffix != ".jsonl" else None
    for name, feature in features.items():
        table = table.cast_column(name, feature)
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        {".parquet": table.to_parquet, ".json": table.to_json, ".csv": table.to_csv, "": table.save_to_disk}[
            path.suffix
        ](path)
    return str(path)


def played(reply, problem=0, **options):
    env = envs.make("dataset", **options)
    return validation.start(env, 0, {"problem": problem}), validation.play(env, reply)


def colours(observation):
    return [part if isinstance(part, str) else part.getpixel((0, 0)) for part in observation.parts()]


@pytest.mark.quick
@pytest.mark.parametrize("name", ["a.parquet", "a [1].jsonl", "a.json", "a.csv", "folder"])
def test_every_container_gives_the_same_problem_and_keeps_texts_as_they_are(tmp_path, name):
    rows = [{"problem": "Agent?", "answer": "007"}, {"problem": "None", "answer": "2020-01-02"}]
    data = saved(rows, tmp_path / name)
    env = envs.make("dataset", data=data)
    assert [env.rows.table[i] for i in range(env.problems)] == rows
    seen, step = played(r"Easy. \boxed{007}", data=data)
    assert seen == Observation("Agent?") and (step.reward, step.thought, step.terminated) == (1, (0, 6), True)
    assert envs.make("dataset", data=data).rows is env.rows


def test_the_publishers_forms(tmp_path):
    RED.save(tmp_path / "red.png")
    embedded = [{"bytes": png(RED), "path": None}, {"bytes": png(BLUE), "path": "gone.png"}]
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Is <image> like <image>?"}]
    wanted = ["Is ", (255, 0, 0), " like ", (0, 0, 255), "?"]

    row = {"problem": chat[1]["content"], "images": embedded, "answer": "no"}
    easy_r1 = saved([row], tmp_path / "a.parquet", images=datasets.List(datasets.Image()))
    seen, step = played("<answer>No.</answer>", data=easy_r1)
    assert colours(seen) == wanted and step.reward == 1

    verl = saved([{"prompt": chat, "images": embedded, "reward_model": {"ground_truth": "no"}}], tmp_path / "b.parquet")
    seen, step = played("no", data=verl)
    assert colours(seen) == wanted and seen.system == "Be brief." and step.reward == 1

    trl = saved([{"prompt": "Colour?", "image": "red.png", "label": "red"}], tmp_path / "c.jsonl")
    seen, step = played("red", data=trl, answer="label")
    assert colours(seen) == [(255, 0, 0), "Colour?"] and step.reward == 1

    rows = [
        {"question": "?", "answer": "48 + 24 = 72\n#### 72"},
        {"question": "?", "golden_answers": ["NYC", "New York"]},
    ]
    gsm8k, flashrag = saved(rows[:1], tmp_path / "d.jsonl"), saved(rows[1:], tmp_path / "e.jsonl")
    assert played("So.\n#### 72", data=gsm8k)[1].reward == played("new york", data=flashrag)[1].reward == 1


def test_a_folder_of_spreadsheets_as_people_save_them(tmp_path):
    RED.save(tmp_path / "red.png")
    (tmp_path / "train.csv").write_bytes("\ufeffQuestion; Answer;Image\r\nAgent?;007;red.png;\r\n;;\r\n".encode())
    (tmp_path / "test.csv").write_text("question,answer\nWhat is 999 + 1?,1,000\n")
    env = envs.make("dataset", train=True, data=str(tmp_path))
    assert env.problems == 1 and env.rows[0] == ("", "Agent?", [], [tmp_path / "red.png"], ["007"], "")
    with pytest.raises(UserError, match="line 2: it has more cells than the header"):
        envs.make("dataset", data=str(tmp_path))


def test_training_and_evaluation_take_their_own_splits(tmp_path):
    sizes = {"train": 3, "validation": 2}
    splits = {name: datasets.Dataset.from_list([{"problem": "?", "answer": "1"}] * n) for name, n in sizes.items()}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "set")
    assert [envs.make("dataset", train, data=str(tmp_path / "set")).problems for train in (True, False)] == [3, 2]
    with pytest.raises(UserError, match="its splits are: train, validation"):
        envs.make("dataset", data=str(tmp_path / "set"), split="test")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"query": "?", "answer": "1"}, "its question is empty"),
        ({"problem": "?", "answer": " ", "solution": "Prose."}, "its answer must be"),
        ({"problem": "?", "answer": float("nan")}, "its answer must be"),
        ({"problem": "<image>", "answer": "1"}, "1 <image>, but 0 pictures"),
        ({"problem": "?", "answer": "1", "images": ["gone.png"]}, "gone.png"),
        ({"problem": "?", "answer": "1", "image": {"bytes": "AAAA"}}, "an embedded picture"),
        ([1], "not one JSON object"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, message):
    data = saved([{"problem": "?", "answer": 0}] * 2 + [row], tmp_path / "a.jsonl")
    with pytest.raises(UserError, match=f"a.jsonl, line 3: .*{message}"):
        stage("train", task="dataset", data=data, model="nano", out=tmp_path / "run")


@pytest.mark.parametrize(
    ("reply", "gold", "right"),
    [
        (r"\boxed{1} or rather \boxed{\frac{1}{2}}", "0.5", True),
        (r"<think>3</think><answer>\boxed{2\sqrt{2}}</answer>", r"2 \sqrt 2", True),
        ("It comes to 1,000 dollars.", "1000", False),
        ("It is 3, since 7-4", "-4", False),
        (r"\boxed{71} and not 72", "72", False),
        (r"\boxed{god}", "dog", False),
        (r"\boxed{room 21}", "moor 21", False),
        (r"\boxed{\text{Paris}}", "paris", True),
        (r"\boxed{__import__('os').abort()}", "1", False),
        ("", "0", False),
        (r"\boxed{2020-02-01}", "2020-01-02", False),
        (r"\boxed{3,2,1}", "1,2,3", False),
        (r"\boxed{5 km}", "5 m", False),
        (r"\boxed{12 \times 3}", "36", False),
        (r"\boxed{0.0000001}", "0.0000004", False),
        (r"\boxed{0.00001}", "1e-05", True),
        (r"\boxed{\$1,200.00}", "1200", True),
        (r"\boxed{x = 5}", "5", True),
        (r"\boxed{1 + x}", "x+1", True),
    ],
)
def test_the_default_reward(reply, gold, right):
    assert matches(reply, final_answer(gold)[0]) == right


def test_training_goes_through_the_problems_in_shuffled_epochs(tmp_path):
    data = saved([{"problem": f"{n}?", "answer": n} for n in range(7)], tmp_path / "a.jsonl")
    cfg = config.Config(task="dataset", data=data, hold_out=False, episodes=6, group_size=2)
    task = cfg.make_env(train=True)
    dealt = [e.options["problem"] for i in range(1, 8) for e in problems.for_training(task, cfg, i)]
    epochs = [tuple(dealt[::2][i : i + 7]) for i in (0, 7, 14)]
    assert dealt[::2] == dealt[1::2] and len(set(epochs)) == 3 and all(sorted(e) == list(range(7)) for e in epochs)


def test_a_run_resumes_in_place_and_reports_pass_at_k(text_model, tmp_path, capsys):
    (tmp_path / "mine.py").write_text(
        "def score(reply, row): return {'score': 0, 'accuracy': int(reply < 'a'), 'n': row['n']}"
    )
    data = saved([{"problem": f"{n}?", "n": n} for n in range(6)], tmp_path / "a.jsonl")
    task = {"task": "dataset", "data": data, "task_option": {"reward": f"{tmp_path}/mine.py:score"}}
    task |= {"context": 64, "max_new_tokens": 3, "sampler": "transformers"}
    flags = task | {"model": text_model, "episodes": 4, "group_size": 2, "guidance": "kl", "out": tmp_path / "run"}
    stage("train", **flags, hold_out=False, iterations=1)
    assert "6 problems train, and 6 evaluate; under --no-hold-out" in capsys.readouterr().err
    stage("train", **flags, hold_out=False, iterations=3)
    assert sum(2 * line["scores"]["n"] for line in metrics(tmp_path / "run")[1:]) == sum(range(6))

    task["hold_out"] = False
    found = stage("rollout", **task, model=tmp_path / "run/agent", group_size=3, temperature=1, out=tmp_path / "test")
    wins = Counter()
    for episode in map(json.loads, (tmp_path / "test/episodes.jsonl").read_text().splitlines()):
        wins[episode["options"]["problem"]] += episode["success"]
    assert found["episodes"] == 18 and found["success"] < found["pass@3"] == sum(map(bool, wins.values())) / 6


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_vstar_reads_vigorls_problems_with_free_answers(tmp_path, name):
    RED.save(tmp_path / "red.png")
    data = saved([{"problem": "<image>\nColour?", "images": ["red.png"], "answer": "dark red"}], tmp_path / name)
    env = envs.make("vstar", data=data)
    for answer, right in (("Dark red.", True), ("red", False), ("A", False)):
        assert validation.start(env, 0, {}).text.endswith("pixels.\nColour?") and "letter" not in env.system
        assert validation.play(env, f"<think>.</think><answer>{answer}</answer>").info["success"] == right


CORPUS = [{"id": "0", "contents": '"Paris"\nIt lies on the Seine.'}, {"id": "1", "contents": "Rome\nOn the Tiber."}]


@pytest.fixture
def retriever():
    """Search-R1's protocol, on this machine."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            assert self.path == "/retrieve" and asked["topk"] == 3 and asked["return_scores"]
            hits = [[{"document": d, "score": 1} for d in CORPUS if q in d["contents"]] for q in asked["queries"]]
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"result": hits}).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(("name", "answers"), [("a.jsonl", "Paris"), ("a.parquet", ["Lutetia", "Paris"])])
def test_search_reads_search_r1s_files_with_a_corpus_or_a_retriever(tmp_path, retriever, name, answers):
    data = saved([{"question": "Which city?", "golden_answers": answers}], tmp_path / name)
    corpus = saved(CORPUS, tmp_path / "corpus.jsonl")
    for option in ({"corpus": corpus}, {"retriever": retriever}, {"retriever": f"{retriever}/retrieve"}):
        env = envs.make("search", data=data, **option)
        env.reset(seed=0)
        assert env.step("search[Seine]")[0].text == "Paris: It lies on the Seine."
        assert [env.step(f"answer[{city}]")[1] for city in ("P", "paris")] == [0, 1]
    with pytest.raises(UserError, match="holds no passages"):
        envs.make("search", data=data)


def test_a_run_reports_no_success_unless_told_and_learns_nothing_without_a_verdict(text_model, tmp_path):
    (tmp_path / "mine.py").write_text("def f(completions, n): return [len(completions[0]) + 100 if n[0] % 2 else None]")
    data = saved([{"problem": f"{n}?", "n": n} for n in range(4)], tmp_path / "a.jsonl")
    flags = {"task": "dataset", "data": data, "task_option": {"reward": f"{tmp_path}/mine.py:f"}, "hold_out": False}
    flags |= {"context": 64, "max_new_tokens": 3, "sampler": "transformers", "model": text_model}
    stage("train", **flags, episodes=8, group_size=2, iterations=1, out=tmp_path / "run")
    line = metrics(tmp_path / "run")[-1]
    assert line["success"] is None and line["eval_success"] is None and line["return"] == line["scores"]["f"] >= 100
