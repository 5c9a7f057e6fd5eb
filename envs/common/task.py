"""What a task is. Tasks know pictures and text, never tokens or torch."""

import importlib
import itertools
import json
import random
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from PIL import Image

Span = tuple[int, int]  # characters [start, end) of a reply
Options = dict[str, Any] | None  # of `reset`
Start = tuple["Observation", dict[str, Any]]
Step = tuple["Observation", float, bool, bool, dict[str, Any]]
MARK = "<image>"  # where a picture goes, in a written prompt


class UserError(Exception):
    """A mistake that the user can fix. It ends a command with its message and no traceback."""


@dataclass
class Observation:
    """The model reads the preface, the pictures and the text, in that order."""

    text: str
    pictures: list[Image.Image] = field(default_factory=list)
    preface: str = ""
    prefill: str = ""  # starts the reply. It is never trained on, nor part of `reply`
    system: str = ""  # takes the place of the task's system prompt
    between: list[str] = field(default_factory=list)  # any texts between pictures, one a gap
    # These two are filled in by Tools, and the model's template may have its own way to write them.
    tools: list[dict[str, Any]] = field(default_factory=list)  # their schemas, in the first one
    results: list["Observation"] = field(default_factory=list)  # of the last reply's calls

    @staticmethod
    def of(parts: Sequence[str | Image.Image]) -> "Observation":
        """From texts and pictures, in the order in which the model reads them."""
        texts, pictures = [""], list[Image.Image]()
        for part in parts:
            if isinstance(part, str):
                texts[-1] += part
            else:
                pictures.append(part)
                texts.append("")
        return Observation(texts[-1], pictures, texts[0] if pictures else "", between=texts[1:-1])

    @staticmethod
    def marked(prompt: str, pictures: list[Image.Image], system: str = "") -> "Observation":
        """From a prompt with a MARK for each picture, or with none: then they come first."""
        if not (pictures and MARK in prompt):
            return Observation(prompt, pictures, system=system)
        preface, *between, text = re.split(f"\n?{MARK}\n?", prompt)  # with LLaVA's newlines
        return Observation(text, pictures, preface, system=system, between=between)

    def parts(self) -> list[str | Image.Image]:
        """Its texts and pictures, in the order in which the model reads them."""
        parts: list[str | Image.Image] = [self.preface]
        for picture, after in itertools.zip_longest(self.pictures, self.between, fillvalue=""):
            parts += [picture, after]
        return [part for part in [*parts, self.text] if part != ""]

    def written(self) -> str:
        """As one text, with a MARK for each picture."""
        return "".join(part if isinstance(part, str) else MARK for part in self.parts())


class Task:
    """An environment with Gymnasium's `reset` and `step`, whose actions are strings.

    The keyword arguments of `__init__` are its options; `train` selects the training rules.
    """

    system: str = ""  # the system prompt, if any; the same for all episodes
    conversation: bool = False  # True: turns grow one conversation. False: each starts anew
    max_turns: int = 50
    action_names: Collection[str] = ()  # if the actions are a fixed few, no other parses
    problems: int = 0  # how many there are, if finite: `problem` then tells `reset` which to play
    unread: Sequence[str] = ()  # the columns of its data that the model is not shown
    remark: str = ""  # on how its data was read, which a command then says
    points: bool = False  # True: replies name pixels, and `reset` gets options["grid"]
    luck: bool = False  # True: the best play can lose, so the expert's losses are imitated too
    tool_schemas: Sequence[dict[str, Any]] = ()  # of the agent's tools, filled in by Tools
    tool: ClassVar[dict[str, Any]] = {}  # a function for a corrector, in the OpenAI API's form
    split_options: ClassVar[tuple[str, ...]] = ()  # those that tell seen problems from unseen ones
    reading_options: ClassVar[tuple[str, ...]] = ()  # those that only tell how files are read
    recipe: ClassVar[dict[str, Any]] = {}  # settings that differ from the defaults in config.py
    nano_recipe: ClassVar[dict[str, Any]] = {}  # and those that differ again for the nano model

    def reset(self, *, seed: int | None = None, options: Options = None) -> Start:
        """Start an episode. The seed fixes all of it."""
        raise NotImplementedError

    def step(self, action: str | None) -> Step:
        """Play an action, or None if the reply did not parse. The last info holds `success`."""
        raise NotImplementedError

    def parse(self, reply: str) -> tuple[str | None, Span]:
        """The action, or None, and the thought's span. By default: JSON that ends in `action`.

        It must also work before `reset`, since a teacher's replies are parsed outside any episode.
        """
        keys = list(re.finditer(r'"action"\s*:', reply))
        if not keys:
            return None, (0, len(reply))
        thought = (0, keys[-1].start())
        key, action = [("", ""), *read_json(reply).items()][-1]  # no thought may follow it
        action = str(action).strip() if key == "action" and type(action) in (str, int) else ""
        return (action if action and self.accepts(action) else None), thought

    def accepts(self, action: str) -> bool:
        """Whether the default `parse` takes a text as an action."""
        return action in self.action_names or not self.action_names

    def problem(self, seed: int | None, options: Options) -> int:
        """Which problem `reset` must play: the one asked for, or else one that the seed draws."""
        return (options or {}).get("problem", random.Random(seed).randrange(self.problems))

    def identities(self) -> list[str] | None:
        """A text for each problem, equal where two are the same problem, in any split.

        These keep training and evaluation apart. By default they are the first observations.
        """
        return None

    def demonstrate(self) -> str | None:
        """An expert's reply to the current observation, or None if the task has no expert."""
        return None

    def has_expert(self) -> bool:
        """Whether `demonstrate` can ever answer. If not, the warm start does not search for one."""
        return getattr(self.demonstrate, "__func__", None) is not Task.demonstrate

    def is_taught(self) -> bool:
        """Whether the warm start may imitate the expert in the episode that has just been reset."""
        return True

    def judge(self, reply: str) -> dict[str, bool]:
        """Named checks of a reply's thought. They are logged, and steer the solver corrector."""
        return {}

    def explain(self) -> list[str]:
        """How the last episode's reward came about. play.py shows these lines."""
        return []

    def use_tool(self, arguments: dict[str, Any]) -> Any:
        """Answer a call of `tool`, whose arguments come from a model and may be anything."""
        raise NotImplementedError

    def phrases(self) -> list[str]:
        """Fixed pieces of prompts and replies. Nano's tokenizer makes one token of each."""
        return []

    def close(self) -> None:
        """Free a simulator. It is called when an env is given up after a fault."""


def require(module: str, extra: str) -> Any:
    """Import a heavy task's library, or say what to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"this task needs more packages ({error}); in a checkout, run: pip install '.[{extra}]'"
        ) from None


def read_json(reply: str) -> dict[str, Any]:
    """The JSON object in a reply, without any fence or chatter around it; empty if none."""
    try:
        return json.loads(reply[reply.index("{") : reply.rindex("}") + 1], strict=False)
    except (ValueError, RecursionError):
        return {}
