"""The edge between a task and the rest. All that a task returns is checked here, and copied into plain values.

So nothing past this file needs a guard: texts can be encoded, numbers are finite, an info can be written as JSON or
sent between processes, and a task that goes on changing its own objects changes nothing of ours.
"""

import enum
import math
import numbers
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from PIL import Image

from .files import flattened
from .generators import Generators
from .task import Observation, Span, Task, UserError
from .watchdog import WATCHDOG

DEPTH = 16  # of an info. Anything deeper is cut, so one that holds itself still ends
TEXTS = ("text", "preface", "prefill", "system")  # of an Observation
Turns = list[tuple[Observation, str]]  # what an expert saw, and what it replied


@dataclass
class Played:
    action: str | None
    thought: Span
    checks: dict[str, bool]
    observation: Observation
    reward: float
    terminated: bool
    truncated: bool
    info: dict[str, Any]


# Values


def refuse(env: Task, member: str, rule: str, value: Any) -> NoReturn:
    raise UserError(f"{type(env).__name__}.{member}: {rule}, not {text(repr(value)):.100}")


def text(value: Any) -> str:
    """Half of a surrogate pair, which JSON can spell but UTF-8 cannot, is spelt out."""
    return str(value.name if isinstance(value, enum.Enum) else value).encode(errors="backslashreplace").decode()


def jsonable(value: Any, depth: int = DEPTH) -> Any:
    """A copy that JSON can hold. A number that is not finite becomes None, and an object of any other class a text."""
    if hasattr(value, "tolist") and not isinstance(value, type):  # NumPy's and torch's
        value = value.tolist()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, enum.Enum):
        return jsonable(value.value if isinstance(value, str | int) else value.name)
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {text(key): jsonable(item, depth - 1) for key, item in value.items()} if depth else "..."
    if isinstance(value, list | tuple):
        return [jsonable(item, depth - 1) for item in value] if depth else "..."
    return text(value if isinstance(value, str) else repr(value))


def is_number(value: Any) -> bool:
    """Of a jsonable value. Past this size, its square would not fit in fp32."""
    return isinstance(value, int | float) and abs(value) < 1e18


def named_numbers(env: Task, member: str, what: str, given: Any, optional: bool = False) -> dict[str, Any]:
    """An `optional` number may be None, and becomes that if it is not finite."""
    if not isinstance(given, Mapping):
        refuse(env, member, f"{what} must be a dict", given)
    for key, value in given.items():
        if not isinstance(key, str):
            refuse(env, member, f"a key of {what} must be a text", key)
        if not (is_number(jsonable(value)) or (optional and isinstance(jsonable(value), int | float | None))):
            refuse(env, member, f"{key!r} in {what} must be a finite number", value)
    return {key: value if is_number(value) else None for key, value in jsonable(given).items()}


def shaped(env: Task, method: str, result: Any, form: str, *kinds: Any) -> Any:
    """A method's result, if it is a tuple of these kinds."""
    if not (isinstance(result, tuple) and len(result) == len(kinds) and all(map(isinstance, result, kinds))):
        got = tuple(type(part).__name__ for part in result) if isinstance(result, tuple) else type(result).__name__
        raise UserError(f"{type(env).__name__}.{method} must return {form}, not {got}")
    return result


def observed(env: Task, method: str, seen: Observation) -> Observation:
    if not (isinstance(seen.pictures, list) and all(isinstance(picture, Image.Image) for picture in seen.pictures)):
        refuse(env, method, "an Observation's pictures must be a list of PIL images", seen.pictures)
    for name in TEXTS:
        if not isinstance(getattr(seen, name), str):
            refuse(env, method, f"an Observation's {name} must be a text", getattr(seen, name))
    if not (isinstance(seen.between, list) and len(seen.between) in (0, len(seen.pictures) - 1)):
        refuse(env, method, "an Observation's between must list a text for each gap between pictures", seen.between)
    if empty := [picture.size for picture in seen.pictures if 0 in picture.size]:
        refuse(env, method, "a picture must have pixels", empty[0])
    try:
        pictures = [flattened(picture) for picture in seen.pictures]
    except UserError as error:
        raise UserError(f"{type(env).__name__}.{method}: {error}") from None
    texts: dict[str, Any] = {name: text(getattr(seen, name)) for name in TEXTS}
    between = [text(gap) for gap in seen.between]
    results = [observed(env, method, result) for result in seen.results]
    return Observation(**texts, pictures=pictures, between=between, tools=jsonable(seen.tools), results=results)


def informed(env: Task, info: dict[str, Any], last: bool) -> dict[str, Any]:
    if last and "success" not in info:
        raise UserError(f'{type(env).__name__}.step must put "success" in the info of an episode\'s last step')
    success = info.get("success")
    if not (success is None or (is_number(jsonable(success)) and 0 <= success <= 1)):
        refuse(env, "step", '"success" must be True, False, None or a number from 0 to 1', success)
    if "scores" in info:
        info = info | {"scores": named_numbers(env, "step", 'the "scores" of an info', info["scores"], optional=True)}
    return jsonable(info)


# A task's members


def check_rules(env: Task) -> None:
    """Check what is true of a task before any episode."""
    for member, least in (("max_turns", 1), ("problems", 0)):
        value = getattr(env, member) or 0
        if not (isinstance(value, numbers.Integral) and int(value) >= least):
            refuse(env, member, f"it must be a whole number of at least {least}", getattr(env, member))
    if not isinstance(env.system or "", str) or text(env.system or "") != (env.system or ""):
        refuse(env, "system", "it must be a text", env.system)


def phrases(env: Task) -> list[str]:
    given = env.phrases()
    if isinstance(given, str | None) or not all(isinstance(phrase, str) for phrase in given):
        refuse(env, "phrases", "it must return a list of texts", given)
    return [text(phrase) for phrase in env.phrases()]


def identities(env: Task) -> list[Any] | None:
    given = env.identities()
    if not (given is None or (isinstance(given, list) and len(given) == env.problems)):
        refuse(env, "identities", "it must return a list with a text for each problem", given)
    return given


def generators_of(env: Task) -> Generators:
    if "_generators" not in vars(env):
        vars(env)["_generators"] = Generators()
    return vars(env)["_generators"]


def begin(env: Task, seed: int, options: dict[str, Any]) -> tuple[Observation, dict[str, Any]]:
    """Reset an env. Returns its first observation and its info, whose `kind` tells where a lost episode counts."""
    promised: dict[str, Any] = {"problem": env.problem(seed, {})} if env.problems else {}
    options = promised | ({"grid": {}} if env.points else {}) | options
    generators_of(env).seed(seed)
    with generators_of(env):
        result = env.reset(seed=seed, options=options)
    first, info = shaped(env, "reset", result, "(Observation, dict)", Observation, dict)
    WATCHDOG.lap()
    return observed(env, "reset", first), jsonable(info)


def start(env: Task, seed: int, options: dict[str, Any]) -> Observation:
    return begin(env, seed, options)[0]


def parse(env: Task, reply: str) -> tuple[str | None, Span]:
    action, thought = shaped(env, "parse", env.parse(reply), "(action or None, (start, end))", str | None, tuple)
    if not (len(thought) == 2 and all(isinstance(at, numbers.Integral) for at in thought)):
        refuse(env, "parse", "the thought's span must be two whole numbers", thought)
    return None if action is None else text(action), (operator.index(thought[0]), operator.index(thought[1]))


def play(env: Task, reply: str) -> Played:
    """Parse a reply, judge it, and take its step."""
    action, thought = parse(env, reply)
    checks = named_numbers(env, "judge", "its result", env.judge(reply))
    form, real = "(Observation, reward, terminated, truncated, dict)", numbers.Real | np.bool_
    with generators_of(env):
        result = env.step(action)
    seen, reward, *ends, info = shaped(env, "step", result, form, Observation, real, object, object, dict)
    WATCHDOG.lap()
    if not is_number(jsonable(reward)):  # a simulator may blow up now and then, so this loses only the episode
        raise ValueError(f"{type(env).__name__}.step returned the reward {reward}")
    if not all(isinstance(jsonable(end), int | float | None) for end in ends):
        refuse(env, "step", "terminated and truncated must be True or False", ends)
    terminated, truncated = map(bool, ends)
    info = informed(env, info, last=terminated or truncated)
    return Played(action, thought, checks, observed(env, "step", seen), float(reward), terminated, truncated, info)


def expert_reply(env: Task) -> str | None:
    """The expert's reply to the observation in hand, if it has one."""
    with generators_of(env):
        reply = env.demonstrate()
    if not isinstance(reply, str | None):
        refuse(env, "demonstrate", "it must return a text or None", reply)
    if reply is not None and parse(env, reply)[0] is None:
        raise UserError(f"{type(env).__name__}.demonstrate gave a reply that its parse rejects: {reply[:200]!r}")
    return None if reply is None else text(reply)


def play_for_expert(env: Task, reply: str) -> Played:
    """Play the expert's reply in place of this one, if it has any."""
    return play(env, expert_reply(env) or reply)


def expert_episode(env: Task, seed: int, options: dict[str, Any]) -> tuple[Turns, bool]:
    """The turns that the expert plays, of which there may be none, and whether it lost."""
    observation, turns = start(env, seed, options), Turns()
    if not env.is_taught():
        return turns, False
    while (reply := expert_reply(env)) is not None:
        turns.append((observation, reply))
        played = play(env, reply)
        if played.terminated or played.truncated or len(turns) == env.max_turns:
            return turns, played.info.get("success") == 0
        observation = played.observation
    return turns, False
