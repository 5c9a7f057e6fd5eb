"""GTR's corrector, the costly baseline: it checks each thought, and a corrected one becomes a target.

`--corrector solver` asks the task's own expert, for free. Any other name is a model behind an OpenAI-compatible
endpoint, which the `openai` client finds through OPENAI_BASE_URL and OPENAI_API_KEY. The key is never stored.
"""

import contextlib
import json
from collections import Counter
from multiprocessing.pool import ThreadPool
from typing import Any

from PIL import Image

from config import Config
from envs import Task, UserError
from envs.pool import start
from envs.task import read_json
from episodes import png_base64

Correction = tuple[str, tuple[int, int]] | None  # a whole reply and the span of its thought; None accepts the agent's
Case = tuple[str, list[Image.Image], str]  # the prompt, its pictures, and the agent's reply

TOOL_ROUNDS, GIVE_UP_AFTER = 4, 8
BAD_ANSWERS = (ValueError, TypeError, LookupError, AttributeError)  # the client does not validate responses
INSTRUCTIONS = (
    "You check the reasoning of an agent. You get the task as the agent saw it, and then the start of the agent's "
    "reply, up to its action. Decide whether that reasoning reads the situation correctly and plans soundly. Answer "
    'with one JSON object: {"verdict": "accept"}, or {"verdict": "reject", "thought": TEXT}. TEXT replaces the start '
    "of the reply, so keep its format exactly, and stop where it stops, before the action."
)


def by_solver(env: Task, seed: int, options: dict[str, Any], replies: list[str]) -> list[Correction]:
    """Replay an episode. The expert corrects each reply that fails a check or, with no checks, acts otherwise."""
    start(env, seed, options)
    corrections: list[Correction] = []
    for reply in replies:
        action, expert, checks = env.parse(reply)[0], env.demonstrate() or "", env.judge(reply)
        best, thought = env.parse(expert)
        accepted = all(checks.values()) if checks else action == best
        corrections.append(None if accepted else (expert, thought))
        env.step(action)
    return corrections


def connect(cfg: Config) -> "Endpoint | None":
    """The run's endpoint, if it has one. A corrector that cannot work is refused here, before any long work."""
    if cfg.guidance != "corrector":
        return None
    task = cfg.make_env(train=True)
    if cfg.corrector != "solver":
        return Endpoint(task, cfg)
    start(task, 0, {})
    if task.demonstrate() is None:
        raise UserError(f"the task {cfg.task} has no expert; name a model with --corrector")
    return None


def picture_part(image: Image.Image) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{png_base64(image)}"}}


class Endpoint:
    def __init__(self, task: Task, cfg: Config) -> None:
        import openai

        self.task, self.cfg, self.errors = task, cfg, openai
        try:
            self.client = openai.OpenAI(timeout=cfg.corrector_timeout, max_retries=2)
        except openai.OpenAIError:
            raise UserError("--corrector MODEL needs the environment variable OPENAI_API_KEY") from None
        first = start(task, 0, {})
        try:  # a real request, since a model may refuse pictures, tools or a temperature
            with contextlib.suppress(*BAD_ANSWERS):
                self.converse((first.text, first.pictures, task.demonstrate() or "Let me think."), Counter())
        except openai.APIError as error:
            raise self.dead(error) from None

    def dead(self, error: Exception) -> UserError:
        cause = f"{type(error).__name__}: {error}".replace(self.client.api_key or "\0", "KEY")[:300]
        return UserError(f"the corrector {self.cfg.corrector} at {self.client.base_url.host} fails: {cause}")

    def converse(self, case: Case, used: Counter[str]) -> Correction:
        """Ask about one thought, answering tool calls on the way. A ValueError means a bad answer."""
        prompt, pictures, reply = case
        start, end = self.task.parse(reply)[1]
        text = f"The task:\n{prompt}\n\nThe start of the agent's reply:\n{reply[start:end]}"
        content = [*map(picture_part, pictures), {"type": "text", "text": text}]
        messages: list[Any] = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": content}]
        tools: Any = {"tools": [{"type": "function", "function": self.task.tool}]} if self.task.tool else {}
        for _ in range(TOOL_ROUNDS):
            response = self.client.chat.completions.create(
                model=self.cfg.corrector, messages=messages, temperature=0.4, **tools
            )
            used["corrector_tokens"] += response.usage.total_tokens if response.usage else 0
            message: Any = response.choices[0].message
            if not message.tool_calls:
                break
            messages.append({"role": "assistant", "tool_calls": [call.to_dict() for call in message.tool_calls]})
            for call in message.tool_calls:
                result = self.task.use_tool(read_json(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)})
        answer = read_json(message.content or "")
        if answer.get("verdict") == "accept":
            return None
        if answer.get("verdict") != "reject" or not isinstance(thought := answer.get("thought"), str) or not thought:
            raise ValueError("no verdict")
        thought = thought.encode(errors="replace").decode()  # JSON can spell lone surrogates, which no tokenizer takes
        thought = thought[: self.task.parse(thought)[1][1]]  # it may have gone on to an action, which is never guided
        corrected = reply[:start] + thought + reply[end:]
        if self.task.parse(corrected)[0] is None and self.task.parse(reply)[0] is not None:
            raise ValueError("the correction breaks the reply's format")
        return corrected, (start, start + len(thought))

    def correct(self, cases: list[Case]) -> tuple[list[Correction], Counter[str]]:
        """All cases, concurrently. A bad answer or failed request skips its turn; a run of failures is fatal."""

        def one(case: Case) -> tuple[Correction, Counter[str], Exception | None]:
            used: Counter[str] = Counter()
            try:
                return self.converse(case, used), used, None
            except (self.errors.APIError, *BAD_ANSWERS) as error:
                return (
                    None,
                    used + Counter(corrector_skipped=1),
                    error if isinstance(error, self.errors.APIError) else None,
                )

        corrections, counts, failures = [], Counter(corrector_tokens=0, corrector_skipped=0), 0
        with ThreadPool(self.cfg.corrector_concurrency) as threads:  # daemon threads, so Ctrl-C waits for no request
            for correction, used, failure in threads.imap(one, cases):
                corrections.append(correction)
                counts.update(used)
                failures = failures + 1 if failure else 0
                if failure and failures >= min(GIVE_UP_AFTER, len(cases)):
                    raise self.dead(failure)
        if len(cases) >= GIVE_UP_AFTER and counts["corrector_skipped"] == len(cases):
            raise UserError(f"the corrector {self.cfg.corrector} gave no usable answer for any of {len(cases)} turns")
        return corrections, counts
