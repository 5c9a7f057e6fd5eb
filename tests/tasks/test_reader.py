"""The one reader: files as people save them, and questions that keep all their parts."""

import base64
import io
import json
import os
import unicodedata

import datasets
import pandas
import pytest
from PIL import Image

import envs
from envs import UserError
from envs.common import validation
from envs.data import demos
from envs.data.tables import Table

ROWS = [("Un café, s\u2019il vous plaît?", "007"), ("None", "2020-01-02")]
RECORDS = [{"question": question, "answer": answer} for question, answer in ROWS]
FRAME = pandas.DataFrame(RECORDS)
CSV = FRAME.to_csv(index=False)
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
Image.new("RGB", (28, 28), "red").save(PNG := io.BytesIO(), "PNG")
BASE64 = base64.b64encode(PNG.getvalue()).decode()


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def written(path, content):
    if isinstance(content, list):
        content = "".join(json.dumps(row) + "\n" for row in content)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(path)


def read(data, train=False, **options):
    """What the model is shown, and the expert's boxed answer, for each problem."""
    env, found = envs.make("dataset", train, data=str(data), **options), []
    for problem in range(env.problems):
        shown = validation.start(env, 0, {"problem": problem}).written()
        found.append((shown, env.demonstrate().removeprefix("\\boxed{").removesuffix("}")))
    return found


SAVED = {
    "plain.csv": CSV,
    "tabs.tsv": FRAME.to_csv(index=False, sep="\t"),
    "index.csv": FRAME.to_csv(),
    "title.csv": "Questions, week 1\n\n" + CSV,
    "details.csv": "sep=;\nExported;today\nAsked;Told\n" + FRAME.to_csv(index=False, sep=";") + ";\n",
    "excel.CSV": CSV.replace("\n", "\r\n").encode("cp1252"),
    "unicode.txt": FRAME.to_csv(index=False, sep="\t").encode("utf-16"),
    "mac.csv": unicodedata.normalize("NFD", CSV).replace("\n", "\r"),
    "typed.csv": CSV.replace("question,answer", "Question , ANSWER").replace(",0", ", 0").replace("Un ", "Un\xa0"),
    "fenced.csv": f"```csv\n{CSV}```\n",
    "notepad.jsonl": ("\ufeff" + LINES.replace("\n", "\r\n \r\n")),
    "powershell.jsonl": LINES.encode("utf-16"),
    "lines.json": LINES,
    "list.jsonl": json.dumps(RECORDS, indent=1),
    "wrapped.json": json.dumps({"version": 1, "tags": ["a"], "data": RECORDS}),
    **{f"{form}.json": FRAME.to_json(orient=form) for form in ("columns", "index", "split", "table", "records")},
    "table.parquet": FRAME.to_parquet(),
}


@pytest.mark.quick
@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_files_problems(tmp_path, name):
    assert read(written(tmp_path / name, SAVED[name])) == ROWS


@pytest.mark.parametrize("name", ["title.csv", "excel.CSV", "wrapped.json", "table.parquet"])
def test_a_file_means_the_same_in_a_folder_and_to_search(tmp_path, name):
    data = written(tmp_path / "folder" / name, SAVED[name])
    assert read(tmp_path / "folder") == ROWS
    corpus = written(tmp_path / "corpus.tsv", "title\ttext\nA\tB\n")
    assert [(q.text, *q.answers) for q in envs.make("search", data=data, corpus=corpus).questions] == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'question,answer\nOne?,1\nTwo?,"2\nThree?,3\nFour?,4\n', "line 3: a cell opens a quote"),
        ("a.csv", 'question,answer\nOne?,"1\nTwo?,2\nThree?,"3\n', "line 2: a cell opens a quote"),
        ("a.csv", 'question,answer\n"One\nline?",1\nTwo?,1,000\n', "line 4: it has more cells than the header"),
        ("a.csv", "question,answer,answer\nOne?,1,2\n", "two columns named 'answer'"),
        ("a.csv", "question;answer\nOne?;1,250\n", "line 2: its answer 1,250 may be 1250 or 1.250"),
        ("a.csv", "question,A,B,C,D,answer\n?,1,2,3,4,2\n", "answer_is=index or =number or =text"),
        ("a.csv", "question,option1,option2,option3,option4,answer\n?,w,x,y,z,2\n!,w,x,y,z,1\n", "=index or =number,"),
        ("a.jsonl", [{"question": "?", "choices": [2, 0, 3, 1], "answer": 2}], "answer_is="),
        ("a.jsonl", [{"question": "Sort 3, 1, 2.", "answer": [1, 2, 3]}], "is the list .* answer=answer"),
        ("a.jsonl", [{"question": "All?", "choices": list("xyz"), "answer": ["A", "C"]}], "is the list"),
        ("a.jsonl", [{"problem": "2 + 2?", "solution": "Add them to get 4."}], "marks no answer.* answer=solution"),
        ("a.csv", "question,A,B,C,answer\n?,x,y,z,B\n", "show no choices; name theirs among a, b, c"),
        ("a.csv", "question,answer_a,answer_b,answer\n?,x,y,B\n", "show no choices"),
        ("a.csv", "question,opa,opb,answer\n?,x,y,(b)\n", "show no choices"),
        ("a.csv", "prompt,question,answer\nRead.,Age?,5\n", "column 'question' holds a question"),
        ("a.csv", "prompt,passage,answer\nAge?,Bob is 5.,5\n", "column 'passage' holds a context"),
        ("a.csv", "question,A,B,C,D,answer\n?,w,,y,z,C\n", "one of its choices is empty"),
        ("a.xlsx", b"PK\3\4\x14\0\0\0\x08\0" + bytes(range(256)), "is not text"),
        ("a.jsonl", LINES + "\n{", "line 4: it is not one JSON object"),
        ("a.jsonl", [{"question": "?", "choices": ["x", "y"], "answer": "E"}], "neither a choice"),
        ("a.jsonl", [{"question": "?", "choices": "x or y", "answer": "x"}], "must be a list of 2"),
        ("a.jsonl", [{"question": "?", "figure": "a.png", "answer": 1}], "column 'figure' holds a picture"),
        ("a.jsonl", [{"question": "?", "context": [["a", "b"]], "answer": 1}], "its context must be a text"),
    ],
    ids=lambda value: value[-20:] if isinstance(value, str) else "",
)
def test_what_is_broken_or_ambiguous_is_named(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(written(tmp_path / name, content))


def test_a_sheet_with_semicolons_has_decimal_commas(tmp_path):
    data = written(
        tmp_path / "a.csv", "question;answer\nHalf?;0,5\nMuch?;-1 234,50\nMore?;2.000,5\nThird?;0,333\nWhich?;1, 2\n"
    )
    assert [answer for _, answer in read(data)] == ["0.5", "-1234.50", "2000.5", "0.333", "1, 2"]
    env = envs.make("dataset", data=data)
    validation.start(env, 0, {"problem": 0})
    assert validation.play(env, r"\boxed{\frac{1}{2}}").reward == 1


@pytest.mark.parametrize(
    "row",
    [
        {"choices": ["3", "1", "4", "2"], "answer": "C"},
        {"options": [3, 1, 4, 2], "answer": "C"},
        {"options": ["(A) 3", "(B) 1", "(C) 4", "(D) 2"], "answer": "(c)"},
        {"choices": {"text": ["3", "1", "4", "2"], "label": ["1", "2", "3", "4"]}, "answerKey": "3"},  # ARC's
        {"options": {"A": "3", "B": "1", "C": "4", "D": "2", "E": None}, "answer": "C"},
        {"A": 3, "B": 1, "C": 4, "D": 2, "answer": "C"},
        {"option1": 3, "option2": 1, "option3": 4, "option4": 2, "answer": "C"},
        {"question": "2 + 2?\n(A) 3\n(B) 1\n(C) 4\n(D) 2", "choices": ["3", "1", "4", "2"], "answer": "C"},
    ],
)
def test_choices_are_shown_with_letters_and_the_answer_is_the_letter(tmp_path, row):
    data = written(tmp_path / "a.jsonl", [{"question": "2 + 2?"} | row])
    assert read(data) == [("2 + 2?\nA. 3\nB. 1\nC. 4\nD. 2", "C")]
    env = envs.make("dataset", data=data)
    assert "letter" in validation.start(env, 0, {}).system
    assert [validation.play(env, f"\\boxed{{{letter}}}").reward for letter in "ABCD"] == [0, 0, 1, 0]


def test_the_whole_file_tells_whether_choices_count_from_one(tmp_path):
    frame = pandas.DataFrame({"question": "?", "choices": [["x", "y", "z"]] * 2, "answer": [1, 3]})
    assert read(written(tmp_path / "a.csv", frame.to_csv())) == [("?\nA. x\nB. y\nC. z", letter) for letter in "AC"]


@pytest.mark.parametrize(("reading", "letter"), [("index", "C"), ("number", "B"), ("text", "A")])
def test_an_option_says_how_answers_name_choices(tmp_path, reading, letter):
    data = written(tmp_path / "a.jsonl", [{"question": "?", "choices": [2, 0, 3, 1], "answer": 2}])
    assert read(data, answer_is=reading)[0][1] == letter
    assert f"a choice's {reading}" in envs.make("dataset", data=data, answer_is=reading).remark


def test_mmlu_loads_unasked_by_its_type_or_by_its_zeros(tmp_path):
    rows = [{"question": "?", "choices": ["3", "1", "4", "2"], "answer": answer} for answer in (2, 0)]
    typed = datasets.Dataset.from_list(rows[:1]).cast_column("answer", datasets.ClassLabel(names=list("ABCD")))
    typed.to_parquet(tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet")[0][1] == read(written(tmp_path / "a.jsonl", rows))[0][1] == "C"


@pytest.mark.parametrize(
    ("content", "options", "prompt", "answers"),
    [
        ("question,answers\n?,['Paris' 'St 1 2']\n", {}, "?", ["Paris", "St 1 2"]),
        ("question,choices,answer\n?,[1.5 -2],B\n", {}, "?\nA. 1.5\nB. -2", ["B"]),
        ([{"question": "?", "answer": [1, 2]}], {"answer": "answer"}, "?", ["1", "2"]),
        ([{"question": "?", "reward_model": {"ground_truth": [1, 2]}}], {}, "?", ["1", "2"]),
        ("problem,solution\n?,$2 \\cdot x + 1$\n", {}, "?", ["$2 \\cdot x + 1$"]),
        ("problem,solution\n?,It is so.\n", {"answer": "solution"}, "?", ["It is so."]),
        ("question,opa,opb,answer\n?,x,y,B\n", {"choices": "opa,opb"}, "?\nA. x\nB. y", ["B"]),
        ("question,id,answer\nVitamin?,7,B\n", {"choices": "none"}, "Vitamin?", ["B"]),
        ("question,id,answer\n(A) x (B) y,7,B\n", {}, "(A) x (B) y", ["B"]),
        ("prompt,passage,question,answer\nP. Q?,P.,Q?,1\n", {}, "P. Q?", ["1"]),
        ("prompt,passage,question,answer\nRead.,P.,Q?,1\n", {"question": "question"}, "P.\n\nQ?", ["1"]),
    ],
)
def test_what_is_plain_or_has_been_settled_is_read(tmp_path, content, options, prompt, answers):
    data = written(tmp_path / ("a.csv" if isinstance(content, str) else "a.jsonl"), content)
    problem = envs.make("dataset", data=data, **options).rows[0]
    assert (problem.prompt, problem.answers) == (prompt, answers)


@pytest.mark.parametrize("column", ["image", "figure"])
def test_a_problem_is_the_same_whatever_is_shown_of_it(tmp_path, column):
    row = {"passage": "P", "question": "?", "choices": ["x", "y"], "hint": "H", column: BASE64, "answer": "x"}
    data = written(tmp_path / "a.jsonl", [row, row | {"passage": "Q"}, row | {column: None}])
    changes = [{}, {"pictures": "none"}, {"context": "none"}, {"context": "hint"}, {"choices": "none"}]
    found = {tuple(envs.make("dataset", data=data, **{"pictures": column} | x).identities()) for x in changes}
    assert [len(set(identities)) for identities in found] == [3]
    demo = {"prompt": "P\n\n?\nA. x\nB. y", "reply": "A", "image": BASE64}
    assert demos.problem_of(demo, tmp_path) == found.pop()[0]


def test_a_passage_is_shown_and_other_columns_are_named(tmp_path):
    row = {"id": 7, "passage": "Ann has 3.", "question": "How many?", "hint": "Count.", "answer": 3, "a": 1, "b": 2}
    data = written(tmp_path / "a.jsonl", [row])
    assert read(data) == [("Ann has 3.\n\nHow many?", "3")]
    assert read(data, context="hint,passage") == [("Count.\n\nAnn has 3.\n\nHow many?", "3")]
    assert envs.make("dataset", data=data).unread == ["id", "hint", "a", "b"]
    assert envs.make("dataset", data=data, context="none").unread == ["id", "passage", "hint", "a", "b"]


def chat(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "Colour?"}]}]


@pytest.mark.parametrize("task", ["dataset", "vstar"])
@pytest.mark.parametrize(
    "row",
    [
        {"question": "Colour?", "answer": "red", "file_name": "red.png"},
        {"question": "Colour?", "answer": "red", "image": BASE64},
        {"question": "Colour?", "answer": "red", "images": [f"data:image/png;base64,{BASE64}"]},
        {"messages": [*chat({"type": "image", "image": "red.png"}), {"role": "assistant", "content": "\\boxed{red}"}]},
        {
            "messages": chat({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{BASE64}"}}),
            "answer": "red",
        },
    ],
)
def test_pictures_in_an_image_folder_in_base64_and_in_messages(tmp_path, task, row):
    for split, count in (("train", 2), ("test", 1)):
        written(tmp_path / split / "metadata.jsonl", [row] * count)
        written(tmp_path / split / "red.png", PNG.getvalue())
    assert [envs.make(task, train, data=str(tmp_path)).problems for train in (True, False)] == [2, 1]
    env = envs.make(task, data=str(tmp_path / "test"))
    shown = validation.start(env, 0, {})
    assert shown.text.endswith("Colour?") and [picture.getpixel((0, 0)) for picture in shown.pictures] == [(255, 0, 0)]
    assert validation.play(env, "<think>.</think><answer>red</answer>").info["success"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_file_that_is_rewritten_with_the_same_size_and_time_gives_the_new_rows(tmp_path, name):
    path, sizes = tmp_path / name, set()
    for answer in "12":
        rows = [{"question": "?", "answer": answer}] * 2
        written(path, rows if name == "a.jsonl" else pandas.DataFrame(rows).to_parquet())
        os.utime(path, (1e9, 1e9))
        sizes.add(path.stat().st_size)
        assert Table(str(path))[1]["answer"] == answer
    assert len(sizes) == 1


def test_demonstrations_come_from_the_same_reader_and_lose_nothing(tmp_path):
    table = Table(written(tmp_path / "a.csv", f"Mine\n\nPrompt;Reply;System;Image\nÉté?;Oui;Be brief.;{BASE64}\n"))
    ((shown, reply),) = demos.exchanges(table[0], table.folder)
    assert (shown.system, shown.written(), reply) == ("Be brief.", "<image>Été?", "Oui")
    calls = {"role": "assistant", "content": "", "thinking": "Hm."}
    with pytest.raises(UserError, match='a message has "thinking"'):
        demos.exchanges({"messages": [*chat(), calls]}, tmp_path)
    for part in ({"passage": "Ann has 3."}, {"choices": ["x", "y"]}):
        with pytest.raises(UserError, match="would not be shown"):
            demos.exchanges({"prompt": "?", "reply": "A"} | part, tmp_path)
        assert demos.exchanges({"prompt": "Ann has 3. x or y?", "reply": "A"} | part, tmp_path)
