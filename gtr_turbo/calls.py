"""Tool calls in a model's own form: how its template writes them, and how its tokenizer reads them back.

Tasks know only the common form of envs/data/tools.py, which is also Qwen's.
"""

import functools
import json
from typing import Any

import jinja2
from transformers.utils.chat_parsing.response_templates import load_response_template

from envs import UserError
from envs.data import tools
from envs.data.tools import Translated
from gtr_turbo.records import Message

MARK = "@@text@@"  # stands for a message while we look at what the template puts around it
QUESTION = Message("user", ("Ready?",))
PARAMETERS = {"type": "object", "properties": {"word": {"type": "string", "description": "Any."}}, "required": ["word"]}
SCHEMA = {"type": "function", "function": {"name": "probe_tool", "description": "Try.", "parameters": PARAMETERS}}
CALL: tools.Call = {"name": "probe_tool", "arguments": {"word": "red"}}


def offer(schemas: list[tools.Schema]) -> Message:
    """A conversation's tools stand before its messages, as one of the role `tools`."""
    return Message("tools", (json.dumps(schemas),))


class Calls:
    """The part of a Chat that knows of tools."""

    def __init__(self, chat: Any) -> None:
        self.chat = chat
        spec = getattr(chat.tokenizer, "response_template", None)
        field = load_response_template(spec).fields.get("tool_calls") if spec else None
        self.opening = field.open_re if field else None  # what a call begins with, if the tokenizer can read them

    @functools.cached_property
    def native(self) -> bool:
        """Whether the template shows schemas and results, and writes a call that we can read back.

        If not, it would ask the model for calls that are never made. The plain form then stands in.
        """
        chat, result = self.chat, (None, MARK) if self.chat.sees else (MARK,)
        try:
            said = self.read(chat.decode(chat.encode(self.by_template([CALL]))))
            replied = (offer([SCHEMA]), QUESTION, Message("assistant", ("Wait.",)))
            text = chat.render((*replied, Message("tool", result), Message("tool", result)))
        except (jinja2.TemplateError, TypeError, ValueError):
            return False
        readable = tools.read_calls(getattr(said, "common", said))[1] == [CALL]
        pictures = not chat.sees or chat.encode(text).count(chat.placeholder) == 2
        return readable and pictures and CALL["name"] in text and text.count(MARK) == 2

    def read(self, reply: str) -> str:
        """A reply as it is. If the tokenizer finds calls in it, it also carries them in the common form."""
        first = self.opening and self.opening.search(tools.aloud(reply))
        if not first:
            return reply
        try:
            parsed = self.chat.tokenizer.parse_response(reply[first.start() :] + self.chat.stop_text, prefix="")
            common = tools.write_calls([tools.as_call(call) for call in parsed["tool_calls"]])
        except (ValueError, KeyError, TypeError, RecursionError):
            common = tools.OPEN  # a malformed call, of which the task will tell the model
        translated = Translated(reply)
        translated.common = reply[: first.start()] + common
        return translated

    def written(self, reply: str) -> str:
        """A demonstration's reply, with its calls as the model should write them."""
        before, calls = tools.read_calls(reply)
        if not (calls and all(calls) and self.native):
            return reply
        try:
            return (before.rstrip() + self.by_template(calls)).lstrip()
        except jinja2.TemplateError as error:
            raise UserError(f"the model's chat template refuses these calls: {error}") from None

    def by_template(self, calls: list[Any]) -> str:
        """What the template writes for some calls, from the end of the reply's text to the end of its turn."""
        chat, options = self.chat, {"tools": [SCHEMA], "tokenize": False}
        question, reply = chat.as_dicts((QUESTION, Message("assistant", (MARK,))))
        reply["tool_calls"] = [{"type": "function", "function": call} for call in calls]
        asked = chat.render((offer([SCHEMA]), QUESTION))
        whole = chat.processor.apply_chat_template([question, reply], **options)
        return chat.reserved.split(whole.removeprefix(asked).rpartition(MARK)[2])[0]
