"""For search and the shop: BM25, Search-R1's server, and actions of the form verb[text]."""

import functools
import json
import re
import urllib.parse
import urllib.request
from typing import Any

import numpy as np

from ..common.task import UserError, require


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


class Index:
    """BM25 over texts, as Lucene scores it."""

    def __init__(self, texts: list[str], extra: str) -> None:
        bm25s, vocabulary = require("bm25s", extra), dict[str, int]()
        ids = [[vocabulary.setdefault(word, len(vocabulary)) for word in words(text)] for text in texts]
        self.bm25 = bm25s.BM25(k1=0.9, b=0.4)
        self.bm25.index((ids, vocabulary), show_progress=False)
        self.top = functools.lru_cache(maxsize=4096)(self._top)  # a shopper pages through it

    def _top(self, query: str, count: int) -> list[int]:
        """The best texts that share a word with the query. Among equals, the earlier come first."""
        scores = self.bm25.get_scores_from_ids(self.bm25.get_tokens_ids(words(query)))
        least = np.partition(scores, -count)[-count] if count < len(scores) else 0
        found = np.flatnonzero((scores >= least) & (scores > 0))
        return found[np.argsort(-scores[found], kind="stable")[:count]].tolist()


def retrieve(url: str, query: str, count: int) -> list[dict[str, Any]]:
    """The best documents for a query, from a Search-R1 server. The URL may omit /retrieve."""
    if not url.startswith(("http://", "https://")):
        raise UserError("a retriever's URL starts with http:// or https://")
    body = json.dumps({"queries": [query], "topk": count, "return_scores": True}).encode()
    address = url if urllib.parse.urlsplit(url).path.strip("/") else url.rstrip("/") + "/retrieve"
    request = urllib.request.Request(address, body, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=60) as response:
        return [item.get("document", item) for item in json.load(response)["result"][0][:count]]


def command(action: str | None, *verbs: str) -> tuple[str, str]:
    """An action's verb and text; both are empty if it is not one of these verbs with some text."""
    match = re.fullmatch(rf"({'|'.join(verbs)}) ?\[ ?(\S.*)\]", " ".join((action or "").split()), re.IGNORECASE)
    return (match[1].lower(), match[2].strip()) if match else ("", "")
