"""An item of --demos: in our form, LLaVA's (RL4VLM, ViGoRL) or as messages (TRL, LLaMA-Factory)."""

import json
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..common.files import load_picture
from ..common.task import MARK, Observation, UserError
from . import identity, tools
from .cells import Source, check_marks, is_blank, messages_of, names_in, sources, text_of, unshown
from .schema import USUAL, lost, usual_columns
from .tables import Record

Exchange = tuple[Observation, str]  # what the model is shown, and the reply to learn
Results = dict[int, list[str]]  # by turn, where its prompt is the results of calls


def filled(value: Any) -> Any:
    """Parquet gives each object the keys of all the others, as None. This drops them."""
    if isinstance(value, dict):
        return {key: filled(inner) for key, inner in value.items() if inner is not None}
    return [filled(inner) for inner in value] if isinstance(value, list) else value


def without_tools(messages: list[Record]) -> tuple[list[Record], Results]:
    """Make a trace go by turns: calls join their reply's text, and their results one message."""
    plain, results, turn = list[Record](), Results(), 0
    for message in filled(messages):
        content = message.get("content", message.get("value", ""))
        if calls := message.pop("tool_calls", None):
            written = tools.write_calls(list(map(tools.as_call, calls)))
            message["content"] = f"{text_of(content, []).rstrip()}\n{written}".lstrip()
        if message.get("role") != "tool":
            plain.append(message)
            turn += message.get("role", message.get("from")) in ("assistant", "gpt")
            continue
        if turn not in results:
            plain.append({"role": "user", "content": []})
        plain[-1]["content"].append(content if isinstance(content, list) else str(content))
        results.setdefault(turn, []).append(text_of(plain[-1]["content"][-1], []))
    return plain, results


def conversation_of(item: Record, folder: Path) -> tuple[str, list[str], list[Source], Results]:
    """Its system text, its prompts and replies by turns, its pictures, and any tools' results."""
    item = {name: value for name, value in item.items() if value == value}  # NaN is not
    match item:
        case {"conversations": [dict(), *_] as messages}:
            pass
        case {"prompt": str(prompt), "reply": str(reply)}:
            messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
        case {"messages": [dict(), *_] as messages}:
            pass
        case _:
            raise UserError('it must have the texts "prompt" and "reply", or a list of "messages"')
    messages, results = without_tools(messages)
    system, texts, inside = messages_of(messages)
    if len(texts) % 2:
        raise UserError("its last message must be a reply")

    columns = [name for name in item if name in USUAL["pictures"] and not is_blank(item[name])]
    if len(columns) > 1:
        raise UserError(f"it has pictures under both {columns[0]!r} and {columns[1]!r}")
    pictures = sources(item[columns[0]] if columns else inside, folder)
    if not check_marks(" ".join(texts[::2]), pictures):  # the pictures then come first
        texts[0] = MARK * len(pictures) + texts[0]
    texts = [unicodedata.normalize("NFC", text) for text in texts]
    return system or item.get("system") or "", texts, pictures, results


def exchanges(item: Record, folder: Path, offered: Sequence[Record] = (), ignore: str = "") -> list[Exchange]:
    """A demonstration's turns. If it lists no tools, it has those that the task has `offered`."""
    system, texts, pictures, results = conversation_of(item, folder)
    read = ["messages", "conversations", "tools", *USUAL["pictures"], *names_in(ignore)]
    unused, shown = [name for name in item if name not in read], " ".join([system, *texts])
    choices = [name for name in usual_columns(unused, "choices") if unshown(item[name], shown)]
    for column in [*choices, *lost(item, unused, shown)]:
        raise UserError(f"its {column!r} would not be shown; put it in the prompt, or remove it")

    loaded = map(load_picture, pictures)

    def observation(prompt: str) -> Observation:
        return Observation.marked(prompt, [next(loaded) for _ in range(prompt.count(MARK))], system)

    def answered(results: list[str]) -> Observation:
        return tools.answered([tools.shown(observation(r).parts(), len(r)) for r in results])

    seen = [answered(results[i]) if i in results else observation(t) for i, t in enumerate(texts[::2])]
    own = item.get("tools") or []
    own = filled(json.loads(own) if isinstance(own, str) else own)
    own = [one if "function" in one else {"type": "function", "function": {**one}} for one in own]
    seen[0].tools = own or list(offered)
    calls = [call for turn in results for call in tools.read_calls(texts[2 * turn - 1])[1] if call]
    if unknown := {c["name"] for c in calls} - {s["function"].get("name") for s in seen[0].tools}:
        raise UserError(f'it calls {min(unknown)!r}, which neither its "tools" nor the task offers')
    return list(zip(seen, texts[1::2], strict=True))


def problems_in(item: Record, folder: Path) -> list[str]:
    """The identity of a demonstration's first prompt, and then of each problem that it may hold."""
    _, (first, *_), pictures, _ = conversation_of(item, folder)
    return identity.within(first, pictures[: first.count(MARK)])
