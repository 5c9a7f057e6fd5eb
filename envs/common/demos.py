"""The forms that an item of --demos may take: our own, LLaVA's (RL4VLM, ViGoRL) and messages (TRL, LLaMA-Factory)."""

from pathlib import Path
from typing import Any

from .files import load_picture
from .task import MARK, Observation, UserError

Exchange = tuple[Observation, str]  # what the model is shown, and the reply to learn
ROLES = {"human": "user", "gpt": "assistant"}  # LLaVA's names
PICTURE_KEYS = ("picture", "image", "images")


def messages_of(messages: Any) -> tuple[str, list[str]]:
    """A conversation's system text, and then the texts of user and assistant by turns, with a MARK for each picture."""
    if not (isinstance(messages, list) and all(isinstance(message, dict) for message in messages)):
        raise UserError("its messages must be a list of objects")
    roles = [str(message.get("role", message.get("from"))) for message in messages]
    texts = [text_of(message.get("content", message.get("value"))) for message in messages]
    system = texts.pop(0) if roles[:1] == ["system"] else ""
    speakers = [ROLES.get(role, role) for role in roles[len(roles) - len(texts) :]]
    if not texts or speakers != (["user", "assistant"] * len(texts))[: len(texts)]:
        raise UserError(f"its messages must go user (or human), assistant (or gpt) and so on by turns, not {roles}")
    return system, texts


def text_of(content: Any) -> str:
    """A message's content: a text, or a list of parts."""
    match content:
        case str():
            return content
        case list():
            return "".join(map(text_of, content))
        case {"type": "image"}:
            return MARK
        case {"type": "text", "text": str(text)}:
            return text
    raise UserError(f'each message must have a text as its "content" or "value", not {content!r:.60}')


def exchanges(item: Any, folder: Path) -> list[Exchange]:
    """The turns of one demonstration. The paths of its pictures are relative to the folder."""
    if not isinstance(item, dict):
        raise UserError("it is not one JSON object")
    keys = [key for key in item if key.strip().lower() in PICTURE_KEYS and item[key]]
    if len(keys) > 1:
        raise UserError(f"it has pictures under both {keys[0]!r} and {keys[1]!r}")
    paths = item[keys[0]] if keys else []
    pictures = [load_picture(folder / str(path)) for path in (paths if isinstance(paths, list) else [paths])]

    if "conversations" not in item and all(isinstance(item.get(key), str) for key in ("prompt", "reply")):
        return [(Observation(item["prompt"], pictures), item["reply"])]
    if not item.keys() & {"conversations", "messages"}:
        raise UserError('it must be an object with the texts "prompt" and "reply", with "conversations" or "messages"')

    system, texts = messages_of(item.get("conversations", item.get("messages")))
    if len(texts) % 2:
        raise UserError("its last message must be a reply")
    prompts, replies = texts[::2], texts[1::2]
    marks = sum(prompt.count(MARK) for prompt in prompts)
    if not marks:  # the pictures then come first
        prompts[0] = MARK * len(pictures) + prompts[0]
    elif marks != len(pictures):
        raise UserError(f"it has {marks} {MARK}, but {len(pictures)} pictures")

    turns = []
    for prompt, reply in zip(prompts, replies, strict=True):
        its_own, pictures = pictures[: prompt.count(MARK)], pictures[prompt.count(MARK) :]
        turns.append((Observation.marked(prompt, its_own, system), reply))
    return turns
