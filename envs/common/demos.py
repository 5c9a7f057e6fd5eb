"""The forms that an item of --demos may take: our own, LLaVA's (RL4VLM, ViGoRL) and messages (TRL, LLaMA-Factory)."""

import unicodedata
from pathlib import Path

from .cells import Source, messages_of, sources, unshown
from .files import load_picture
from .problems import COLUMNS, PICTURES, identity, usual_columns
from .tables import Record, uncased
from .task import MARK, Observation, UserError

Exchange = tuple[Observation, str]  # what the model is shown, and the reply to learn


def conversation_of(item: Record, folder: Path) -> tuple[str, list[str], list[Source]]:
    """A demonstration's system text, its prompts and replies by turns, and its pictures."""
    item = uncased(item)
    if item.get("tools"):
        raise UserError('it has "tools", and the warm start cannot teach tool calls')
    columns = [name for name, value in item.items() if name.lower() in PICTURES and value]
    if len(columns) > 1:
        raise UserError(f"it has pictures under both {columns[0]!r} and {columns[1]!r}")

    if not item.get("conversations") and all(isinstance(item.get(key), str) for key in ("prompt", "reply")):
        system, texts, inside = "", [item["prompt"], item["reply"]], list[Record]()
    elif item.keys() & {"conversations", "messages"}:
        system, texts, inside = messages_of(item.get("conversations") or item.get("messages"))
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
    return system or item.get("system") or "", [unicodedata.normalize("NFC", text) for text in texts], pictures


def exchanges(item: Record, folder: Path) -> list[Exchange]:
    """The turns of one demonstration. The paths of its pictures are relative to the folder."""
    system, texts, pictures = conversation_of(item, folder)
    row, shown = uncased(item), " ".join([system, *texts[::2]])
    for column in [*COLUMNS["question"], *COLUMNS["context"], *usual_columns(row, "choices")]:
        if unshown(row.get(column), shown):
            raise UserError(f"its {column!r} would not be shown; write it into the prompt, or remove the column")

    loaded, turns = map(load_picture, pictures), []
    for prompt, reply in zip(texts[::2], texts[1::2], strict=True):
        its_own = [next(loaded) for _ in range(prompt.count(MARK))]
        turns.append((Observation.marked(prompt, its_own, system), reply))
    return turns


def problem_of(item: Record, folder: Path) -> str:
    """The identity of the problem that a demonstration opens with."""
    _, (first, *_), pictures = conversation_of(item, folder)
    return identity(first, pictures[: first.count(MARK)])
