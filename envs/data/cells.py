"""What a cell of a row may hold: words, pictures or messages."""

import base64
import io
import re
import unicodedata
from pathlib import Path
from typing import Any

from ..common.files import listed
from ..common.task import MARK, UserError

Source = Path | io.BytesIO  # of a picture

IN_BASE64 = re.compile(r"data:image/[^,]*,|(?=iVBORw0|/9j/|R0lGOD|UklGR)")  # or how PNG, JPEG, GIF and WebP begin
ROLES = {"human": "user", "gpt": "assistant"}  # LLaVA's names


def is_blank(value: Any) -> bool:
    """pandas writes a missing value as NaN, which alone is not equal to itself."""
    return value in (None, "", []) or value != value


def names_in(option: str) -> list[str]:
    """The names that an option lists, with commas between them, in lower case."""
    return [name.strip().lower() for name in option.split(",") if name.strip()]


# Words


def tidy(text: str) -> str:
    """As typed: with plain spaces, none at its ends, and each accent joined to its letter."""
    return unicodedata.normalize("NFC", text.replace("\N{NO-BREAK SPACE}", " ").strip())


def words(text: str) -> str:
    """Without case, spacing or the marks of pictures."""
    return " ".join(tidy(text).replace(MARK, " ").casefold().split())


def texts_in(value: Any) -> list[str]:
    """All the texts in a cell. Of messages, only the user's count."""
    match value:
        case str() | int() | float():
            return [str(value)]
        case list():
            return [text for one in value for text in texts_in(one)]
        case {"role": "user", "content": inner} | {"from": "human", "value": inner} | {"text": inner}:
            return texts_in(inner)
        case dict() if value.keys().isdisjoint(["role", "from", "type"]):
            return texts_in(list(value.values()))
    return []


def unshown(value: Any, prompt: str) -> list[str]:
    """The texts in a cell that a prompt does not hold."""
    return [text for text in texts_in(value) if words(text) not in words(prompt)]


# Pictures


def sources(given: Any, folder: Path) -> list[Source]:
    """Where pictures are: at a path from the folder, or embedded as bytes or in base64."""
    match given:
        case _ if is_blank(given):
            return []
        case list():
            return [source for one in given for source in sources(one, folder)]
        case bytes():
            return [io.BytesIO(given)]
        case str() if start := IN_BASE64.match(given):
            return [io.BytesIO(base64.b64decode(given[start.end() :]))]
        case str():
            return [folder / given]
        case {"bytes": str(encoded)} if encoded:
            return [io.BytesIO(base64.b64decode(encoded))]
        case dict() if where := given.get("bytes") or given.get("path") or given.get("url"):
            return sources(where, folder)
    raise UserError(f"{given!r:.60} is neither a picture's path nor its bytes")


def is_picture(value: Any) -> bool:
    first = (listed(value) or [None])[0]
    if isinstance(first, str):
        return bool(IN_BASE64.match(first) or re.fullmatch(r".+\.(png|jpe?g|webp|gif|bmp|tiff?)", first.lower()))
    return isinstance(first, bytes) or (isinstance(first, dict) and "bytes" in first)


def check_marks(prompt: str, pictures: list[Source]) -> int:
    """How many MARKs a prompt has, which must be one for each picture, or none."""
    if (marks := prompt.count(MARK)) not in (0, len(pictures)):
        raise UserError(f"it has {marks} {MARK}, but {len(pictures)} pictures")
    return marks


# Messages


def messages_of(messages: list[Any]) -> tuple[str, list[str], list[Any]]:
    """A system text, the texts of user and assistant by turns, and the pictures at their MARKs."""
    if not all(isinstance(message, dict) for message in messages):
        raise UserError("its messages must be a list of objects")
    for key in ("tool_calls", "function_call", "reasoning_content", "thinking"):
        if any(message.get(key) for message in messages):
            raise UserError(f'a message has "{key}", which would be lost; write it into the message\'s content')

    pictures: list[Any] = []
    roles = [str(message.get("role", message.get("from"))) for message in messages]
    texts = [text_of(message.get("content", message.get("value")), pictures) for message in messages]
    system = texts.pop(0) if roles[:1] == ["system"] else ""
    speakers = [ROLES.get(role, role) for role in roles[len(roles) - len(texts) :]]
    if not texts or speakers != (["user", "assistant"] * len(texts))[: len(texts)]:
        advice = 'a trace has "tool_calls" on its replies, and results under the role "tool"'
        raise UserError(f"its messages must go user, assistant by turns, not {roles}; {advice}")
    return system, texts, pictures


def text_of(content: Any, pictures: list[Any]) -> str:
    """A message's content: a text, or a list of parts, whose pictures join `pictures`."""
    match content:
        case str():
            return content
        case list():
            return "".join(text_of(part, pictures) for part in content)
        case {"type": "image" | "image_url"}:
            pictures += [content[key] for key in ("image", "image_url", "url", "path") if content.get(key)][:1]
            return MARK
        case {"type": "text", "text": str(text)}:
            return text
    raise UserError(f'each message must have a text as its "content" or "value", not {content!r:.60}')
