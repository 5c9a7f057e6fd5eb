"""Which of a finite task's problems train, and which evaluate. None does both, unless --no-hold-out says so.

1. Evaluation has --eval-data, or else the data's own split for it.
2. If those hold all of training's problems, it keeps a tenth of them, at most 1,000: those with the lowest hashes.
3. Evaluation leaves out what the model is known to have trained on, and training leaves out what evaluation has.

A problem is known by a hash of its contents. So seeds and the order of rows do not matter, and copies stay together.
A run lists those that it trains on in a file beside each model, and the stages by hand pass such a file on.
"""

import dataclasses
import hashlib
import io
import math
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from envs import Task, UserError
from envs.common import validation
from envs.common.pool import Fault, Pool
from envs.data import demos, problems
from envs.data.tables import Table, split_of
from gtr_turbo import folders, settings
from gtr_turbo.config import Config
from gtr_turbo.console import RANK, progress, say

Keys = np.ndarray  # a 64-bit hash for each problem
RECORD = "trained-on.npy"
ONE_IN, MOST = 10, 1000
KNOWN: dict[str, Keys] = {}  # by task and options


class Division(NamedTuple):
    """The numbers of problems, as `reset` takes them under the training rules and under the evaluation rules."""

    training: list[int]
    evaluation: list[int]


def divide(cfg: Config) -> Division:
    """The rule above."""
    training, evaluation = keys(cfg, train=True), keys(cfg, train=False)
    if not cfg.hold_out:
        return Division(list(range(len(training))), list(range(len(evaluation))))

    left_out = trained_on(cfg)
    if np.isin(training, evaluation).all():
        distinct = np.unique(training)  # sorted
        held = min(math.ceil(len(distinct) / ONE_IN), MOST, len(distinct) - 1)
        left_out = np.concatenate([left_out, distinct[held:]])
    evaluates = outside(evaluation, left_out)
    return Division(outside(training, evaluation[evaluates]), evaluates)


def outside(some: Keys, others: Keys) -> list[int]:
    """The places of those that are not among the others."""
    return np.flatnonzero(~np.isin(some, others)).tolist()


def held_out(cfg: Config) -> Keys:
    return keys(cfg, train=False)[divide(cfg).evaluation] if cfg.hold_out else hashed([])


def unseen(task: Task, cfg: Config) -> list[int]:
    """What a script evaluates on. It trains nothing, so only the first half of the third rule applies."""
    if cfg.train or not (cfg.hold_out and len(seen := trained_on(cfg))):
        return list(range(task.problems or 0))
    return outside(keys(cfg, train=False), seen)


def announce(task: Task, cfg: Config, trains: bool, evaluates: bool) -> None:
    """Say how many problems a command trains on and evaluates on. An evaluation with none is refused."""
    if not task.problems:
        return
    if task.unread:
        say(f"the model is not shown the columns {', '.join(task.unread)}")
    if task.remark:
        say(task.remark)
    if trains:
        training, evaluation = divide(cfg)
        counts = f"{len(training):,} problems train, and {len(evaluation):,} evaluate"
        left_out = len(keys(cfg, train=True)) - len(training)
        counts += f"; training leaves out {left_out:,} of its data's, since evaluation has them" * (left_out > 0)
    else:
        evaluation = unseen(task, cfg)
        counts = f"{len(evaluation):,} problems evaluate"
        left_out = task.problems - len(evaluation)
        counts += f"; {left_out:,} are left out, since the model has trained on them" * (left_out > 0)
    if evaluates and not evaluation and len(keys(cfg, train=False)):
        raise UserError(
            "no problem is left for evaluation: the model has trained on them all, or they are all the same. "
            "Give --eval-data, or --no-hold-out to evaluate on training's problems"
        )
    say(counts + ("" if cfg.hold_out else "; under --no-hold-out, evaluation may play training's problems"))


def part(cfg: Config, numbers: list[int]) -> str:
    """A name for the part of its data that an evaluation plays, for report.py. It is empty for the whole."""
    if not (numbers and cfg.hold_out) or cfg.train or len(numbers) == cfg.make_env(train=False).problems:
        return ""
    return f"({len(numbers)} problems, {hashlib.sha256(keys(cfg, train=False)[numbers].tobytes()).hexdigest()[:8]})"


# Knowing a problem


def hashed(identities: Iterable[object]) -> Keys:
    digests = (hashlib.blake2b(validation.text(one).encode(), digest_size=8).digest() for one in identities)
    return np.frombuffer(b"".join(digests), "<u8")


def keys(cfg: Config, train: bool) -> Keys:
    """Of all the problems that the task has under these rules. They are worked out once a process."""
    if (asked := repr((cfg.task, cfg.env_options(train)))) not in KNOWN:
        KNOWN[asked] = keys_in(cfg.make_pool(train))
    return KNOWN[asked]


def keys_in(pool: Pool) -> Keys:
    task = pool.rules
    if (identities := validation.identities(task)) is not None:
        return hashed(identities)

    # A task that does not say is asked for each problem's first observation. If they are all alike, numbers must do.
    shown, width, count = [], max(1, len(pool.workers)), task.problems or 0
    for start in progress("list problems", range(0, count, width)):
        shown += pool.run([(i % width, problems.first_shown, (i,)) for i in range(start, min(start + width, count))])
    alike = count > 1 and len({one for one in shown if not isinstance(one, Fault)}) < 2
    source = [type(task).__name__, pool.options.get("data"), pool.options.get("split")]
    return hashed([*source, i] if alike or isinstance(one, Fault) else one for i, one in enumerate(shown))


def demos_of(cfg: Config) -> tuple[Table, Keys]:
    """The items of --demos, and the key of the problem that each opens with."""
    table = Table(cfg.demos, split_of(cfg.demos, "", train=True))
    return table, hashed(table.each(lambda item: demos.problem_of(item, table.folder)))


def teachable(cfg: Config) -> tuple[Table, list[int]]:
    """The items of --demos, and the numbers of those that do not open with one of evaluation's problems."""
    table, opened = demos_of(cfg)
    numbers = outside(opened, held_out(cfg))
    if len(numbers) < len(table):
        say(f"{len(table) - len(numbers)} of {len(table)} demonstrations are left out, since evaluation has them")
    if not numbers:
        raise UserError(f"{cfg.demos} holds no demonstrations")
    return table, numbers


# What a model has trained on


def trained_on(cfg: Config) -> Keys:
    """All that is on record for the models and rollouts that a command starts from, and for the run that it is."""
    named = [Path(name) for name in (cfg.model, cfg.from_, cfg.rollouts, cfg.base, *cfg.checkpoints) if name]
    runs = {path: folders.run_of(path) for path in named}
    places = [*named, *filter(None, runs.values())]
    places += [Path(cfg.out)] if cfg.out and settings.started(Path(cfg.out)) else []
    parts = [load(place / RECORD) for place in places]
    parts += [unrecorded(cfg, run, path.resolve().name == "base") for path, run in runs.items() if run]
    parts += [unrecorded(cfg, Path(cfg.from_), only_base=True)] if cfg.from_ else []
    return np.unique(np.concatenate([hashed([]), *parts]))


def unrecorded(cfg: Config, run: Path, only_base: bool) -> Keys:
    """A run from before the rule has no record, and trained on all of its data. A base that took no steps did not."""
    if (run / RECORD).exists() or not (run / "config.json").is_file():
        return hashed([])
    theirs = settings.stored_in(run, {"task": cfg.task})
    if theirs["hold_out"] or not settings.same(theirs["task"], cfg.task) or (only_base and not theirs["sft_steps"]):
        return hashed([])
    try:
        return keys(dataclasses.replace(cfg, data=theirs["data"], split=theirs["split"]), train=True)
    except UserError as error:
        if cfg.hold_out:
            advice = "give --no-hold-out to evaluate all the same"
            raise UserError(f"cannot tell what the run in {run} has trained on: {error}; {advice}") from None
        return hashed([])


def load(path: Path) -> Keys:
    try:
        return np.load(path, allow_pickle=False) if path.is_file() else hashed([])
    except (ValueError, EOFError) as error:
        raise UserError(f"{path} is damaged: {error}") from None


def record(cfg: Config, folder: Path | None, training: bool = False, demonstrations: bool = False) -> None:
    """List in a command's output what is on record for its inputs, and with it training's problems or the demos'."""
    if folder is None or RANK > 0:
        return
    parts = [trained_on(cfg)]
    if training:
        parts.append(keys(cfg, train=True)[divide(cfg).training])
    if demonstrations:
        parts.append(np.setdiff1d(demos_of(cfg)[1], held_out(cfg)))
    if len(known := np.unique(np.concatenate(parts))):
        np.save(content := io.BytesIO(), known)
        folders.replace(folder / RECORD, content.getvalue())
