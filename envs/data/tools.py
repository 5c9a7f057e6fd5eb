"""Tools: plain functions that a model may call before it acts.

Tasks write a call in one form, whatever the model's own is; gtr_turbo/chat.py translates.

    <tool_call>
    {"name": "add", "arguments": {"a": 2, "b": 3}}
    </tool_call>

A call is JSON, and names one of the offered functions. Nothing that a model wrote is evaluated.
"""

import asyncio
import contextlib
import dataclasses
import inspect
import json
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

from PIL import Image

from .. import imported
from ..common.files import flattened
from ..common.task import Observation, Options, Span, Start, Step, Task, UserError

Call = dict[str, Any]  # its "name" and its "arguments"
Schema = dict[str, Any]
Part = str | Image.Image

OPEN, CLOSE = "<tool_call>", "</tool_call>"
RESULT_LENGTH = 4000  # characters
LOOP = asyncio.Runner()  # one for all calls, since an async function's client is bound to its first
SHOWN: set[tuple[str, type]] = set()  # the tools' errors that this process has warned of
PLAIN_FORM = """You have these tools:
{schemas}
To call one, write <tool_call>{{"name": ..., "arguments": {{...}}}}</tool_call> and wait for its result."""


class Translated(str):
    """A reply with calls in its model's own form. In `common`, they are in ours."""

    common: str


# Calls


def aloud(reply: str) -> str:
    """A reply with its thinking blanked out, since a call drafted inside <think> is not made."""
    return re.sub(r"(?s)<think>.*?(</think>|\Z)", lambda thinking: " " * len(thinking[0]), reply)


def read_calls(reply: str) -> tuple[str, list[Call | None]]:
    """All before a reply's first call, and its calls. One that is malformed is None."""
    before, rest, calls = reply, reply, list[Call | None]()
    while (start := aloud(rest).find(OPEN)) >= 0:
        before, rest = before if calls else reply[:start], rest[start + len(OPEN) :].lstrip()
        calls.append(None)
        with contextlib.suppress(ValueError, RecursionError):
            given, end = json.JSONDecoder(strict=False).raw_decode(rest)
            if rest[end:].lstrip().startswith(CLOSE):
                calls[-1], rest = as_call(given), rest[end:]
    return before, calls


def as_call(given: Any) -> Call:
    """From transformers' form, or OpenAI's, whose arguments are a text of JSON."""
    match given:
        case {"function": dict(inner)}:
            return as_call(inner)
        case {"name": str(name), "parameters": arguments} if "arguments" not in given:  # Llama's
            return as_call({"name": name, "arguments": arguments})
        case {"name": str(name), "arguments": str(arguments)} if arguments:
            return as_call({"name": name, "arguments": json.loads(arguments)})
        case {"name": str(name), **rest} if rest.keys() <= {"arguments", "id", "type"}:  # no argument is lost
            if isinstance(arguments := rest.get("arguments") or {}, dict):
                return {"name": name, "arguments": arguments}
    raise ValueError(f'a call must have a "name", and an object of "arguments", not {given!r:.80}')


def write_calls(calls: Sequence[Call]) -> str:
    return "\n".join(f"{OPEN}\n{json.dumps(call, ensure_ascii=False)}\n{CLOSE}" for call in calls)


# What the model is shown


def schema_of(function: Callable[..., Any]) -> Schema:
    from transformers.utils import chat_template_utils as schemas  # it takes seconds to import

    try:
        return schemas.get_json_schema(function)
    except (schemas.DocstringParsingException, schemas.TypeHintParsingException, AttributeError) as error:
        raise UserError(f"a tool needs type hints, and a docstring that lists its Args: {error}") from None


def plain_system(system: str, schemas: list[Schema]) -> str:
    """A system prompt that tells of the tools, for a model whose template has no place for them."""
    listed = "\n".join(json.dumps(schema.get("function", schema), ensure_ascii=False) for schema in schemas)
    return f"{system}\n\n{PLAIN_FORM.format(schemas=listed)}".lstrip() if schemas else system


def answered(results: list[Observation]) -> Observation:
    """The results of a reply's calls. Its own text is the plain form, with each result in a tag."""
    parts: list[Part] = []
    for result in results:
        parts += ["\n<tool_response>\n", *result.parts(), "\n</tool_response>"]
    parts[0] = "<tool_response>\n"
    return dataclasses.replace(Observation.of(parts), results=results)


def parts_of(value: Any) -> list[Part]:
    """What a function returned: pictures come alone, in a list or a dict, or in TRL's blocks."""
    match value:
        case Image.Image() if 0 in value.size:
            raise ValueError("the picture is empty")
        case Image.Image():
            return [flattened(value)]
        case {"type": "image", "image": Image.Image() as picture}:
            return parts_of(picture)
        case dict() if any(isinstance(item, Image.Image) for item in value.values()):
            return [part for key, item in value.items() for part in (f"{key}: ", *parts_of(item), "\n")]
        case {"type": "text", "text": str(text)}:
            return [text]
        case [*items] if any(parts_of(item) != [str(item)] for item in items):
            return [part for item in items for part in parts_of(item)]
    return [str(value)]


def shown(parts: list[Part], room: int) -> Observation:
    """A result, cut to so many characters. It cannot close its own tag."""
    kept: list[Part] = []
    for part in parts:
        if isinstance(part, str):
            text = re.sub(r"<(?=/?tool_(call|response)>)", "<\u200b", part)
            part = text if len(text) <= room else f"{text[:room]} [cut]"
            room = max(0, room - len(text))
        kept.append(part)
    return Observation.of(kept)


# Running them


def functions_in(key: str, option: str) -> dict[str, Callable[..., Any]]:
    """The functions that an option names, as "a.py:first,second,b.py:third", by name."""
    if not re.fullmatch(r"(.+?\.py:\w+(,\w+)*,?)+", option):
        raise UserError(f"the option {key}={option} must be path/to/file.py:function, or file.py:first,second")
    found = {}
    for source, names in re.findall(r"(.+?\.py):(\w+(?:,\w+)*)(?:,|\Z)", option):
        for name in names.split(","):
            if not callable(function := imported(source).get(name)):
                raise UserError(f"{source} has no function named {name}")
            found[f"{source}:{name}" if name in found else name] = function
    return found


def awaited(result: Any) -> Any:
    """A function's result, be it async or not. What a timeout interrupts is cancelled."""
    if not inspect.iscoroutine(result):
        return result
    loop = LOOP.get_loop()
    task = loop.create_task(result)
    try:
        return loop.run_until_complete(task)
    finally:
        if task.cancel():
            loop.run_until_complete(asyncio.wait([task], timeout=1))


def cast(arguments: dict[str, Any], schema: Schema) -> dict[str, Any]:
    """Some models write every argument as a text. One that must not be a text is read as JSON."""
    typed = dict(arguments)
    for name, about in schema["function"]["parameters"]["properties"].items():
        if isinstance(typed.get(name), str) and "string" not in about.get("type", "string"):
            with contextlib.suppress(ValueError):
                typed[name] = json.loads({"True": "true", "False": "false"}.get(typed[name], typed[name]))
    return typed


class Tools:
    """Offers functions in a task, which becomes a conversation. Create it in `__init__`.

    A reply with calls then gets their results, and any other reaches the task's own methods.
    """

    def __init__(self, task: Task, functions: Sequence[Callable[..., Any]], result_length: int = RESULT_LENGTH) -> None:
        self.schemas = [schema_of(function) for function in functions]
        self.by_name = {s["function"]["name"]: (f, s) for f, s in zip(functions, self.schemas, strict=True)}
        if len(self.by_name) < len(functions):
            raise UserError("two tools have the same name")
        if result_length < 1:
            raise UserError(f"result_length={result_length} must be at least 1")
        self.result_length = result_length
        self.messages: list[dict[str, Any]] = []  # the episode's calls and results, as messages
        self.transcript: list[str] = []  # and as they were written, a turn each

        self.task = task
        self.own: dict[str, Any] = {name: getattr(task, name) for name in ("reset", "parse", "judge", "step")}
        vars(task).update({name: getattr(self, name) for name in self.own})
        task.conversation, task.tool_schemas = True, self.schemas

    def reset(self, *, seed: int | None = None, options: Options = None) -> Start:
        self.messages, self.transcript, self.turns = [], [], 0
        self.counts = {"tool_calls": 0, "tool_failures": 0}
        first, self.info = self.own["reset"](seed=seed, options=options)
        return dataclasses.replace(first, tools=self.schemas), self.info | self.counts

    def parse(self, reply: str) -> tuple[str | None, Span]:
        """The action of a reply with calls is all of it. Its thought ends at the first call."""
        before, calls = read_calls(common := getattr(reply, "common", reply))
        return (common, (0, len(before))) if calls else self.own["parse"](reply)

    def judge(self, reply: str) -> dict[str, bool]:
        return {} if read_calls(getattr(reply, "common", reply))[1] else self.own["judge"](reply)

    def step(self, action: str | None) -> Step:
        """Calls on the last turn reach the task as no action, so never answering has its cost."""
        self.turns += 1
        (before, calls), last = read_calls(action or ""), self.turns >= self.task.max_turns
        if last or not calls:
            observation, reward, terminated, truncated, self.info = self.own["step"](None if calls else action)
            return observation, reward, terminated, truncated or (last and not terminated), self.info | self.counts

        made = [{"type": "function", "function": call} for call in calls if call]
        self.messages.append({"role": "assistant", "content": before.strip(), "tool_calls": made})
        results = answered([self.run(call) for call in calls])
        self.transcript += [action or "", results.written()]
        return results, 0.0, False, False, {"success": False} | self.info | self.counts

    def run(self, call: Call | None) -> Observation:
        """Make one call. Whatever goes wrong is its result, so that the model can try again."""
        self.counts["tool_calls"] += 1
        running = ""  # the tool, once a sound call has reached it
        try:
            if call is None:
                raise ValueError("the call is malformed")
            if call["name"] not in self.by_name:
                raise NameError(f"there is no tool {call['name']!r}, only {', '.join(self.by_name)}")
            function, schema = self.by_name[call["name"]]
            arguments = cast(call["arguments"], schema)
            inspect.signature(function).bind(**arguments)
            running = call["name"]
            parts = parts_of(awaited(function(**arguments)))
        except (Exception, asyncio.CancelledError) as error:
            self.counts["tool_failures"] += 1
            parts = [f"{type(error).__name__}: {error}"]
            if running and (running, type(error)) not in SHOWN:
                SHOWN.add((running, type(error)))
                print(f"warning: the tool {running} raised {parts[0]!r:.300}, and the model is told", file=sys.stderr)
        result = shown(parts, self.result_length)
        self.messages.append({"role": "tool", "name": call["name"] if call else "", "content": result.written()})
        return result
