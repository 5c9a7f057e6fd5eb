"""Which episodes are played: each one's seed, its group and, if the task has a finite set, its problem.

Every seed is a hash of the run's seed and a name, so training and evaluation never share one.
No problem of a finite set both trains and evaluates, unless --no-hold-out says so:

1. Evaluation has --eval-data, or else the data's own split for it.
2. If that holds all of training's problems, it keeps the tenth with the lowest hashes, 1,000 at most.
3. Evaluation leaves out what the models have trained on, and training what evaluation has.

A problem is known by a hash of its contents. Each model's folder lists those that it trained on.
"""

import dataclasses
import functools
import hashlib
import io
import math
import random
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from envs import Task, UserError
from envs.common import validation
from envs.common.pool import Fault, Pool
from envs.data import demos
from envs.data.identity import REFINED, first_shown
from envs.data.splits import open_split
from envs.data.tables import Table
from gtr_turbo import folders, migrate
from gtr_turbo.cli import RANK, progress, say
from gtr_turbo.config import Config, seed_of
from gtr_turbo.records import Episode

Keys = np.ndarray  # a 64-bit hash for each problem
KNOWN: dict[str, Keys] = {}  # by task and options
COARSE: dict[int, int] = {}  # by the key of a problem with a large picture: that of the picture's start

# Episodes


def for_training(task: Task, cfg: Config, iteration: int | str) -> list[Episode]:
    """The episodes of an iteration, or of a stage by hand. A finite set is played in shuffled epochs."""
    groups = math.ceil(cfg.episodes / cfg.group_size)
    options: list[dict] = [{} for _ in range(groups)]
    if task.problems:
        among = divide(cfg).training
        name, done = (iteration, 0) if isinstance(iteration, str) else ("epoch", max(0, iteration - 1))
        for group in range(groups):
            epoch, at = divmod(done * groups + group, len(among))
            order = shuffled(len(among), seed_of(cfg.seed, name, epoch))
            options[group] = {"problem": among[order[at]]}
    return grouped(options, cfg, iteration)[: cfg.episodes]


def for_evaluation(task: Task, cfg: Config, among: list[int] | None = None) -> list[Episode]:
    """Whole groups, in which no problem comes twice. By default they are the held-out problems."""
    groups = math.ceil(cfg.episodes / cfg.group_size)
    options: list[dict] = [{}] * groups
    if task.problems:
        among = divide(cfg).evaluation if among is None else among
        order = shuffled(len(among), seed_of(cfg.seed, "order"))
        options = [{"problem": among[at]} for at in order[:groups]]
    return grouped(options, cfg, "evaluation")


def for_script(task: Task, cfg: Config) -> list[Episode]:
    """What rollout.py and play.py play: an evaluation or, with --train, episodes to train on."""
    announce(task, cfg, trains=cfg.train, evaluates=not cfg.train)
    if cfg.train:
        return for_training(task, cfg, "by hand")
    return for_evaluation(task, cfg, unseen(task, cfg))


def grouped(options: list[dict], cfg: Config, name: int | str) -> list[Episode]:
    """A group of episodes for each set of options. Those of a group share their env's seed."""
    episodes: list[Episode] = []
    for group, its_options in enumerate(options):
        seed = seed_of(cfg.seed, name, group)
        for _ in range(cfg.group_size):
            episodes.append(Episode(len(episodes), group, seed, options=its_options))
    return episodes


@functools.lru_cache(maxsize=4)
def shuffled(count: int, seed: int) -> list[int]:
    return random.Random(seed).sample(range(count), count)


# The hold-out


class Division(NamedTuple):
    """The numbers of problems, as `reset` takes them in training and in evaluation."""

    training: list[int]
    evaluation: list[int]


def divide(cfg: Config) -> Division:
    training, evaluation = keys(cfg, train=True), keys(cfg, train=False)
    if not cfg.hold_out:
        return Division(list(range(len(training))), list(range(len(evaluation))))

    left_out = trained_on(cfg)
    if np.isin(training, evaluation).all():
        distinct = np.unique(training)  # sorted
        held = min(math.ceil(len(distinct) / 10), 1000, len(distinct) - 1)
        left_out = np.concatenate([left_out, distinct[held:]])
    evaluates = outside(evaluation, left_out)
    return Division(outside(training, evaluation[evaluates]), evaluates)


def outside(some: Keys, others: Keys) -> list[int]:
    """The indices of those that are not among the others, by either of their keys."""
    return np.flatnonzero(~np.isin(some, others) & ~np.isin(coarse(some), others)).tolist()


def unseen(task: Task, cfg: Config) -> list[int]:
    """What a script evaluates on: all that its model has not trained on."""
    if cfg.hold_out and not cfg.train and len(seen := trained_on(cfg)):
        return outside(keys(cfg, train=False), seen)
    return list(range(task.problems or 0))


def announce(task: Task, cfg: Config, trains: bool, evaluates: bool) -> None:
    """Say how many problems train and evaluate. An evaluation with none is refused."""
    if not task.problems:
        return
    if task.unread:
        say(f"the model is not shown the columns {', '.join(task.unread)}")
    if task.remark:
        say(task.remark)
    if trains:
        training, evaluation = divide(cfg)
        counts = f"{len(training):,} problems train, and {len(evaluation):,} evaluate"
        if left_out := len(keys(cfg, train=True)) - len(training):
            counts += f"; training leaves out {left_out:,} of its data's, since evaluation has them"
    else:
        evaluation = unseen(task, cfg)
        counts = f"{len(evaluation):,} problems evaluate"
        if left_out := task.problems - len(evaluation):
            counts += f"; {left_out:,} are left out, since the model has trained on them"
    if evaluates and not evaluation and len(keys(cfg, train=False)):
        raise UserError(
            "no problem is left for evaluation: the model or its teacher has trained on them all, "
            "or their questions are all the same (see --task-option question=A,B). "
            "Give --eval-data, or --no-hold-out to evaluate on them anyway"
        )
    say(counts if cfg.hold_out else f"{counts}; under --no-hold-out, they may be the same")


def part(cfg: Config, numbers: list[int]) -> str:
    """A name for the part of its data that an evaluation plays. It is empty for the whole."""
    if not (numbers and cfg.hold_out) or cfg.train or len(numbers) == len(keys(cfg, train=False)):
        return ""
    digest = hashlib.sha256(coarse(keys(cfg, train=False)[numbers]).tobytes()).hexdigest()
    return f"({len(numbers)} problems, {digest[:8]})"


# Knowing a problem


def key_of(identity: object) -> int:
    """The rest of a large picture changes only the low bits, so that the held-out tenth stays."""
    start, _, rest = validation.text(identity).partition(REFINED)
    key = int.from_bytes(hashlib.blake2b(start.encode(), digest_size=8).digest(), "little")
    if not rest:
        return key
    COARSE[refined := key ^ zlib.crc32(rest.encode())] = key
    return refined


def hashed(identities: Iterable[object]) -> Keys:
    return np.fromiter(map(key_of, identities), "<u8")


def coarse(some: Keys) -> Keys:
    """The keys by pictures' starts alone, which are those that older lists hold."""
    return np.fromiter((COARSE.get(key, key) for key in some.tolist()), "<u8") if COARSE else some


def keys(cfg: Config, train: bool) -> Keys:
    """Of all the task's problems, in training or in evaluation. They are worked out once."""
    if (asked := repr((cfg.task, cfg.env_options(train)))) not in KNOWN:
        KNOWN[asked] = keys_in(cfg.make_pool(train))
    return KNOWN[asked]


def keys_in(pool: Pool) -> Keys:
    task = pool.rules
    if (identities := validation.identities(task)) is not None:
        return hashed(identities)

    # A task that does not say is known by its first observations or, if all are alike, by numbers.
    shown, width, count = [], max(1, len(pool.workers)), task.problems or 0
    for start in progress("list problems", range(0, count, width)):
        numbers = range(start, min(start + width, count))
        shown += pool.run([(i % width, first_shown, (i,)) for i in numbers])
    alike = count > 1 and len({one for one in shown if not isinstance(one, Fault)}) < 2
    data = folders.relative(pool.options.get("data"), Path.cwd())
    source = [type(task).__name__, data, pool.options.get("split")]
    return hashed([*source, i] if alike or isinstance(one, Fault) else one for i, one in enumerate(shown))


def teachable(cfg: Config) -> tuple[Table, dict[int, list[int]]]:
    """The items of --demos, and by number those that hold none of evaluation's problems.

    Each has the key of its prompt, and then of each problem that it may hold.
    """
    told = {key: str(cfg.task_option.get(key, "")) for key in ("encoding", "ignore")}
    table = open_split(cfg.demos, "", True, told["encoding"], told["ignore"])
    held = set(keys(cfg, train=False)[divide(cfg).evaluation].tolist() if cfg.hold_out else [])
    opened = table.each(lambda item: hashed(demos.problems_in(item, table.folder)).tolist())
    return table, {i: found for i, found in enumerate(opened) if held.isdisjoint(found)}


def taught(cfg: Config) -> Keys:
    """Of the demonstrations that are trained on: their prompts, and the task's problems in them."""
    own, used = set(keys(cfg, train=True).tolist()), teachable(cfg)[1].values()
    return np.array([key for found in used for key in [found[0], *own.intersection(found)]], "<u8")


# What a model has trained on


def trained_on(cfg: Config) -> Keys:
    """All that is listed for the models and rollouts that a command reads, and for its own run."""
    names = [cfg.model, cfg.rollouts, cfg.base, *cfg.checkpoints]
    names += [cfg.teacher] if cfg.outside_teacher else []
    names += [f"{cfg.from_}/base"] if cfg.from_ else []
    found = [listed(Path(cfg.out))] if cfg.out and folders.started(Path(cfg.out)) else []
    for folder in map(Path, filter(None, names)):
        found.append(listed(folder))
        if run := folders.run_of(folder):
            found.append(listed(run))
            data = migrate.unlisted_data(run, cfg.task, only_base=folder.resolve().name == "base")
            if data and cfg.hold_out:
                found.append(keys(dataclasses.replace(cfg, **data), train=True))
    return np.unique(np.concatenate([hashed([]), *found]))


def listed(folder: Path) -> Keys:
    path = folder / folders.TRAINED_ON
    try:
        return np.load(path, allow_pickle=False) if path.is_file() else hashed([])
    except (ValueError, EOFError) as error:
        raise UserError(f"{path} is damaged: {error}") from None


def record(cfg: Config, folder: Path | None, training: bool = False, demonstrations: bool = False) -> None:
    """List in a folder what the command's inputs have trained on, and what it adds to that."""
    if folder is None or RANK > 0:
        return
    found = [trained_on(cfg)]
    if training:
        found.append(keys(cfg, train=True)[divide(cfg).training])
    if demonstrations:
        found.append(taught(cfg))
    if len(known := np.unique(np.concatenate(found))):
        np.save(content := io.BytesIO(), known)
        folders.replace(folder / folders.TRAINED_ON, content.getvalue())
