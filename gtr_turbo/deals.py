"""Which episodes are played: each one's seed, its group and, in a task with a finite set of problems, its problem.

Every seed is a hash of the run's seed and a name. So training and evaluation never share one, and a run that goes on
is dealt what it would have been dealt without the stop.
"""

import functools
import math
import random

from envs import Task
from gtr_turbo import holdout
from gtr_turbo.config import Config, seed_of
from gtr_turbo.records import Episode


def for_training(task: Task, cfg: Config, iteration: int) -> list[Episode]:
    """An iteration's episodes. Training goes through a finite set of problems in shuffled epochs."""
    groups = math.ceil(cfg.episodes / cfg.group_size)
    first = max(0, iteration - 1) * groups
    options = in_epochs(task, cfg, "epoch", range(first, first + groups))
    return grouped(options, cfg.group_size, cfg.seed, iteration)[: cfg.episodes]


def for_evaluation(task: Task, cfg: Config, name: str, among: list[int] | None = None) -> list[Episode]:
    """Whole groups, in which no problem comes twice. The same name gives the same episodes.

    A finite task's problems are those that the run holds out, unless others are given.
    """
    groups = math.ceil(cfg.episodes / cfg.group_size)
    options: list[dict] = [{}] * groups
    if task.problems:
        among = holdout.divide(cfg).evaluation if among is None else among
        options = [{"problem": among[at]} for at in shuffled(len(among), seed_of(cfg.seed, "order"))[:groups]]
    return grouped(options, cfg.group_size, cfg.seed, name)


def for_script(task: Task, cfg: Config) -> list[Episode]:
    """What rollout.py and play.py play: a test or, with --train, episodes to train on by hand."""
    holdout.announce(task, cfg, trains=cfg.train, evaluates=not cfg.train)
    if not cfg.train:
        return for_evaluation(task, cfg, "test", holdout.unseen(task, cfg))
    options = in_epochs(task, cfg, "by hand", range(math.ceil(cfg.episodes / cfg.group_size)))
    return grouped(options, cfg.group_size, cfg.seed, "by hand")[: cfg.episodes]


def in_epochs(task: Task, cfg: Config, name: str, places: range) -> list[dict]:
    """The options of `reset` for some places in an endless run of shuffled epochs."""
    if not task.problems:
        return [{} for _ in places]
    among, options = holdout.divide(cfg).training, []
    for epoch, at in (divmod(place, len(among)) for place in places):
        options.append({"problem": among[shuffled(len(among), seed_of(cfg.seed, name, epoch))[at]]})
    return options


def grouped(options: list[dict], size: int, seed: int, name: int | str) -> list[Episode]:
    """A group of episodes for each set of options. Those of a group share their env's seed."""
    groups = [group for group in range(len(options)) for _ in range(size)]
    return [Episode(i, group, seed_of(seed, name, group), options=options[group]) for i, group in enumerate(groups)]


@functools.lru_cache(maxsize=4)
def shuffled(count: int, seed: int) -> list[int]:
    return random.Random(seed).sample(range(count), count)
