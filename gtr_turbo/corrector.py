"""GTR's corrector, the costly baseline: it checks each thought, and a corrected one becomes a target.

`--corrector solver` asks the task's own expert. Any other name is a model behind an OpenAI-compatible
endpoint, which the `openai` client finds through OPENAI_BASE_URL and OPENAI_API_KEY.
"""

import contextlib
import itertools
import json
from collections import Counter
from multiprocessing.pool import ThreadPool
from typing import Any

from PIL import Image

from envs import Task, UserError
from envs.common import validation
from envs.common.task import read_json, require
from gtr_turbo.cli import say
from gtr_turbo.config import Config
from gtr_turbo.records import png_base64

Correction = tuple[str, tuple[int, int]] | None  # a whole reply and the span of its thought; None accepts the agent's
Case = tuple[str, list[Image.Image], str]  # the prompt, its pictures, and the agent's reply

TOOL_ROUNDS, GIVE_UP_AFTER = 4, 8
RETRIES = 14  # the client backs off from 0.5 s to 8 s, or as the server says: a minute at least
FIRST_RETRIES = 4  # of the first request, so that a wrong address shows in seconds
BAD_ANSWERS = (ValueError, TypeError, LookupError, AttributeError)  # the client does not validate responses
INSTRUCTIONS = (
    "You check the reasoning of an agent. You get the task as the agent saw it, and then the start of the agent's "
    "reply, up to its action. Decide whether that reasoning reads the situation correctly and plans soundly. Answer "
    'with one JSON object: {"verdict": "accept"}, or {"verdict": "reject", "thought": TEXT}. TEXT replaces the start '
    "of the reply, so keep its format exactly, and stop where it stops, before the action."
)


def by_solver(env: Task, seed: int, options: dict[str, Any], replies: list[str]) -> list[Correction]:
    """Replay an episode. The expert corrects each reply that fails a check or, with no checks, acts otherwise."""
    validation.start(env, seed, options)
    corrections: list[Correction] = []
    for reply in replies:
        expert = validation.expert_reply(env) or ""
        best, thought = validation.parse(env, expert)
        played = validation.play(env, reply)
        accepted = all(played.checks.values()) if played.checks else played.action == best
        corrections.append(None if accepted else (expert, thought))
    return corrections


def connect(cfg: Config) -> "Endpoint | None":
    """The run's endpoint, if it has one. A corrector that cannot work is refused here, before any long work."""
    if cfg.guidance != "corrector":
        return None
    task = cfg.make_env(train=True)
    if cfg.corrector != "solver":
        return Endpoint(task, cfg)
    if not task.has_expert():
        raise UserError(f"the task {cfg.task} has no expert; name a model with --corrector")
    return None


def content(parts: list[str | Image.Image]) -> list[dict[str, Any]]:
    """A message's texts and pictures, as the API takes them."""
    return [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{png_base64(part)}"}}
        for part in parts
    ]


class Unanswered(UserError):
    """A request has failed, after all its retries."""


class Remote:
    """A model behind an endpoint. It is the corrector, or play.py's player."""

    def __init__(self, model: str, temperature: float, timeout: float) -> None:
        self.model, self.options = model, {"temperature": temperature}
        self.openai = require("openai", "corrector")
        try:
            self.client = self.openai.OpenAI(timeout=timeout, max_retries=FIRST_RETRIES)
        except self.openai.OpenAIError:
            raise UserError(f"the model {model} needs the environment variable OPENAI_API_KEY") from None

    def complete(self, messages: list[Any], **more: Any) -> Any:
        options = self.options  # another thread may change it
        try:
            response = self.client.chat.completions.create(model=self.model, messages=messages, **options, **more)
        except self.openai.APIError as error:
            if options and isinstance(error, self.openai.BadRequestError) and "temperature" in str(error):
                self.options = {}  # reasoning models take only their default
                say(f"{self.model} refuses a temperature, so it samples at its own")
                return self.complete(messages, **more)
            cause = f"{type(error).__name__}: {error}".replace(self.client.api_key or "\0", "KEY")
            raise Unanswered(f"{self.model} at {self.client.base_url.host} fails: {cause:.300}") from None
        self.client.max_retries = RETRIES
        return response


class Endpoint:
    """A remote model as the corrector."""

    def __init__(self, task: Task, cfg: Config) -> None:
        self.task, self.cfg, self.remote = task, cfg, Remote(cfg.corrector, 0.4, cfg.corrector_timeout)
        first = validation.start(task, 0, {})
        example = validation.expert_reply(task) or "Let me think."
        self.ending = ""  # what follows the thought in some reply that parses
        self.note_ending(example)
        with contextlib.suppress(*BAD_ANSWERS):  # a real request, since a model may refuse pictures or tools
            self.converse((first.text, first.pictures, example), Counter())

    def note_ending(self, reply: str) -> None:
        action, (_, end) = validation.parse(self.task, reply)
        if action is not None:
            self.ending = reply[end:]

    def fit(self, reply: str, thought: str) -> Correction:
        """Put a thought in the place of a reply's own. The result must parse, or it would teach a broken format.

        If the reply had no usable action, another's stands in. Only the thought becomes a target.
        """
        action, (start, end) = validation.parse(self.task, reply)
        own_end = validation.parse(self.task, thought)[1][1]  # it may have gone on to an action, which is never guided
        endings = [reply[end:]] if action is not None else [thought[own_end:], self.ending]
        thought = thought[:own_end]
        reopened = thought.rstrip().removesuffix("}").rstrip().removesuffix(",") + ", "  # a JSON object that it closed
        for candidate, ending in itertools.product([thought, reopened], endings):
            corrected = reply[:start] + candidate + ending
            if validation.parse(self.task, corrected)[0] is not None:
                return corrected, (start, start + len(candidate))
        raise ValueError("the correction breaks the reply's format")

    def converse(self, case: Case, used: Counter[str]) -> Correction:
        """Ask about one thought, answering tool calls on the way. A ValueError means a bad answer."""
        prompt, pictures, reply = case
        start, end = validation.parse(self.task, reply)[1]
        text = f"The task:\n{prompt}\n\nThe start of the agent's reply:\n{reply[start:end]}"
        messages: list[Any] = [{"role": "system", "content": INSTRUCTIONS}]
        messages.append({"role": "user", "content": content([*pictures, text])})
        tools: Any = {"tools": [{"type": "function", "function": self.task.tool}]} if self.task.tool else {}
        for _ in range(TOOL_ROUNDS):
            response = self.remote.complete(messages, **tools)
            used["corrector_tokens"] += response.usage.total_tokens if response.usage else 0
            message: Any = response.choices[0].message
            if not message.tool_calls:
                break
            messages.append({"role": "assistant", "tool_calls": [call.to_dict() for call in message.tool_calls]})
            for call in message.tool_calls:
                result = validation.jsonable(self.task.use_tool(read_json(call.function.arguments)))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)})
        answer = read_json(message.content or "")
        if answer.get("verdict") == "accept":
            return None
        thought = answer.get("thought")
        if answer.get("verdict") != "reject" or not (thought and isinstance(thought, str | dict)):
            raise ValueError("no verdict")
        thought = thought if isinstance(thought, str) else json.dumps(thought, ensure_ascii=False)
        return self.fit(reply, validation.text(thought))

    def correct(self, cases: list[Case]) -> tuple[list[Correction], Counter[str]]:
        """All cases, concurrently. A bad answer or failed request skips its turn; a run of failures is fatal."""

        def one(case: Case) -> tuple[Correction, Counter[str], Exception | None]:
            used: Counter[str] = Counter()
            try:
                return self.converse(case, used), used, None
            except (Unanswered, *BAD_ANSWERS) as error:
                return None, used + Counter(corrector_skipped=1), error

        for _, _, reply in cases:
            self.note_ending(reply)
        corrections, counts, failures = [], Counter(corrector_tokens=0, corrector_skipped=0), 0
        with ThreadPool(self.cfg.corrector_concurrency) as threads:  # daemon threads, so Ctrl-C waits for no request
            for correction, used, error in threads.imap(one, cases):
                corrections.append(correction)
                counts.update(used)
                failures = failures + 1 if isinstance(error, Unanswered) else 0
                if failures >= min(GIVE_UP_AFTER, len(cases)):
                    raise UserError(f"the corrector {error}")
        if len(cases) >= GIVE_UP_AFTER and counts["corrector_skipped"] == len(cases):
            raise UserError(f"the corrector {self.cfg.corrector} gave no usable answer for any of {len(cases)} turns")
        return corrections, counts
