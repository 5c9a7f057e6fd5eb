"""Comparing runs: which of them are seeds of one arm, and by how much two arms differ.

An arm is a set of settings. Its trials are runs, or folders of rollouts, that differ only in the seed.
"""

import contextlib
import re
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from scipy.special import stdtrit

from envs import UserError
from envs.common import validation
from envs.common.files import load_json, load_lines
from gtr_turbo import config, metrics, records, settings

Interval = tuple[float, float]
UNTIMED = ["sft", "evaluate"]
PROBLEMS = ["task", "evaluated on"]  # arms that differ in these played other problems, so they have no difference


@dataclass
class Trial:
    name: str
    seed: int
    settings: dict[str, Any]  # those that make its arm
    lines: list[dict[str, Any]]  # every number by iteration, under names such as checks/plan_valid
    outcomes: dict[str, float] = field(default_factory=dict)  # the success on each deal of its last evaluation
    samples: dict[str, list] = field(default_factory=dict)  # a few episodes, by where they come from

    @property
    def trained(self) -> bool:
        """Whether it is a run, and not rollouts."""
        return any("minutes" in line for line in self.lines)

    @property
    def unfinished(self) -> bool:
        return self.trained and self.lines[-1]["iteration"] < self.settings.get("iterations", 0)

    @property
    def last(self) -> dict[str, Any]:
        """The line of its last evaluation. Empty if it has had none."""
        return next((line for line in reversed(self.lines) if "eval_success" in line), {})


@dataclass
class Arm:
    label: str
    trials: list[Trial]
    differs: str = ""  # its settings that the other arms do not all share

    def successes(self) -> dict[int, float]:
        """In the last evaluation, by seed."""
        return mean_by_key([(trial.seed, trial.last["eval_success"]) for trial in self.trials if trial.last])

    def unfinished(self) -> set[int]:
        """The seeds whose runs have iterations left."""
        return {trial.seed for trial in self.trials if trial.unfinished}

    def outcomes(self, seeds: set[int]) -> dict[tuple[int, str], float]:
        """The same for some seeds, by seed and deal."""
        trials = [trial for trial in self.trials if trial.seed in seeds]
        return mean_by_key([((trial.seed, deal), x) for trial in trials for deal, x in trial.outcomes.items()])


def mean_by_key(pairs: list[tuple[Any, float]]) -> dict[Any, float]:
    values = defaultdict(list)
    for key, value in pairs:
        values[key].append(value)
    return {key: mean(some) for key, some in values.items()}


# Reading


def read(folder: Path) -> Trial:
    try:
        if (folder / "metrics.jsonl").is_file():
            return read_run(folder)
        if (folder / "rollouts.json").is_file():
            return read_rollouts(folder)
    except (KeyError, TypeError) as error:
        raise UserError(f"the files in {folder} are damaged: {error!r}") from None
    raise UserError(f"{folder} holds neither a run nor rollouts: it has no metrics.jsonl or rollouts.json")


def defining(stored: dict[str, Any]) -> dict[str, Any]:
    """The settings that bear on a result: not the seed, nor what concerns the machine, nor what goes unused."""
    cfg = settings.stack({settings.STORED: {k: x for k, x in config.completed(stored).items() if k in config.FIELDS}})
    free = {name for name, declared in config.FIELDS.items() if declared.metadata.get("free")}
    left_out = (free - {"iterations", "eval_temperature"}) | settings.idle(cfg) | {"seed"}
    return {name: value for name, value in vars(cfg).items() if name not in left_out}


def joined(*words: str | None) -> str:
    return " ".join(filter(None, words))


def data_of(stored: dict[str, Any], digests: dict[str, str]) -> str:
    """A name for the data of an evaluation. A file is known by its contents, wherever it lies."""
    flag = "eval_data" if stored["eval_data"] else "data"
    return digests.get(config.dashed(flag), "")[:8] or stored[flag]


def read_run(folder: Path) -> Trial:
    about = load_json(folder / "config.json")
    stored = config.completed(about["settings"])
    logged = validation.jsonable(list(load_lines(folder / "metrics.jsonl").values()))  # an older run may hold NaN

    # The time is that of training alone, so that runs compare whether or not they evaluate or share a warm start.
    seconds = accumulate(sum(x for stage, x in line["seconds"].items() if stage not in UNTIMED) for line in logged)
    lines = []
    for line, so_far in zip(logged, seconds, strict=True):
        if line["iteration"] == 0:  # its other figures follow the evaluation rules, and would not compare
            line = {name: x for name, x in line.items() if re.match("iteration|eval_|teacher_success|warnings", name)}
        lists = {name: line[name] for name in ("warnings", "by_turn") if name in line}
        lines.append(dict(metrics.scalars(line)) | lists | {"minutes": so_far / 60})

    data = data_of(stored, about.get("code", [{}])[-1].get("inputs", {}))
    own = {"evaluated on": joined(data, stored["eval_split"], about.get("problems", {}).get("part"))}
    trial = Trial(folder.resolve().name, stored["seed"], defining(stored) | own, lines)

    for which in ("first", "last"):
        if (path := folder / "samples" / f"{which}.json").is_file():
            trial.samples[f"{which} iteration"] = load_json(path)
    if (path := folder / "evaluation.json").is_file():
        evaluation = load_json(path)
        trial.outcomes = evaluation["success"] if evaluation["iteration"] == trial.last.get("iteration") else {}
    return trial


def read_rollouts(folder: Path) -> Trial:
    """Rollouts are one evaluation. If their model is a run's agent or teacher, they have that run's arm and seed."""
    header = records.read_header(folder)
    episodes, _ = records.load(folder, header["tokenizer"])
    if not any(episode.rows for episode in episodes):
        raise UserError(f"{folder} holds no episodes")
    played = config.completed(header["settings"])
    seed, model, own = played["seed"], Path(played["model"]), {"model": played["model"]}
    with contextlib.suppress(OSError, KeyError):
        run = load_json(model.parent / "config.json")["settings"]
        seed, own = run["seed"], defining(run) | {"plays": model.name}

    rules = {name: played[name] for name in ("task_option", "ablation", "train", "temperature", "max_new_tokens")}
    data, split = data_of(played, header.get("inputs", {})), played["eval_split"] or played["split"]
    own |= {"task": played["task"], "evaluated on": joined(data, split, header.get("part"))}
    own["tries"] = max(map(len, records.groups_of(episodes)))
    own |= {f"played with {name}": value for name, value in rules.items()}
    line = {"iteration": 0} | dict(metrics.scalars(metrics.summarise(episodes), "eval_"))
    samples = {"episodes": metrics.samples(episodes, count=20)}
    return Trial(folder.resolve().name, seed, own, [line], metrics.outcomes(episodes), samples)


# Comparing


def arms_of(trials: list[Trial]) -> list[Arm]:
    """Group trials by their settings, in the order given. An arm is named as its folders are, if that is clear."""
    names = dict.fromkeys(name for trial in trials for name in trial.settings)
    differing = [name for name in names if len({str(t.settings[name]) for t in trials if name in t.settings}) > 1]
    groups = defaultdict(list)
    for trial in trials:
        groups[", ".join(f"{n} {trial.settings[n]}" for n in differing if n in trial.settings)].append(trial)

    stems = [{re.sub(rf"[-_.]?(seed|s)?[-_=]?(?<!\d){t.seed}$", "", t.name) for t in some} for some in groups.values()]
    labels = [stem.pop() if len(stem) == 1 else "" for stem in stems]  # kl-2 and kl-3 make kl
    if not all(labels) or len(set(labels)) < len(labels):
        labels = [differs or str(trials[0].settings["task"]) for differs in groups]
    return [Arm(label, some, differs) for label, (differs, some) in zip(labels, groups.items(), strict=True)]


def interval(values: list[float]) -> Interval | None:
    """Student's 95% interval for the mean of independent differences of shares. One gives none."""
    if len(values) < 2:
        return None
    half = float(stdtrit(len(values) - 1, 0.975)) * stdev(values) / len(values) ** 0.5
    return max(-1.0, mean(values) - half), min(1.0, mean(values) + half)


@dataclass
class Difference:
    """One arm's success minus another's, paired by seed."""

    mean: float
    by_seed: list[float]
    over_seeds: Interval | None  # it holds the noise of training too, so this is the one to report
    over_deals: Interval | None  # for these very models: it holds only the luck of the evaluation


def difference(arm: Arm, other: Arm) -> Difference | None:
    """None if the two arms have no finished seed in common, or were evaluated on different problems."""
    ours, theirs = arm.successes(), other.successes()
    seeds = (ours.keys() & theirs.keys()) - arm.unfinished() - other.unfinished()
    by_seed = [ours[seed] - theirs[seed] for seed in sorted(seeds)]
    if not by_seed or any(arm.trials[0].settings.get(name) != other.trials[0].settings.get(name) for name in PROBLEMS):
        return None

    # A deal that several seeds were tested on is still one deal. The pairs must be all that the means are made of.
    won, other_won = arm.outcomes(seeds), other.outcomes(seeds)
    whole = won.keys() == other_won.keys() and {seed for seed, _ in won} == seeds
    by_deal = mean_by_key([(deal, won[seed, deal] - other_won[seed, deal]) for seed, deal in won]) if whole else {}
    return Difference(mean(by_seed), by_seed, interval(by_seed), interval(list(by_deal.values())))


def table(arms: list[Arm]) -> list[list[str]]:
    """A header, and a row for each arm with its success and its difference from the first, in percent."""

    def span(ends: Interval | None) -> str:
        return f"{100 * ends[0]:+.1f} to {100 * ends[1]:+.1f}" if ends else ""

    rows = [["arm", "success %", "by seed", f"minus {arms[0].label}", "95% over seeds", "95% over deals"]]
    for arm in arms:
        wins = {seed: 100 * success for seed, success in sorted(arm.successes().items())}
        by_seed = [f"{x:.1f} so far" if seed in arm.unfinished() else f"{x:.1f}" for seed, x in wins.items()]
        row = [arm.label, f"{mean(wins.values()):.1f}" if wins else "", ", ".join(by_seed)]
        if arm is arms[0]:
            rows.append([*row, "", "", ""])
        elif found := difference(arm, arms[0]):
            rows.append([*row, f"{100 * found.mean:+.1f}", span(found.over_seeds), span(found.over_deals)])
        else:
            rows.append([*row, "no finished seed and problems in common", "", ""])
    return rows


def markdown(rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])
