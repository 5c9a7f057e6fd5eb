"""The edge between a task and the rest. All that a task returns is checked here, and copied.

So nothing past this file needs a guard: texts can be encoded, numbers are finite, an info is JSON,
and a task that goes on changing its own objects changes nothing of ours.
"""

import enum
import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from .files import flattened
from .generators import own_generators, seed_globally
from .task import Observation, Span, Start, Task, UserError
from .watchdog import WATCHDOG

TEXTS = ("text", "preface", "prefill", "system")  # of an Observation
STEP = "(Observation, reward, terminated, truncated, dict)"
Turns = list[tuple[Observation, str]]  # what an expert saw, and what it replied


class Played(NamedTuple):
    action: str | None
    thought: Span
    checks: dict[str, bool]
    observation: Observation
    reward: float
    terminated: bool
    truncated: bool
    info: dict[str, Any]


def text(value: Any) -> str:
    """Half of a surrogate pair, which JSON can spell but UTF-8 cannot, is spelt out."""
    value = value.name if isinstance(value, enum.Enum) else value
    return str(value).encode(errors="backslashreplace").decode()


def jsonable(value: Any, depth: int = 16) -> Any:
    """A copy that JSON can hold. What is not finite becomes None, and any other object a text."""
    if hasattr(value, "tolist") and not isinstance(value, type):  # NumPy's and torch's
        value = value.tolist()
    match value:
        case None | bool():
            return value
        case enum.Enum():
            return jsonable(value.value if isinstance(value, str | int) else value.name)
        case Integral():
            return int(value)
        case Real():
            return float(value) if math.isfinite(value) else None
        case Mapping() if depth:  # so one that holds itself still ends
            return {text(key): jsonable(item, depth - 1) for key, item in value.items()}
        case list() | tuple() if depth:
            return [jsonable(item, depth - 1) for item in value]
    return text(value if isinstance(value, str) else repr(value))


def is_number(value: Any) -> bool:
    """Past this size, its square would not fit in fp32."""
    return isinstance(value := jsonable(value), int | float) and abs(value) < 1e18


class Member:
    """One of a task's methods or attributes. Its name opens each refusal."""

    def __init__(self, env: Task, name: str) -> None:
        self.name = f"{type(env).__name__}.{name}"

    def need(self, holds: Any, rule: str, value: Any) -> None:
        if not holds:
            raise UserError(f"{self.name}: {rule}, not {text(repr(value)):.100}")

    def unpack(self, result: Any, form: str, *kinds: Any) -> Any:
        """Its result, if that is a tuple of these kinds."""
        parts = result if isinstance(result, tuple) else (result,)
        if len(parts) != len(kinds) or not all(map(isinstance, parts, kinds)):
            got = ", ".join(type(part).__name__ for part in parts)
            raise UserError(f"{self.name} must return {form}, not {got}")
        return result

    def numbers(self, given: Any, what: str, optional: bool = False) -> dict[str, Any]:
        """Numbers by name. An `optional` one may be None, and becomes that if it is not finite."""
        self.need(isinstance(given, Mapping), f"{what} must be a dict", given)
        for key, value in given.items():
            self.need(isinstance(key, str), f"a key of {what} must be a text", key)
            holds = isinstance(jsonable(value), Real | None) if optional else is_number(value)
            self.need(holds, f"{key!r} in {what} must be a finite number", value)
        return {key: x if is_number(x) else None for key, x in jsonable(given).items()}

    def observation(self, seen: Observation) -> Observation:
        pictures, gaps = seen.pictures, seen.between
        holds = isinstance(pictures, list) and all(isinstance(p, Image.Image) for p in pictures)
        self.need(holds, "an Observation's pictures must be a list of PIL images", pictures)
        self.need(all(0 not in p.size for p in pictures), "a picture must have pixels", pictures)
        holds = isinstance(gaps, list) and len(gaps) in (0, len(pictures) - 1)
        self.need(holds, "an Observation's between must list a text for each gap", gaps)

        copy = Observation("", between=list(map(text, gaps)), tools=jsonable(seen.tools))
        for name in TEXTS:
            given = getattr(seen, name)
            self.need(isinstance(given, str), f"an Observation's {name} must be a text", given)
            setattr(copy, name, text(given))
        copy.pictures = [flattened(picture, f"{self.name}: a picture") for picture in pictures]
        copy.results = [self.observation(result) for result in seen.results]
        return copy

    def info(self, info: dict[str, Any], is_last: bool) -> dict[str, Any]:
        self.need("success" in info or not is_last, 'it must put "success" in its last info', info)
        success = info.get("success")
        holds = success is None or (is_number(success) and 0 <= success <= 1)
        self.need(holds, '"success" must be True, False, None or a number from 0 to 1', success)
        if "scores" in info:
            info = info | {"scores": self.numbers(info["scores"], '"scores"', optional=True)}
        return jsonable(info)


def check_rules(env: Task) -> None:
    """Check what is true of a task before any episode."""
    for name, least in (("max_turns", 1), ("problems", 0)):
        value = getattr(env, name) or 0
        holds = isinstance(value, Integral) and int(value) >= least
        Member(env, name).need(holds, f"it must be a whole number of at least {least}", value)
    system = env.system or ""
    Member(env, "system").need(text(system) == system, "it must be a text", system)


def phrases(env: Task) -> list[str]:
    given = env.phrases()
    holds = not isinstance(given, str | None) and all(isinstance(one, str) for one in given)
    Member(env, "phrases").need(holds, "it must return a list of texts", given)
    return [text(phrase) for phrase in env.phrases()]


def identities(env: Task) -> list[Any] | None:
    given = env.identities()
    holds = given is None or (isinstance(given, list) and len(given) == env.problems)
    Member(env, "identities").need(holds, "it must list a text for each problem", given)
    return given


def begin(env: Task, seed: int, options: dict[str, Any]) -> Start:
    """Reset an env. Returns its first observation and its info."""
    promised: dict[str, Any] = {"problem": env.problem(seed, {})} if env.problems else {}
    promised |= {"grid": {}} if env.points else {}
    with own_generators(env):
        seed_globally(seed)
        result = env.reset(seed=seed, options=promised | options)
    WATCHDOG.lap()
    reset = Member(env, "reset")
    first, info = reset.unpack(result, "(Observation, dict)", Observation, dict)
    return reset.observation(first), jsonable(info)


def start(env: Task, seed: int, options: dict[str, Any]) -> Observation:
    return begin(env, seed, options)[0]


def parse(env: Task, reply: str) -> tuple[str | None, Span]:
    member, form = Member(env, "parse"), "(action or None, (start, end))"
    action, span = member.unpack(env.parse(reply), form, str | None, tuple)
    holds = len(span) == 2 and all(isinstance(at, Integral) for at in span)
    member.need(holds, "the thought's span must be two whole numbers", span)
    return None if action is None else text(action), (int(span[0]), int(span[1]))


def play(env: Task, reply: str) -> Played:
    """Parse a reply, judge it, and take its step."""
    action, thought = parse(env, reply)
    checks = Member(env, "judge").numbers(env.judge(reply), "its result")
    with own_generators(env):
        result = env.step(action)
    WATCHDOG.lap()

    step, kinds = Member(env, "step"), (Observation, Real | np.bool_, object, object, dict)
    seen, reward, *ends, info = step.unpack(result, STEP, *kinds)
    if not is_number(reward):  # a simulator may blow up now and then, which loses only the episode
        raise ValueError(f"{step.name} returned the reward {reward}")
    holds = all(isinstance(jsonable(end), Real | None) for end in ends)
    step.need(holds, "terminated and truncated must be True or False", ends)
    seen, info = step.observation(seen), step.info(info, is_last=any(ends))
    return Played(action, thought, checks, seen, float(reward), bool(ends[0]), bool(ends[1]), info)


def expert_reply(env: Task) -> str | None:
    """The expert's reply to the observation in hand, if it has one."""
    with own_generators(env):
        reply = env.demonstrate()
    holds = reply is None or (isinstance(reply, str) and parse(env, reply)[0] is not None)
    Member(env, "demonstrate").need(holds, "it must give None, or a reply that parses", reply)
    return None if reply is None else text(reply)


def play_for_expert(env: Task, reply: str) -> Played:
    """Play the expert's reply in place of this one, if it has any."""
    return play(env, expert_reply(env) or reply)


def expert_episode(env: Task, seed: int, options: dict[str, Any]) -> tuple[Turns, bool]:
    """The turns that the expert plays, of which there may be none, and whether it lost."""
    observation, turns = start(env, seed, options), Turns()
    while (turns or env.is_taught()) and (reply := expert_reply(env)) is not None:
        turns.append((observation, reply))
        played = play(env, reply)
        if played.terminated or played.truncated or len(turns) == env.max_turns:
            return turns, played.info.get("success") == 0
        observation = played.observation
    return turns, False
