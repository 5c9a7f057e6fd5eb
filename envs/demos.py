"""The forms that an item of --demos may take: our own, and LLaVA's, in which RL4VLM publishes its warm start."""

from pathlib import Path
from typing import Any

from .files import load_picture
from .task import Observation, UserError

MARK = "<image>"  # where LLaVA's prompts put their picture
Exchange = tuple[Observation, str]  # what the model is shown, and the reply to learn


def exchanges(item: Any, folder: Path) -> list[Exchange]:
    """The turns of one demonstration. The path of its picture is relative to the folder."""
    if not isinstance(item, dict):
        raise UserError("it is not one JSON object")
    if "messages" in item and not item.keys() & {"conversations", "reply"}:
        raise UserError('"messages" is not a form that --demos reads; see sft.py --help')
    llava = "conversations" in item
    name = "image" if llava else "picture"
    for key in item.keys() - {name}:  # a picture under another key would be left out in silence
        if key.strip().lower() in ("image", "images", "picture"):
            raise UserError(f'the key {key!r} must be named "{name}"')
    if isinstance(item.get(name), list):
        raise UserError(f'"{name}" must be one path, not a list')
    pictures = [load_picture(folder / str(item[name]))] if item.get(name) else []
    if llava:
        return conversation(item["conversations"], pictures)
    if not all(isinstance(item.get(key), str) for key in ("prompt", "reply")):
        raise UserError('it must be an object with the texts "prompt" and "reply", or with LLaVA\'s "conversations"')
    return [(Observation(item["prompt"], pictures), item["reply"])]


def conversation(messages: Any, pictures: list) -> list[Exchange]:
    """LLaVA's messages, as turns. The picture stands at its mark or, without one, before the first prompt."""
    if not (isinstance(messages, list) and all(isinstance(message, dict) for message in messages)):
        raise UserError('"conversations" must be a list of objects')
    speakers, texts = [message.get("from") for message in messages], [message.get("value") for message in messages]
    if not messages or speakers != ["human", "gpt"] * (len(messages) // 2):
        raise UserError(f'"from" must go "human", "gpt" and so on by turns, not {speakers}')
    if not all(isinstance(text, str) for text in texts):
        raise UserError('each message must have a text as its "value"')
    prompts, replies = texts[::2], texts[1::2]
    marks = sum(prompt.count(MARK) for prompt in prompts)
    if marks > len(pictures):
        raise UserError(f'it has {marks} {MARK}, but {len(pictures)} picture under "image"')
    if pictures and not marks:
        prompts[0] = MARK + prompts[0]

    turns = []
    for prompt, reply in zip(prompts, replies, strict=True):
        before, mark, after = prompt.rpartition(MARK)
        if mark:  # the newline that LLaVA puts beside the mark is part of it
            turns.append((Observation(after.removeprefix("\n"), pictures, preface=before.removesuffix("\n")), reply))
        else:
            turns.append((Observation(prompt), reply))
    return turns
