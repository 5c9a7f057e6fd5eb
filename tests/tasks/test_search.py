import json
import math
from collections import Counter

import pytest
from helpers import data

import envs
from envs import UserError, search
from envs.common import validation
from envs.data import retrieval

HOTPOT = {
    "question": "Which river passes the town where the Blue Mill stands?",
    "answer": "The Orla",
    "context": [
        ["Blue Mill", ["The Blue Mill is a mill.", " It stands in Tarn."]],
        ["Tarn", ["Tarn is a town on the river Orla."]],
        ["Red Mill", ["A mill by the sea."]],
        ["Cheese", ["Cheese is made of milk."]],
    ],
    "supporting_facts": [["Blue Mill", 0], ["Blue Mill", 1], ["Tarn", 0]],
}


def started(tmp_path, text, **options):
    (tmp_path / "questions").write_text(text)
    env = envs.make("search", data=str(tmp_path / "questions"), **options)
    env.reset(seed=0)
    return env


def test_bm25_equals_its_formula():
    texts = ["a b b c", "b c d d d e f", "a a", "g", "c b a b"]
    counts, average = [Counter(text.split()) for text in texts], 18 / 5

    def score(query, count):
        idf = {w: math.log(1 + (5 - (n := sum(w in c for c in counts)) + 0.5) / (n + 0.5)) for w in query}
        return sum(idf[w] * count[w] / (count[w] + 0.9 * (0.6 + 0.4 * count.total() / average)) for w in query)

    for query in ["a", "b", "a d", "c f g", "x", "a x", ""]:
        scores = [score(query.split(), count) for count in counts]
        wanted = sorted((i for i in range(5) if scores[i]), key=lambda i: -scores[i])[:3]
        assert retrieval.Index(texts, "search").top(query.upper(), 3) == wanted


@pytest.mark.parametrize(
    ("answer", "match", "f1"),
    [("orla", 1, 1), ("  the ORLA. ", 1, 1), ("river Orla", 0, 2 / 3), ("Orla Orla of Tarn", 0, 0.4), ("Tarn", 0, 0)],
)
def test_exact_match_and_f1_by_hand(tmp_path, answer, match, f1):
    _, reward, over, _, info = started(tmp_path, json.dumps([HOTPOT])).step(f"answer[{answer}]")
    assert over and reward == match and info["scores"] == pytest.approx({"exact_match": match, "f1": f1})


def test_musique_with_an_alias_and_a_larger_corpus(tmp_path):
    paragraphs = [{"title": title, "paragraph_text": "".join(text)} for title, text in HOTPOT["context"]]
    line = {"question": "Which?", "answer": "Orla", "answer_aliases": ["Old Water"], "paragraphs": paragraphs}
    (tmp_path / "corpus").write_text(json.dumps({"title": "Otters", "text": "Otters swim far and wide."}))
    env = started(tmp_path, f"{json.dumps(line)}\n" * 2, corpus=str(tmp_path / "corpus"), passage_words=2)
    assert env.step("search[otters]")[0].text == "Otters: Otters swim"
    assert env.step("Search[ mill ]")[0].text == "Blue Mill: The Blue\nRed Mill: A mill"  # pooled, and each once
    assert env.step("search[zebra]")[0].text == "Nothing was found."
    assert env.demonstrate() is None and env.step("answer[old water]")[1] == 1


def test_the_expert_reads_the_support_before_it_answers(tmp_path):
    replies = [
        json.loads(reply) for _, reply in validation.expert_episode(started(tmp_path, json.dumps([HOTPOT])), 0, {})[0]
    ]
    assert [reply["action"] for reply in replies] == ["search[Blue Mill]", "search[Tarn]", "answer[The Orla]"]


@pytest.mark.parametrize("file", ["hotpotqa/hotpot_train_sample.json", "musique/musique_ans_train_sample.jsonl"])
def test_demonstrations_on_the_real_files(file):
    env, won = envs.make("search", data=str(data(file))), 0
    for problem in range(env.problems):
        turns, _ = validation.expert_episode(env, 0, {"problem": problem})
        seen = "\n".join(observation.text for observation, _ in turns)
        env.reset(options={"problem": problem})
        assert len(env.question.support) >= 2
        read = all(text[:60] in seen for _, text in env.question.support)
        won += read and [env.step(env.parse(reply)[0])[1] for _, reply in turns][-1]
    print(f"{won} of {env.problems}")
    assert won >= 0.9 * env.problems
    assert envs.make("search", data=str(data(file))).index is env.index


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "no questions"),
        ("[{", "not valid JSON"),
        ('[{"context": [], "question": "?"}]', "item 1: it has no 'answer'"),
        (json.dumps([HOTPOT, HOTPOT | {"answer": None}]), "item 2: .* is empty"),
        ("[3]", "item 1"),
        (json.dumps([HOTPOT | {"choices": ["Orla", "Tarn"]}]), "cannot show its column 'choices'"),
        ('{"question": "?"}', "line 1: it has no 'answer'"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, words):
    with pytest.raises(UserError, match=words):
        started(tmp_path, text)


def test_support_goes_by_musiques_idx_and_a_missing_hop_leaves_no_demonstration(tmp_path):
    paragraphs = [{"idx": 3 - i, "title": t, "paragraph_text": s[0]} for i, (t, s) in enumerate(HOTPOT["context"])]
    hops = [{"paragraph_support_idx": 3}, {"paragraph_support_idx": 2}]
    env = started(
        tmp_path, json.dumps({"question": "?", "answer": "!", "paragraphs": paragraphs, "question_decomposition": hops})
    )
    assert [title for title, _ in env.question.support] == ["Blue Mill", "Tarn"]
    (tmp_path := tmp_path / "fullwiki").mkdir()
    assert started(tmp_path, json.dumps([HOTPOT | {"context": HOTPOT["context"][1:]}])).demonstrate() is None


def test_a_text_where_sentences_belong_is_one_sentence():
    record = {"question": "?", "answer": "a", "context": [["Title", "One sentence."]]}
    assert search.read_question(record)[1] == [("Title", "One sentence.")]
    with pytest.raises(TypeError, match='"supporting_facts" must be a list of pairs'):
        search.read_question(record | {"supporting_facts": ["Ab"]})
