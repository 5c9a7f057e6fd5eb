"""The one reader: files as people save them, and questions that keep all their parts."""

import base64
import hashlib
import io
import json
import os
import unicodedata

import datasets
import numpy
import pandas
import pytest
from PIL import Image

import envs
from envs import UserError
from envs.common import validation
from envs.data import demos
from envs.data.tables import read_table
from gtr_turbo import config, problems

pytestmark = pytest.mark.usefixtures("own_datasets_cache")
ROWS = [("Un café, s\u2019il vous plaît?", "007"), ("None", "2020-01-02")]
RECORDS = [{"question": question, "answer": answer} for question, answer in ROWS]
FRAME = pandas.DataFrame(RECORDS)
CSV = FRAME.to_csv(index=False)
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
Image.new("RGB", (28, 28), "red").save(PNG := io.BytesIO(), "PNG")
BASE64 = base64.b64encode(PNG.getvalue()).decode()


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
    "excel.CSV": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "big.csv": b"\xfe\xff" + CSV.encode("utf-16-be"),
    "unicode.txt": FRAME.to_csv(index=False, sep="\t").encode("utf-16"),
    "mac.csv": unicodedata.normalize("NFD", CSV).replace("\n", "\r"),
    "typed.csv": CSV.replace("question,answer", "Question , ANSWER").replace(",0", ", 0").replace("Un ", "Un\xa0"),
    "fenced.csv": f"```csv\n{CSV}```\n",
    "notepad.jsonl": ("\ufeff" + LINES.replace("\n", "\r\n \r\n")),
    "powershell.jsonl": LINES.encode("utf-16"),
    "lines.json": LINES,
    "list.jsonl": json.dumps(RECORDS, indent=1),
    "wrapped.json": json.dumps({"version": 1, "tags": ["a"], "data": RECORDS}),
    **{f"{form}.json": FRAME.to_json(orient=form) for form in ("table", "records")},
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
        ("a.csv", "prompt,question,answer\nRead.,Age?,5\n", "column 'question' could be part of the question"),
        ("a.csv", "prompt,passage,answer\nAge?,Bob is 5.,5\n", "column 'passage' could be part"),
        ("a.jsonl", [{"question": "?", "image": BASE64, "mask": BASE64, "answer": 1}], "pictures=image,mask"),
        ("a.csv", "document,question,answer\nBob is 5.,Age?,5\n", "context=document, or .* ignore=document"),
        ("a.jsonl", [*RECORDS, RECORDS[0] | {"facts": ["so he has five more than Ann"]}], "line 3: .*'facts'"),
        ("a.jsonl", [RECORDS[0] | {"原文": "小明今年五岁。"}], "ignore=原文"),
        ("a.csv", "question,answer\nWhat is 6 \xd7 7?,42\n".encode("cp1252"), "encoding=cp1252 .* Windows-1252"),
        ("a.csv", "question,answer,Split\n1?,1,train\n2?,2,test\n", "a file of its own.* ignore=split"),
        ("a.csv", "question,answer,fold\n1?,1,Train\n2?,2,val\n", "'fold' .* has the splits train, val"),
        ("a.jsonl", [{"prompt": "<|im_start|>user\n1?<|im_end|>\n<|im_start|>assistant\n", "answer": 1}], "template"),
        ("a.jsonl", [{"prompt": "User: 1?\nAssistant: Let me see.\n<think>", "answer": 1}], "retemplate=true"),
        ("a.csv", "question,A,B,C,D,answer\n?,w,,y,z,C\n", "one of its choices is empty"),
        *[("a.json", FRAME.to_json(orient=form), 'orient="records"') for form in ("columns", "index", "split")],
        ("a.json", json.dumps({"version": "1", "questions": RECORDS}), "must be JSON Lines or a list"),
        ("a.csv", "problem,solution\nWhere?,In Rome\n", "marks no answer.* answer=solution"),
        ("a.jsonl", [{"question": "?", "choices": ["A", "B"], "answer": "A"}], "answer_is=letter or =text"),
        ("a.xlsx", b"PK\3\4\x14\0\0\0\x08\0" + bytes(range(256)), "is not text"),
        ("a.jsonl", LINES + "\n{", "line 4: it is not one JSON object"),
        ("a.jsonl", [{"question": "?", "choices": ["x", "y"], "answer": "E"}], "neither a choice"),
        ("a.jsonl", [{"question": "?", "choices": "x or y", "answer": "x"}], "must be a list of 2"),
        ("a.jsonl", [{"question": "?", "figure": "a.png", "answer": 1}], "show it with --task-option pictures=figure"),
        ("a.jsonl", [{"question": "?", "context": [["a", "b"]], "answer": 1}], "its context must be a text"),
    ],
    ids=lambda value: value[-20:] if isinstance(value, str) else "",
)
def test_what_is_broken_or_ambiguous_is_named(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(written(tmp_path / name, content))


@pytest.mark.parametrize("delimiter", ";\t")
def test_a_sheet_with_semicolons_or_tabs_has_decimal_commas(tmp_path, delimiter):
    content = "question;answer\nHalf?;0,5\nMuch?;-1 234,50\nMore?;2.000,5\nThird?;0,333\nWhich?;1, 2\n"
    data = written(tmp_path / "a.csv", content.replace(";", delimiter))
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
        ("document,question,answer\nBob is 5.,Age?,5\n", {"context": "document"}, "Bob is 5.\n\nAge?", ["5"]),
        ("Document,question,answer\nBob is 5.,Age?,5\n", {"ignore": "Document"}, "Age?", ["5"]),
        ("question,subject,solution,answer\n?,high school european history,It is so.,5\n", {}, "?", ["5"]),
        ("question,answer\n6 \xd7 7?,42\n".encode("cp1252"), {"encoding": "cp1252"}, "6 \xd7 7?", ["42"]),
        ("question,answer\nBy what?,train\nOr?,bus\n", {}, "By what?", ["train"]),
        ("question,answer,split\n?,1,test\n!,2,test\n", {}, "?", ["1"]),
        ("question,id,answer\n(A) x (B) y,7,B\n", {}, "(A) x (B) y", ["B"]),
        ("prompt,passage,question,answer\nP. Q?,P.,Q?,1\n", {}, "P. Q?", ["1"]),
        ("prompt,passage,question,answer\nRead.,P.,Q?,1\n", {"question": "question"}, "P.\n\nQ?", ["1"]),
    ],
)
def test_what_is_plain_or_has_been_settled_is_read(tmp_path, content, options, prompt, answers):
    data = written(tmp_path / ("a.jsonl" if isinstance(content, list) else "a.csv"), content)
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
    assert demos.problems_in(demo, tmp_path)[0] == found.pop()[0]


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
        assert read_table(path)[1]["answer"] == answer
    assert len(sizes) == 1


def test_demonstrations_come_from_the_same_reader_and_lose_nothing(tmp_path):
    written(tmp_path / "a.csv", f"Mine\n\nPrompt;Reply;System;Image\nÉté?;Oui;Be brief.;{BASE64}\n")
    table = read_table(tmp_path / "a.csv")
    ((shown, reply),) = demos.exchanges(table[0], table.folder)
    assert (shown.system, shown.written(), reply) == ("Be brief.", "<image>Été?", "Oui")
    calls = {"role": "assistant", "content": "", "thinking": "Hm."}
    with pytest.raises(UserError, match='a message has "thinking"'):
        demos.exchanges({"messages": [*chat(), calls]}, tmp_path)
    for part in ({"passage": "Ann has 3."}, {"document": "Ann has 3."}, {"choices": ["x", "y"]}):
        with pytest.raises(UserError, match="would not be shown"):
            demos.exchanges({"prompt": "?", "reply": "A"} | part, tmp_path)
        assert demos.exchanges({"prompt": "Ann has 3. x or y?", "reply": "A"} | part, tmp_path)


def numbered(*numbers, **more):
    return [{"question": f"{n}?", "answer": str(n)} | more for n in numbers]


def test_a_column_of_splits_is_refused_unless_it_is_ignored(tmp_path):
    data = written(tmp_path / "a.jsonl", numbered(1, split="test") + numbered(2, 3, split="train"))
    with pytest.raises(UserError, match="has the splits test, train"):
        read(data, True, split="train")
    assert len(read(data, ignore="split")) == 3


@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize("other", ["test_set.jsonl", "train_2.jsonl", "train.json", "train/more.jsonl"])
def test_a_file_in_a_folder_is_used_or_named(tmp_path, other, train):
    written(tmp_path / "train.jsonl", numbered(1, 2))
    written(tmp_path / other, numbered(3, 4))
    with pytest.raises(UserError, match=f"{other}.*ignore="):
        read(tmp_path, train)
    assert read(tmp_path, train, ignore=other.rpartition("/")[2]) == [("1?", "1"), ("2?", "2")]
    if "_" in other:
        assert read(tmp_path, train, split=other.removesuffix(".jsonl"))[0] == ("3?", "3")


@pytest.mark.parametrize("kept_back", [None, "", -1])
def test_a_test_split_without_answers_is_not_chosen_unasked(tmp_path, kept_back):
    written(tmp_path / "test.jsonl", numbered(1, 2, answer=kept_back))
    written(tmp_path / "validation.jsonl", numbered(3, 4))
    with pytest.raises(UserError, match="nothing under 'answer'; give --eval-split validation"):
        read(tmp_path)
    assert read(tmp_path, split="validation")[0] == ("3?", "3")


def test_one_reader_serves_wherever_a_file_lies_and_shards_are_one_split(tmp_path):
    (tmp_path / "set").mkdir()
    written(tmp_path / "set/train/d.csv", CSV)
    assert read(tmp_path / "set", True) == ROWS
    for name, numbers in {"train-00000-of-00002": [1], "train-00001-of-00002": [2], "test-00000-of-00001": [3]}.items():
        written(tmp_path / f"set/main/{name}.parquet", pandas.DataFrame(numbered(*numbers)).to_parquet())
    assert [len(read(f"{tmp_path}/set:main", train)) for train in (True, False)] == [2, 1]


def test_what_pandas_and_datasets_do_to_values_is_undone(tmp_path):
    data = written(tmp_path / "a.jsonl", numbered(1, 2, system=float("nan"), image=float("nan")))
    assert validation.start(envs.make("dataset", data=data), 0, {"problem": 0}) == envs.Observation("1?")

    kinds = {"question": datasets.Value("string"), "answer": datasets.Value("float32")}
    rows = datasets.Dataset.from_list(numbered(1, answer=0.1), datasets.Features(kinds))
    rows.with_format("torch").save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "saved") == [("1?", "0.1")]

    rows = datasets.Dataset.from_list(numbered(1, answer=1))
    rows.cast_column("answer", datasets.ClassLabel(names=["cat", "dog"])).to_parquet(tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == [("1?", "dog")]


def test_a_column_that_datasets_stores_as_json_is_decoded(tmp_path):
    kinds = datasets.Features({"prompt": datasets.List(datasets.Json()), "answer": datasets.Value("string")})
    datasets.Dataset.from_list([{"prompt": chat(), "answer": "red"}], kinds).save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "saved") == [("Colour?", "red")]


def test_a_prompts_last_message_from_the_assistant_starts_the_reply(tmp_path):
    row = {"prompt": [*chat(), {"role": "assistant", "content": "It is \\boxed{"}], "answer": "red"}
    env = envs.make("dataset", data=written(tmp_path / "a.jsonl", [row]))
    assert validation.start(env, 0, {}).prefill == "It is \\boxed{" and validation.play(env, "red}").reward == 1


def test_search_and_vstar_lose_no_passage_either(tmp_path):
    row = {"question": "Age?", "answer": "5", "document": "Bob is 5."}
    for task, more in (("search", {"context": [["T", ["S"]]]}), ("vstar", {"image": BASE64})):
        data = written(tmp_path / f"{task}.jsonl", [row | more])
        with pytest.raises(UserError, match="ignore=document"):
            envs.make(task, data=data)
        assert envs.make(task, data=data, ignore="document").problems == 1


@pytest.mark.parametrize("choice", ["Both A and B", "(a) or (b)", "None of the above", "Only C"])
def test_vstar_keeps_the_order_of_choices_that_refer_to_others(tmp_path, choice):
    row = {"question": "?", "image": BASE64, "options": ["x", "y", "z", choice], "answer": "D"}
    env = envs.make("vstar", data=written(tmp_path / "a.jsonl", [row]))
    assert {validation.start(env, seed, {}).text.endswith(f"x\nB. y\nC. z\nD. {choice}") for seed in range(9)} == {True}


@pytest.mark.parametrize("form", ["bmp", "tiff"])
def test_pictures_that_start_alike_are_two_problems_and_an_older_list_still_knows_them(tmp_path, form):
    for n in range(20):
        picture = Image.new("RGB", (300, 300))
        picture.putpixel((150, 150), (n, 0, 0))
        picture.save(tmp_path / f"{n}.{form}")
    data = written(tmp_path / "a.jsonl", [{"question": "?", "image": f"{n}.{form}", "answer": 1} for n in range(20)])
    cfg = config.Config(task="dataset", data=data)
    assert [len(side) for side in problems.divide(cfg)] == [18, 2]

    content = (tmp_path / f"0.{form}").read_bytes()  # its key, as the first lists had it
    identity = hashlib.sha256(b"?" + content[: 2**16] + b"%d" % len(content)).hexdigest()[:16]
    listed = numpy.frombuffer(hashlib.blake2b(identity.encode(), digest_size=8).digest(), "<u8")
    assert problems.outside(problems.keys(cfg, train=False), listed) == []


@pytest.mark.parametrize("form", ["%s Think step by step.", "Solve this: %s", "Be brief.\n%s\nBox it. Thanks!"])
def test_a_demonstration_of_evaluations_problem_is_left_out_whatever_sentences_it_adds(tmp_path, form):
    questions = [f"Ann has {n}.5 cakes. How many is that" for n in range(20)]
    data = written(tmp_path / "a.jsonl", [{"question": question, "answer": 1} for question in questions])
    shown = written(tmp_path / "demos.jsonl", [{"prompt": form % question, "reply": "1"} for question in questions])
    cfg = config.Config(task="dataset", data=data, demos=shown)
    training = problems.divide(cfg).training
    assert list(problems.teachable(cfg)[1]) == training and len(training) == 18
    assert set(problems.keys(cfg, train=True)[training]) < set(problems.taught(cfg))
