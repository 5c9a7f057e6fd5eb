"""The forms that an item of --demos may take: our own, LLaVA's (RL4VLM, ViGoRL) and messages (TRL, LLaMA-Factory)."""

import json
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..common.files import listed, load_picture
from ..common.task import MARK, Observation, UserError
from . import identity, tools
from .cells import Source, is_blank, messages_of, names_in, sources, text_of, unshown
from .schema import USUAL, lost, usual_columns
from .tables import Record, uncased

Exchange = tuple[Observation, str]  # what the model is shown, and the reply to learn
Results = dict[int, list[str]]  # by turn, where its prompt is the results of calls


def filled(value: Any) -> Any:
    """Parquet gives each object the keys of all the others, as None. This drops them."""
    if isinstance(value, dict):
        return {key: filled(inner) for key, inner in value.items() if inner is not None}
    return [filled(inner) for inner in value] if isinstance(value, list) else value


def schemas_of(item: Record) -> list[tools.Schema]:
    given = uncased(item).get("tools") or []
    schemas = filled(json.loads(given) if isinstance(given, str) else given)
    if not (isinstance(schemas, list) and all(isinstance(schema, dict) for schema in schemas)):
        raise UserError('its "tools" must be a list of schemas')
    return [schema if "function" in schema else {"type": "function", "function": schema} for schema in schemas]


def without_tools(messages: Any) -> tuple[Any, Results]:
    """Make a trace go by turns: calls join their reply's text, and a run of results becomes one user's message."""
    if not (isinstance(messages, list) and all(isinstance(message, dict) for message in messages)):
        return messages, {}
    plain, results, turn = list[Record](), Results(), 0
    for message in filled(messages):
        role, content = message.get("role", message.get("from")), message.get("content", message.get("value", ""))
        if role == "function_call":  # LLaMA-Factory's
            role, content, message = "assistant", "", {"tool_calls": listed(json.loads(content))}
        if calls := message.pop("tool_calls", None):
            text = f"{text_of(content, []).rstrip()}\n{tools.write_calls(list(map(tools.as_call, calls)))}".lstrip()
            message = message | {"role": role, "content": text}

        if role not in ("tool", "observation"):
            plain.append(message)
            turn += role in ("assistant", "gpt")
            continue
        if turn not in results:
            plain.append({"role": "user", "content": []})
        content = content if isinstance(content, str | list) else str(content)  # as a tool's own value is shown
        plain[-1]["content"].append(content)
        results.setdefault(turn, []).append(text_of(content, []))
    return plain, results


def conversation_of(item: Record, folder: Path) -> tuple[str, list[str], list[Source], Results]:
    """A demonstration's system text, its prompts and replies by turns, its pictures, and the results of any tools."""
    item = {name: value for name, value in uncased(item).items() if value == value}  # NaN is not
    results = Results()
    columns = [name for name, value in item.items() if name in USUAL["pictures"] and not is_blank(value)]
    if len(columns) > 1:
        raise UserError(f"it has pictures under both {columns[0]!r} and {columns[1]!r}")

    if not item.get("conversations") and all(isinstance(item.get(key), str) for key in ("prompt", "reply")):
        system, texts, inside = "", [item["prompt"], item["reply"]], list[Record]()
    elif item.keys() & {"conversations", "messages"}:
        messages, results = without_tools(item.get("conversations") or item.get("messages"))
        system, texts, inside = messages_of(messages)
    else:
        raise UserError('it must be an object with the texts "prompt" and "reply", with "conversations" or "messages"')
    if len(texts) % 2:
        raise UserError("its last message must be a reply")

    pictures = sources(item[columns[0]] if columns else inside, folder)
    marks = sum(prompt.count(MARK) for prompt in texts[::2])
    if not marks:  # the pictures then come first
        texts[0] = MARK * len(pictures) + texts[0]
    elif marks != len(pictures):
        raise UserError(f"it has {marks} {MARK}, but {len(pictures)} pictures")
    texts = [unicodedata.normalize("NFC", text) for text in texts]
    return system or item.get("system") or "", texts, pictures, results


def exchanges(item: Record, folder: Path, offered: Sequence[tools.Schema] = (), ignore: str = "") -> list[Exchange]:
    """The turns of one demonstration. The paths of its pictures are relative to the folder.

    If it lists no tools of its own, it has those that the task has `offered`.
    """
    system, texts, pictures, results = conversation_of(item, folder)
    row, shown = uncased(item), " ".join([system, *texts])
    read = ["messages", "conversations", "tools", *USUAL["pictures"], *names_in(ignore)]
    unused = [name for name in row if name not in read]
    choices = [name for name in usual_columns(unused, "choices") if unshown(row[name], shown)]
    for column in [*choices, *lost(row, unused, shown)]:
        raise UserError(f"its {column!r} would not be shown; write it into the prompt, or remove the column")

    loaded = map(load_picture, pictures)

    def observation(prompt: str) -> Observation:
        return Observation.marked(prompt, [next(loaded) for _ in range(prompt.count(MARK))], system)

    def answered(turn: int) -> Observation:
        return tools.answered([tools.shown(observation(result).parts(), len(result)) for result in results[turn]])

    seen = [answered(turn) if turn in results else observation(prompt) for turn, prompt in enumerate(texts[::2])]
    seen[0].tools = schemas_of(item) or list(offered)
    called = {call["name"] for turn in results for call in tools.read_calls(texts[2 * turn - 1])[1] if call}
    if unknown := called - {schema["function"].get("name") for schema in seen[0].tools}:
        raise UserError(f'it calls {min(unknown)!r}, which neither its "tools" nor the task offers')
    return list(zip(seen, texts[1::2], strict=True))


def problems_in(item: Record, folder: Path) -> list[str]:
    """The identity of a demonstration's first prompt, and then of each problem that it may hold."""
    _, (first, *_), pictures, _ = conversation_of(item, folder)
    return identity.within(first, pictures[: first.count(MARK)])
