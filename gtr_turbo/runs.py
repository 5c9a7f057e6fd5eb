"""A run's folder: claiming it, saving an iteration so that no kill can lose an earlier one, and going on from it.

An iteration is finished when its line is in metrics.jsonl, which is replaced in one step after all else is on disk.
Its state is large, and is saved only now and then. A run goes on from the last finished iteration that has one.
There is no random state to save: every seed is derived from the run's seed and the iteration.
"""

import contextlib
import dataclasses
import fcntl
import hashlib
import importlib.metadata
import json
import os
import shutil
import subprocess
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import envs
from envs import UserError
from envs.common.files import load_json, load_lines
from gtr_turbo import config, folders, holdout, metrics, parallel, records, settings, weights
from gtr_turbo.config import Config
from gtr_turbo.console import say
from gtr_turbo.folders import replace
from gtr_turbo.policy import Policy
from gtr_turbo.records import Episode, Row
from gtr_turbo.score import GAP_LIMIT
from gtr_turbo.settings import started

ROOT = Path(__file__).resolve().parent.parent
FORMAT = 1
ASKED = {"question", "context", "choices", "pictures", "answer", "answer_is"}  # the options that settle a reading
LIBRARIES = ["torch", "transformers", "vllm", "peft", "safetensors", "tokenizers", "numpy", "pillow"]


# Claiming a folder


def check_settings(folder: Path, cfg: Config) -> None:
    """Refuse a folder that holds something other than this run."""
    path = folder / "config.json"
    saved = load_json(path) if path.is_file() else {}
    if "settings" not in saved:
        if any(not entry.name.startswith(".") for entry in folder.iterdir()):
            raise UserError(f"--out {folder} holds files but no run, and is never overwritten; choose a new folder")
    elif saved["format"] > FORMAT:
        raise UserError(f"{path} has format {saved['format']}, newer than this code's {FORMAT}; update gtr-turbo")
    elif started(folder):
        stored = settings.stored_in(folder, vars(cfg))
        if "hold_out" not in saved["settings"] and cfg.task == "dataset":  # its release guessed where we now ask
            answered = {key: value for key, value in cfg.task_option.items() if key in ASKED}
            stored["task_option"] = answered | stored["task_option"]
        for name in settings.fixed_in(folder):
            now = getattr(cfg, name)
            grown = config.FIELDS[name].metadata.get("may_grow") and now > stored[name]
            if not (grown or settings.same(stored[name], now)):
                difference = f"{config.dashed(name)} {stored[name]}, not {now}"
                raise UserError(f"the run in {folder} has {difference}; repeat its flags, or give a new --out")


@contextlib.contextmanager
def claim(cfg: Config, given: Iterable[str] = ()) -> Iterator["Run"]:
    """Hold the run's folder. If the run stops before its warm start is saved, nothing is left behind."""
    folder = Path(cfg.out)
    with contextlib.ExitStack() as stack:
        if parallel.RANK == 0:
            made = [path for path in (folder, *folder.parents) if not path.exists()]
            if folder.is_file():
                raise UserError(f"--out {folder} is a file, and is never overwritten; choose a new folder")
            folder.mkdir(parents=True, exist_ok=True)
            check_settings(folder, cfg)
            try:
                fcntl.flock(stack.enter_context(open(folder / ".lock", "w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(f"another run is using {folder}") from None
            stack.callback(discard_if_unstarted, folder, made)
            run = Run(folder, cfg)
            run.check_whole()
            check_data(folder, cfg)
            run.rewind()
            describe(run, given)
            holdout.record(cfg, folder, training=True, demonstrations=os.path.exists(cfg.demos))
        parallel.barrier()
        run = Run(folder, cfg)
        run.dashboards = stack.enter_context(contextlib.closing(metrics.Dashboards(cfg)))
        yield run


def discard_if_unstarted(folder: Path, made: list[Path]) -> None:
    if not started(folder):
        if (folder / ".wandb-id").exists():
            shutil.rmtree(folder / "wandb", ignore_errors=True)
        for name in ("config.json", ".lock", ".wandb-id", holdout.RECORD):
            (folder / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # a folder stays if anything else is in it
            for path in made:
                path.rmdir()


# Where a run comes from


def commit() -> str | None:
    """This code's commit, ending in -dirty if it has been edited since. An installed copy has none."""
    if not ((ROOT / ".git").exists() and shutil.which("git")):
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip() or None


def digest(path: Path) -> str:
    """Of a file's contents, or a folder's. Files in its subfolders may be many, and count by name and size."""
    if path.is_file():
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    files = [file for file in path.rglob("[!.]*") if file.is_file() and not file.name.startswith("cache-")]
    outputs = {file.parent for file in files if file.name in ("config.json", "rollouts.json")} - {path}  # ours
    files = [file for file in files if outputs.isdisjoint(file.parents)]
    listing = sorted((str(file.relative_to(path)), file.stat().st_size) for file in files)
    on_top = [digest(path / name) for name, _ in listing if "/" not in name]
    return hashlib.sha256(repr((listing, on_top)).encode()).hexdigest()


def inputs(cfg: Config) -> dict[str, str]:
    """A digest of each file that the settings name, such as the data or a reward function's file, by its flag."""
    named = {"--data": cfg.data, "--eval-data": cfg.eval_data}
    found = {flag: digest(Path(path)) for flag, path in named.items() if os.path.exists(path)}
    for key, value in cfg.task_option.items():
        if files := list(filter(os.path.isfile, (part.partition(":")[0] for part in str(value).split(",")))):
            found[f"--task-option {key}"] = "".join(digest(Path(file)) for file in files)
    for flag, train in (("--data", True), ("--eval-data", False)):
        if named[flag] and flag not in found:  # data on the hub is known by its problems
            found[flag] = hashlib.sha256(holdout.keys(cfg, train).tobytes()).hexdigest()
    return found


def check_data(folder: Path, cfg: Config) -> None:
    """Refuse to draw one curve over two sets of data or two rewards, unless the user asks for it."""
    if cfg.changed_data or not started(folder):
        return
    before = load_json(folder / "config.json").get("code", [{}])[-1].get("inputs", {})
    stored, now = settings.stored_in(folder, vars(cfg)), inputs(cfg)
    changed = [flag for flag in before if before[flag] != now.get(flag)]
    for name in ("eval_data", "eval_split"):  # what has no digest is known by its name
        if config.dashed(name) not in before and not settings.same(stored[name], getattr(cfg, name)):
            changed.append(config.dashed(name))
    if changed:
        advice = "give --changed-data to go on all the same, or a new --out"
        raise UserError(f"{changed[0]} has other contents than when this run last ran; {advice}")


def code_history(earlier: list[dict[str, Any]], cfg: Config, iteration: int) -> list[dict[str, Any]]:
    """Each version of code and data that a run has met, with its first iteration. Adds today's, if it is new."""
    now = {"commit": commit(), "task_sha256": digest(envs.file_of(cfg.task)), "inputs": inputs(cfg)}
    if earlier and now.items() <= earlier[-1].items():
        return earlier
    return [*earlier, {"from_iteration": iteration, **now}]


def describe(run: "Run", given: Iterable[str]) -> None:
    """Write config.json: the run's settings, and the code and libraries that it runs on."""
    path = run.folder / "config.json"
    earlier = load_json(path).get("code", []) if started(run.folder) else []
    code = code_history(earlier, run.cfg, run.iteration + 1)
    if earlier and earlier[-1]["task_sha256"] != code[-1]["task_sha256"]:
        say("warning: the task's file has changed since this run last ran")
    training, evaluation = holdout.divide(run.cfg)
    about = {
        "format": FORMAT,
        "settings": dataclasses.asdict(run.cfg),
        "given": sorted(given),
        "directory": os.getcwd(),  # where the settings' paths start
        "code": code,
        "problems": {
            "training": len(training),
            "evaluation": len(evaluation),
            "part": holdout.part(run.cfg, evaluation),
        },
        "versions": {name: it.version for name in LIBRARIES for it in importlib.metadata.distributions(name=name)},
    }
    replace(path, json.dumps(about, indent=1))


class Run:
    """A run's folder, and its clock."""

    dashboards: metrics.Dashboards

    def __init__(self, folder: Path, cfg: Config) -> None:
        self.folder, self.cfg, self.base = folder, cfg, folder / "base"
        self.metrics = list(load_lines(path).values()) if (path := folder / "metrics.jsonl").exists() else []
        self.saved = max((i for i in self.on_disk("state") if i <= self.iteration), default=0)  # 0 is the base
        self.seconds: dict[str, float] = {}  # of the iteration in hand, by stage
        self.stop = parallel.StopRequest()

    def check_whole(self) -> None:
        """Refuse a run that has lost a part, as going on would train something else, or overwrite the agent."""
        cfg = self.cfg
        if any(i > max(self.iteration, 0) + 1 for i in self.on_disk("state")):
            raise UserError(f"{self.folder}/metrics.jsonl is missing or cut short: state/ holds a later iteration")
        if cfg.iterations < self.iteration:
            raise UserError(f"the run in {self.folder} is past --iterations {cfg.iterations}, at {self.iteration}")
        done = range(1, (self.saved or self.iteration) + 1)  # iteration 1 is always saved, so some state must be there
        needed = [self.base] if self.metrics else []
        needed += [self.path("state", i) for i in done[-1:]]
        needed += [self.path("dagger", i) for i in done if self.metrics[i]["targets"]]
        if cfg.lora_rank and cfg.has_teacher and cfg.teacher == "merged":
            needed += [self.path("checkpoints", i) for i in done]
        if missing := [path for path in needed if not path.is_dir()]:
            raise UserError(f"the run cannot go on without {missing[0]}, which is missing")
        weights.check_link(self.base)

    def rewind(self) -> None:
        """Forget the iterations after the last saved state. They will be played again, with the same seeds."""
        for kind in ("state", "checkpoints", "dagger"):
            self.remove(kind, [i for i in self.on_disk(kind) if i > self.saved])
        if self.iteration > self.saved:
            say(f"the last saved state is that of iteration {self.saved}, so later ones are played again")
            del self.metrics[self.saved + 1 :]
            self.write_metrics()

    @property
    def iteration(self) -> int:
        """The last one finished; -1 before the warm start is evaluated."""
        return len(self.metrics) - 1

    def path(self, kind: str, iteration: int) -> Path:
        return self.folder / kind / f"{iteration:04}"

    def on_disk(self, kind: str) -> list[int]:
        """The iterations that have a folder of this kind, with our files in it."""
        ours = [*folders.WEIGHTS, "rollouts.json"]
        names = {path.parent.name for pattern in ours for path in self.folder.glob(f"{kind}/*/{pattern}")}
        return [int(name) for name in names if name.isdecimal() and name == self.path(kind, int(name)).name]

    def remove(self, kind: str, iterations: list[int]) -> None:
        for iteration in iterations if parallel.RANK == 0 else []:
            files = map(Path, [*weights.side_files(self.base), "adapter_config.json", holdout.RECORD])
            beside = [str(path) for file in files for path in (file, *file.parents[:-1])]
            ours = {"state": folders.WEIGHTS, "checkpoints": folders.WEIGHTS + beside, "dagger": folders.ROLLOUTS}
            folders.remove(self.path(kind, iteration), ours[kind])

    def finished(self, kind: str) -> list[Path]:
        return [self.path(kind, i) for i in sorted(self.on_disk(kind)) if i <= self.iteration]

    def take_warm_start(self, other: Path) -> None:
        """Give this run another's warm start, without copying its weights."""
        with weights.atomic(self.base) as folder:
            if folder:
                weights.link(other / "base", folder)

    def restore(self, state: dict[str, Tensor], agent: Policy) -> list[Row]:
        """Fill the state's tensors from the last finished iteration, and save those same tensors from now on.

        Returns the target thoughts of all iterations so far.
        """
        self.state, self.agent, self.saved_at = state, agent, time.monotonic()
        if self.iteration > 0:
            weights.restore(state, self.path("state", self.iteration))
            agent.version = self.iteration
        return [row for path in self.finished("dagger") for row in records.load(path, agent.chat.fingerprint)[1]]

    @contextlib.contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        """Add the block's time to a stage, less what any stage inside the block takes."""
        start, counted = time.perf_counter(), sum(self.seconds.values())
        yield
        if parallel.GPU:
            torch.cuda.synchronize()
        inside = sum(self.seconds.values()) - counted
        self.seconds[stage] = self.seconds.get(stage, 0.0) + time.perf_counter() - start - inside

    def write(self, policy: Policy, path: Path) -> None:
        """Save a model with the record of what it has trained on, so that a copy of its folder has it too."""
        with weights.atomic(path) as folder:
            policy.write(folder)
            holdout.record(self.cfg, folder)

    def checkpoint(self) -> Path:
        """Keep the agent for merge.py, if this iteration is one to keep. With LoRA, these are the merge's history."""
        agent, every = self.agent, self.cfg.keep_every
        path = self.path("checkpoints", agent.version)
        if agent.lora or (every and agent.version % every == 0):
            self.write(agent, path)
        return path

    def keep(self, episodes: list[Episode], targets: list[Row]) -> None:
        """Write an iteration's new target thoughts, and a few of its episodes for report.py."""
        chat, iteration = self.agent.chat, self.agent.version
        if targets:
            with weights.atomic(self.path("dagger", iteration)) as folder:
                records.save(folder, {"tokenizer": chat.fingerprint}, [], targets)
        if parallel.RANK == 0:
            samples = metrics.samples(episodes, chat.decode)
            (self.folder / "samples").mkdir(exist_ok=True)
            replace(self.folder / "samples" / ("first.json" if iteration == 1 else "last.json"), json.dumps(samples))

    def keep_evaluation(self, episodes: list[Episode]) -> None:
        """Write how the agent did on each deal, so that report.py can pair it with another run's."""
        if parallel.RANK == 0:
            evaluation = {"iteration": self.agent.version, "success": metrics.outcomes(episodes)}
            replace(self.folder / "evaluation.json", json.dumps(evaluation))
            samples = metrics.samples(episodes, self.agent.chat.decode, count=8)
            (self.folder / "samples").mkdir(exist_ok=True)
            replace(self.folder / "samples" / "evaluation.json", json.dumps(samples))

    def save(self) -> None:
        """Write the agent and all that the run needs to go on from here, unless they are on disk already."""
        if self.saved < self.agent.version:
            with self.timed("save"):
                self.write(self.agent, self.folder / "agent")
                with weights.atomic(self.path("state", self.agent.version)) as folder:
                    weights.write_shards(self.state.items(), folder)
            self.saved, self.saved_at = self.agent.version, time.monotonic()

    def finish(self, iteration: int, line: dict[str, Any]) -> None:
        """End an iteration, with its state if a save is due, and tell the user."""
        due = parallel.any_rank(time.monotonic() - self.saved_at >= 60 * self.cfg.save_minutes)
        if due or iteration in (1, self.cfg.iterations):  # if saving fails, it fails early
            self.save()
        line = {"iteration": iteration, **line}
        line["warnings"] = list(metrics.warnings([*self.metrics, line], self.cfg, GAP_LIMIT[self.agent.dtype]))
        line = self.commit(iteration, line)

        say(metrics.status(self.metrics, self.cfg))
        for warning in line["warnings"]:
            say(f"warning: {warning}")
        self.dashboards.write(line)

    def commit(self, iteration: int, line: dict[str, Any]) -> dict[str, Any]:
        """Add a line to metrics.jsonl, with the iteration's seconds."""
        self.metrics.append({"iteration": iteration, **line, "seconds": self.seconds})
        self.seconds = {}
        self.write_metrics()
        self.drop_old_states()  # only now that the newer one is committed
        return self.metrics[-1]

    def drop_old_states(self) -> None:
        self.remove("state", [i for i in self.on_disk("state") if i < self.saved])

    def write_metrics(self) -> None:
        if parallel.RANK == 0:
            replace(self.folder / "metrics.jsonl", "".join(json.dumps(line) + "\n" for line in self.metrics))
