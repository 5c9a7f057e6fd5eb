"""Multi-hop questions from HotpotQA or MuSiQue files, answered by searching passages."""

import functools
import json
import re
import string
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .files import load_records
from .retrieval import Index, command
from .task import Observation, Span, Step, Task, UserError

Passage = tuple[str, str]  # a title and a text
SHOWN = 3  # passages a search
THOUGHTS = {"search": "I need to read about this", "answer": "The passages give the answer"}


@dataclass
class Question:
    text: str
    answers: list[str]
    support: list[Passage]  # in the order of the hops, where the file gives one
    kind: str


def normalised(answer: str) -> list[str]:
    """Its words, in lower case, without punctuation and articles."""
    text = answer.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(a|an|the)\b", " ", text).split()


def f1(answer: str, gold: str) -> float:
    said, wanted = normalised(answer), normalised(gold)
    shared = sum((Counter(said) & Counter(wanted)).values())
    return 2 * shared / (len(said) + len(wanted)) if shared else 0.0


def text_of(value: Any) -> str:
    if type(value) not in (str, int, float):
        raise TypeError(f"{value!r:.40} is not a text")
    return " ".join(str(value).split())


def read_question(record: dict[str, Any]) -> tuple[Question, list[Passage]]:
    if "context" in record:  # HotpotQA
        passages = [(text_of(title), text_of(" ".join(sentences))) for title, sentences in record["context"]]
        titles = dict.fromkeys(text_of(title) for title, _ in record.get("supporting_facts") or [])
        support, kind = [p for title in titles for p in passages if p[0] == title], record.get("type") or ""
        support *= titles.keys() <= dict(passages).keys()  # a fullwiki file may lack a hop
    else:  # MuSiQue
        paragraphs = record["paragraphs"]
        passages = [(text_of(p["title"]), text_of(p["paragraph_text"])) for p in paragraphs]
        hops = [hop.get("paragraph_support_idx") for hop in record.get("question_decomposition") or []]
        numbers = [paragraph.get("idx", i) for i, paragraph in enumerate(paragraphs)]
        hops += [number for number, p in zip(numbers, paragraphs, strict=True) if p.get("is_supporting") is True]
        support = [passages[numbers.index(number)] for number in dict.fromkeys(hops) if number is not None]
        kind = f"{len(support)} hops" if support else ""
    aliases = record.get("answer_aliases") or []
    answers = [text_of(answer) for answer in [record["answer"], *([aliases] if isinstance(aliases, str) else aliases)]]
    if not (answers[0] and text_of(record["question"])):
        raise ValueError("its question or its answer is empty")
    return Question(text_of(record["question"]), answers, support, text_of(kind)), passages


@functools.cache
def load(data: str, corpus: str) -> tuple[list[Question], list[Passage]]:
    """The questions, and their pooled passages together with those of any corpus file."""
    if not data:
        raise UserError("the task search needs --data: a HotpotQA or MuSiQue file")
    questions, passages, place = [], [], data
    try:
        for place, record in load_records(Path(data)).items():  # noqa: B007
            question, own = read_question(record)
            questions.append(question)
            passages += own
        for place, record in load_records(Path(corpus)).items() if corpus else []:  # noqa: B007
            passages.append((text_of(record["title"]), text_of(record["text"])))
    except KeyError as error:
        raise UserError(f"{place}: it has no {error}") from None
    except (TypeError, ValueError, AttributeError, IndexError) as error:
        raise UserError(f"{place}: it is not in HotpotQA's, MuSiQue's or a corpus's form: {error}") from None
    if not (questions and passages):
        raise UserError(f"{data} holds no {'passages' if questions else 'questions'}")
    return questions, list(dict.fromkeys(passages))


@functools.cache
def index(data: str, corpus: str) -> Index:
    return Index([f"{title} {text}" for title, text in load(data, corpus)[1]], "search")


class Search(Task):
    system = (
        "Answer the question with the help of a search engine. Reply with one JSON object that has the keys "
        '"thoughts" and "action". The action is search[words], which shows three passages, or answer[text], with an '
        "answer of as few words as possible."
    )
    conversation, max_turns = True, 10
    recipe = {"context": 8192, "sft_batch": 32, "thought_weight": 0.2, "valid_reward": 0.0, "invalid_reward": -0.2}
    nano_recipe = {"sft_steps": 40, "sft_batch": 2, "iterations": 2, "episodes": 8, "max_new_tokens": 64}
    nano_recipe |= {"task_option": {"passage_words": "20"}, "eval_episodes": 8}

    def __init__(self, data: str = "", corpus: str = "", passage_words: int = 200, text: bool = True) -> None:
        """`corpus` adds a file of passages, each with a "title" and a "text". A passage is shown up to a length."""
        if passage_words < 1 or not text:
            raise UserError("the task search is text only, and needs passage_words of at least 1")
        self.questions, self.passages = load(data, corpus)
        self.index, self.problems, self.passage_words = index(data, corpus), len(self.questions), passage_words

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Observation, dict]:
        self.question = self.questions[self.problem(seed, options)]
        self.turn, self.read = 0, set[Passage]()
        return Observation(f"Question: {self.question.text}"), {}

    def parse(self, reply: str) -> tuple[str | None, Span]:
        action, thought = super().parse(reply)
        return (action if command(action, *THOUGHTS)[0] else None), thought

    def search(self, query: str) -> list[Passage]:
        return [self.passages[i] for i in self.index.top(query, SHOWN)]

    def step(self, action: str | None) -> Step:
        self.turn += 1
        (verb, text), seen = command(action, *THOUGHTS), "The action must be search[words] or answer[text]."
        if verb == "search":
            self.read.update(found := self.search(text))
            shown = [f"{title}: {' '.join(body.split()[: self.passage_words])}" for title, body in found]
            seen = "\n".join(shown) or "Nothing was found."
        golds = self.question.answers if verb == "answer" else []
        match = any(normalised(text) == normalised(gold) for gold in golds)
        scores = {"exact_match": match, "f1": max([float(match), *(f1(text, gold) for gold in golds)])}
        info = {"success": match, "scores": scores} | ({"kind": self.question.kind} if self.question.kind else {})
        return Observation(seen), float(match), verb == "answer", self.turn >= self.max_turns, info

    def demonstrate(self) -> str | None:
        """Search for each supporting passage by its title, and answer only once all have been shown.

        Where passages share a title, the query takes the passage's first words too. One that no query finds is a loss.
        """
        if not self.question.support:
            return None
        verb, text = "answer", self.question.answers[0]
        if unread := [passage for passage in self.question.support if passage not in self.read]:
            title, body = unread[0]
            queries = (" ".join([title, *body.split()[:count]]) for count in (0, 4, 8, 16))
            found = next((query for query in queries if unread[0] in self.search(query)), None)
            verb, text = ("search", found) if found else ("answer", "I could not find it")
        return json.dumps({"thoughts": THOUGHTS[verb], "action": f"{verb}[{text}]"}, ensure_ascii=False)

    def phrases(self) -> list[str]:
        return [self.system, "Question: ", '{"thoughts": "', '", "action": "', ']"}', *THOUGHTS.values(), *THOUGHTS]
