"""The tasks by name. Any other is given as path/to/file.py:Class."""

import functools
import importlib.util
import inspect
import os
import signal
import sys
import types
from pathlib import Path
from typing import Any

from .common import secrets
from .common.task import Observation, Task, UserError
from .common.validation import check_rules

__all__ = ["TASKS", "Observation", "Task", "Tools", "UserError", "find", "make"]

TASKS = {
    "points24": "points24:Points24",
    "ezpoints": "ezpoints:EZPoints",
    "numberline": "numberline:NumberLine",
    "blackjack": "blackjack:Blackjack",
    "tricks": "tricks:Tricks",
    "alfworld": "alfworld:Alfworld",
    "alfworld-text": "alfworld:AlfworldText",
    "vstar": "vstar:VStar",
    "search": "search:Search",
    "webshop": "webshop:WebShop",
    "gym": "gym:Gym",
    "babyai": "babyai:BabyAI",
    "text-gym": "text_gym:TextGym",
    "dataset": "dataset:Dataset",
}


def __getattr__(name: str) -> Any:
    """`envs.Tools` is imported on demand, so that a game needs nothing of envs/data."""
    if name == "Tools":
        return importlib.import_module(".data.tools", __name__).Tools
    raise AttributeError(name)


def file_of(name: str) -> Path:
    """The file that defines a task."""
    source = TASKS.get(name, name).rpartition(":")[0]
    return Path(__file__).with_name(f"{source}.py") if name in TASKS else Path(source)


def imported(source: str) -> dict[str, Any]:
    """The globals of a user's file, which is run once, and may import the files beside it."""
    if not Path(source).is_file():
        raise UserError(f"the file {source} does not exist")
    return run_module(Path(source).resolve())


@functools.cache
def run_module(path: Path) -> dict[str, Any]:
    """A process pool finds a function by its module's name: the file's own, if that is free."""
    if getattr(sys.modules.get(path.stem), "__file__", None) == str(path):  # already imported
        return vars(sys.modules[path.stem])
    # A process pool ends its children with SIGTERM, so they must not inherit the trainer's handler.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    sys.path.append(str(path.parent))
    found = path.stem.isidentifier() and path.stem not in sys.modules and importlib.util.find_spec(path.stem)
    name = path.stem if found and found.origin == str(path) else f"user_file_{len(sys.modules)}"
    sys.modules[name] = module = types.ModuleType(name)
    module.__file__ = source = str(path)
    try:
        exec(compile(path.read_bytes(), source, "exec"), vars(module))
        return vars(module)
    except (ImportError, SyntaxError) as error:
        raise UserError(f"cannot load {source}: {error}") from None
    except SystemExit as error:
        raise UserError(f"cannot load {source}: it exits, with {error.code!r}") from None


@functools.cache
def find(name: str) -> type[Task]:
    """The class of a task."""
    source, _, attribute = TASKS.get(name, name).rpartition(":")
    if name in TASKS:
        return getattr(importlib.import_module(f".{source}", __name__), attribute)
    if not source.endswith(".py"):
        raise UserError(f"unknown task {name!r}; choose one of {', '.join(TASKS)}, or give path/to/file.py:Class")
    task = imported(source).get(attribute)
    if not (isinstance(task, type) and issubclass(task, Task)):
        raise UserError(f"{source} has no subclass of envs.Task named {attribute}")
    for method, form in (("reset", {"seed": 0, "options": {}}), ("step", {})):
        try:
            inspect.signature(getattr(task, method)).bind(*[None] * (1 if form else 2), **form)
        except TypeError:
            raise UserError(f"{attribute}.{method} must take what Task.{method} takes") from None
        if getattr(task, method) is getattr(Task, method):
            raise UserError(f"{attribute} in {source} must define {method}")
    return task


def make(name: str, train: bool = False, **options: Any) -> Task:
    """An env under the evaluation rules, or the training rules with train=True.

    An option given as text, as on the command line, is read as the type of its default.
    """
    task = find(name)
    known = inspect.signature(task).parameters
    secrets.check(options)
    for key, typed in options.items():
        if key not in known:
            others = ", ".join(option for option in known if option != "train") or "none"
            raise UserError(f"the task {name} has no option {key!r}; its options are: {others}")
        options[key] = given = secrets.reveal(key, typed)
        kind = type(known[key].default)
        if isinstance(given, str) and kind in (bool, int, float):
            try:
                options[key] = {"true": True, "false": False}[given.lower()] if kind is bool else kind(given)
            except (KeyError, ValueError):
                wanted = {bool: "true or false", int: "a whole number", float: "a number"}[kind]
                raise UserError(f"the option {key}={typed} of the task {name} must be {wanted}") from None
    options |= {"train": train} if "train" in known else {}
    try:
        inspect.signature(task).bind(**options)
    except TypeError as error:
        raise UserError(f"the task {name} is {error}; give it with --task-option") from None
    try:
        env = task(**options)
    except SystemExit as error:
        raise UserError(f"{task.__name__}.__init__ exits, with {error.code!r}") from None
    except FileNotFoundError as error:
        if str(error.filename) not in map(str, options.values()):  # then it is the task's own, and its traceback helps
            raise
        raise UserError(f"the file {error.filename} does not exist") from None
    check_rules(env)
    return env
