"""Questions from HotpotQA, MuSiQue, Search-R1 or FlashRAG files, answered by searching passages."""

import functools
import itertools
import json
import re
import string
from collections import Counter
from dataclasses import dataclass
from typing import Any

from .common.files import listed
from .common.task import Observation, Options, Start, Step, Task, UserError
from .data.cells import names_in, tidy
from .data.identity import identities
from .data.retrieval import Index, command, retrieve
from .data.schema import lost
from .data.splits import open_split
from .data.tables import Table

Passage = tuple[str, str]  # a title and a text
SHOWN = 3  # passages a search
KNOWN = """question context paragraphs supporting_facts question_decomposition answer_aliases evidences prompt"""
THOUGHTS = {"search": "I need to read about this", "answer": "The passages give the answer"}


@dataclass
class Question:
    text: str
    answers: list[str]
    support: list[Passage]  # in the order of the hops, where the file gives one
    kind: str


def normalised(answer: str) -> list[str]:
    """Its words, in lower case, without the punctuation and articles that mean nothing.

    Unlike SQuAD's rule, it keeps 3.5 from 35, -5 from 5, C++ from C, and vitamin A from vitamin.
    """
    meaningful = r"(?<=\d)[./:-](?=\d)|(?<!\w)[-.](?=\d)|(?<=\w)[+#]+"
    text = re.sub(rf"({meaningful})|[{re.escape(string.punctuation)}]", r"\1", answer.lower())
    return re.sub(r"\b(a|an|the)\s+(?=\S)", " ", text).split() or answer.split()


def f1(answer: str, gold: str) -> float:
    said, wanted = normalised(answer), normalised(gold)
    shared = sum((Counter(said) & Counter(wanted)).values())
    return 2 * shared / (len(said) + len(wanted)) if shared else 0.0


def text_of(value: Any) -> str:
    if type(value) not in (str, int, float):
        raise TypeError(f"{value!r:.40} is not a text")
    return " ".join(tidy(str(value)).split())


def pairs(record: dict[str, Any], key: str) -> list[list]:
    if isinstance(columns := record.get(key), dict):  # on the hub, pairs are two lists
        return [list(pair) for pair in zip(*columns.values(), strict=True)]
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in listed(record.get(key))):
        raise TypeError(f'"{key}" must be a list of pairs')
    return listed(record.get(key))


def passage_of(record: dict[str, Any]) -> Passage:
    """A corpus's passage. In FlashRAG's `contents` the first line is the title, often in quotes."""
    if record.get("contents") is None:
        return text_of(record["title"]), text_of(record["text"])
    title, _, body = record["contents"].partition("\n")
    return text_of(title).strip('"'), text_of(body)


def read_question(record: dict[str, Any], ignore: str = "") -> tuple[Question, list[Passage]]:
    unused = [name for name in record if name not in KNOWN.split() + names_in(ignore)]
    for column in lost(record, unused, str(record.get("question"))):
        raise UserError(f"the task search cannot show its column {column!r}; give --task-option ignore={column}")
    passages, support, kind = list[Passage](), list[Passage](), record.get("data_source") or ""
    if "golden_answers" in record:  # Search-R1 and FlashRAG, whose passages are elsewhere
        record = record | {"answer": record["golden_answers"]}
    elif "context" in record:  # HotpotQA
        passages = [(text_of(title), text_of(" ".join(listed(body)))) for title, body in pairs(record, "context")]
        titles = dict.fromkeys(text_of(title) for title, _ in pairs(record, "supporting_facts"))
        support, kind = [p for title in titles for p in passages if p[0] == title], record.get("type") or ""
        support *= titles.keys() <= dict(passages).keys()  # a fullwiki file may lack a hop
    elif "paragraphs" in record:  # MuSiQue
        paragraphs = listed(record["paragraphs"])
        passages = [(text_of(p["title"]), text_of(p["paragraph_text"])) for p in paragraphs]
        hops = [hop.get("paragraph_support_idx") for hop in listed(record.get("question_decomposition"))]
        numbers = [paragraph.get("idx", i) for i, paragraph in enumerate(paragraphs)]
        hops += [number for number, p in zip(numbers, paragraphs, strict=True) if p.get("is_supporting") is True]
        support = [passages[numbers.index(number)] for number in dict.fromkeys(hops) if number is not None]
        kind = f"{len(support)} hops" if support else ""
    given = listed(record["answer"])
    answers = [text_of(answer) for answer in [*given, *listed(record.get("answer_aliases"))]]
    if not (given and answers[0] and text_of(record["question"])):
        raise ValueError("its question or its answer is empty")
    return Question(text_of(record["question"]), answers, support, text_of(kind)), passages


@functools.cache
def load(table: Table, corpus: Table | None, ignore: str) -> tuple[list[Question], list[Passage]]:
    """The questions, and their pooled passages together with those of any corpus file."""
    if not (read := list(table.each(lambda row: read_question(row, ignore)))):
        raise UserError(f"{table.name} holds no questions")
    passages = itertools.chain(*(own for _, own in read), corpus.each(passage_of) if corpus else [])
    return [question for question, _ in read], list(dict.fromkeys(passages))


@functools.cache
def index(table: Table, corpus: Table | None, ignore: str) -> Index:
    if not (passages := load(table, corpus, ignore)[1]):
        advice = "give --task-option corpus=FILE, or retriever=URL"
        raise UserError(f"{table.name} holds no passages; {advice}")
    return Index([f"{title} {text}" for title, text in passages], "search")


@functools.cache
def check_retriever(url: str) -> None:
    """Ask it once, before any long work."""
    try:
        list(map(passage_of, retrieve(url, "who", SHOWN)))
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        cause = getattr(error, "reason", "its reply has another form")  # the URL may hold a secret
        raise UserError(f"the retriever does not answer as Search-R1's does: {type(error).__name__}: {cause}") from None


class Search(Task):
    system = (
        "Answer the question with the help of a search engine. Reply with one JSON object that has the keys "
        '"thoughts" and "action". The action is search[words], which shows three passages, or answer[text], with an '
        "answer of as few words as possible."
    )
    conversation, max_turns = True, 10
    reading_options = ("encoding", "ignore")
    recipe = {"context": 8192, "sft_batch": 32, "thought_weight": 0.2, "valid_reward": 0.0, "invalid_reward": -0.2}
    nano_recipe = {"sft_steps": 40, "sft_batch": 2, "iterations": 2, "episodes": 8, "max_new_tokens": 64}
    nano_recipe |= {"task_option": {"passage_words": "20"}, "eval_episodes": 8}
    nano_recipe |= {"context": 2048, "thought_weight": 1.0}

    def __init__(
        self,
        train: bool = False,
        data: str = "",
        split: str = "",
        corpus: str = "",  # a file of further passages
        passage_words: int = 200,
        text: bool = True,
        retriever: str = "",  # a server that searches in place of our own index
        encoding: str = "",
        ignore: str = "",
    ) -> None:
        if passage_words < 1 or not text:
            raise UserError("the task search is text only, and needs passage_words of at least 1")
        if not data:
            raise UserError("the task search needs --data: a HotpotQA, MuSiQue, Search-R1 or FlashRAG file")
        table = open_split(data, split, train, encoding, ignore)
        further = open_split(corpus, "", True, encoding, "split") if corpus else None
        self.questions, self.passages = load(table, further, ignore)
        self.problems, self.passage_words, self.retriever = len(self.questions), passage_words, retriever
        if retriever and corpus:
            raise UserError("a retriever has its own corpus, so give only one of the two options")
        if retriever:
            check_retriever(retriever)
        else:
            self.index = index(table, further, ignore)

    def identities(self) -> list[str]:
        return identities(f"Question: {question.text}" for question in self.questions)

    def reset(self, *, seed: int | None = None, options: Options = None) -> Start:
        self.question = self.questions[self.problem(seed, options)]
        self.turn, self.read = 0, set[Passage]()
        self.about = {"kind": self.question.kind} if self.question.kind else {}
        return Observation(f"Question: {self.question.text}"), self.about

    def accepts(self, action: str) -> bool:
        return bool(command(action, *THOUGHTS)[0])

    def search(self, query: str) -> list[Passage]:
        if self.retriever:
            return [passage_of(document) for document in retrieve(self.retriever, query, SHOWN)]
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
        info = {"success": match, "scores": scores} | self.about
        return Observation(seen), float(match), verb == "answer", self.turn >= self.max_turns, info

    def has_expert(self) -> bool:
        return not self.retriever and any(question.support for question in self.questions)

    def demonstrate(self) -> str | None:
        """Search for each supporting passage by its title, and answer once all have been shown.

        Where titles repeat, the query adds the first words. A passage that none finds is a loss.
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
