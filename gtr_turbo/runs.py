"""A run's folder: claiming it, saving so that no kill loses an earlier save, and resuming.

An iteration is finished when its line is in metrics.jsonl, which is replaced after all else is on
disk. Its state is large, and saved only now and then. A run resumes from the last finished
iteration that has one. There is no random state: every seed is a hash.
"""

import contextlib
import fcntl
import hashlib
import importlib.metadata
import json
import os
import shutil
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from PIL import Image
from torch import Tensor

import envs
from envs import UserError
from envs.common.files import load_lines
from gtr_turbo import folders, metrics, migrate, parallel, problems, records, settings, weights
from gtr_turbo.cli import say
from gtr_turbo.config import Config, dashed, marked
from gtr_turbo.migrate import FORMAT
from gtr_turbo.records import Episode, Row

if TYPE_CHECKING:  # merge.py needs no transformers, whose import takes seconds
    from gtr_turbo.policy import Policy

SCRIPTS = ["train", "rollout", "guidance", "ppo", "merge"]
LIBRARIES = ["torch", "transformers", "vllm", "peft", "safetensors", "tokenizers", "numpy", "pillow"]


@contextlib.contextmanager
def output(cfg: Config, folder: str | Path, new: bool = True, **adds: bool) -> Iterator[Path | None]:
    """How a stage saves: whole or not at all, with the list of problems that it has trained on."""
    with parallel.atomic(folder, new) as scratch:
        yield scratch
        problems.record(cfg, scratch, **adds)


# Where a run comes from


def digest(*files: Path) -> str:
    """The SHA-256 of each file's contents, joined."""
    digests = []
    for path in files:
        with open(path, "rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return "".join(digests)


def sha256(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


def digests_of_folder(flag: str, folder: Path) -> dict[str, str]:
    """Of a folder of data. Pictures in its subfolders may be many, and count by name and size."""
    files = [file for file in folder.rglob("[!.]*") if file.is_file() and not file.name.startswith("cache-")]
    outputs = {file.parent for file in files if file.name in ("config.json", "rollouts.json")} - {folder}
    files = [file for file in files if outputs.isdisjoint(file.parents)]
    listing = sorted((str(file.relative_to(folder)), file.stat().st_size) for file in files)
    found = {flag: sha256((listing, [digest(folder / name) for name, _ in listing if "/" not in name]))}

    pictures = tuple(Image.registered_extensions())
    if nested := [folder / name for name, _ in listing if "/" in name and not name.lower().endswith(pictures)]:
        found[f"a subfolder of {flag}"] = sha256(digest(*nested))
    return found


def inputs(cfg: Config) -> dict[str, str]:
    """A digest of each file that the settings name, such as the data or a reward, by its flag."""
    found = {}
    for flag, name, train in (("--data", cfg.data, True), ("--eval-data", cfg.eval_data, False)):
        if os.path.isfile(name):
            found[flag] = digest(Path(name))
        elif os.path.isdir(name):
            found |= digests_of_folder(flag, Path(name))
        elif name:  # data on the hub is known by its problems
            found[flag] = hashlib.sha256(problems.coarse(problems.keys(cfg, train)).tobytes()).hexdigest()
    for key, value in cfg.task_option.items():
        parts = [Path(part.partition(":")[0]) for part in str(value).split(",")]
        if files := list(filter(os.path.isfile, parts)):
            found[f"--task-option {key}"] = digest(*files)
    return found


def code_version(cfg: Config) -> dict[str, Any]:
    """This code and its inputs. The commit ends in -dirty after an edit; a wheel has none."""
    root, commit = Path(envs.__file__).parent.parent, None
    if (root / ".git").exists() and shutil.which("git"):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        commit = subprocess.run(command, cwd=root, capture_output=True, text=True).stdout.strip()
    method = sha256(digest(*(root / f"{name}.py" for name in SCRIPTS)))
    task = digest(envs.file_of(cfg.task))
    return {"commit": commit, "method_sha256": method, "task_sha256": task, "inputs": inputs(cfg)}


def description(cfg: Config, flags: dict[str, Any]) -> dict[str, Any]:
    """What config.json holds. `code` gains an entry whenever the run resumes with other code."""
    training, evaluation = problems.divide(cfg)
    counts = {"training": len(training), "evaluation": len(evaluation)}
    installed = {name: importlib.metadata.distributions(name=name) for name in LIBRARIES}
    return {
        "format": FORMAT,
        "settings": vars(cfg),
        "given": sorted([*flags, *(f"task_option.{key}" for key in flags.get("task_option", {}))]),
        "directory": os.getcwd(),
        "code": [{"from_iteration": 0, **code_version(cfg)}],
        "problems": counts | {"part": problems.part(cfg, evaluation)},
        "versions": {name: one.version for name, found in installed.items() for one in found},
    }


def check_settings(folder: Path, before: dict[str, Any], cfg: Config) -> None:
    """Refuse to resume a run with other settings than it has used."""
    stored = dict(before["settings"])
    stored["context"] = max(stored["context"], cfg.context)  # it may grow

    # An option may be added if it only tells how to read the files, or where a secret is.
    told = envs.find(cfg.task).reading_options
    added = {key: value for key, value in cfg.task_option.items() if key in told}
    moved = {key: value for key, value in cfg.task_option.items() if str(value).startswith("env:")}
    moved = {key: value for key, value in moved.items() if key in stored["task_option"]}
    stored["task_option"] = added | stored["task_option"] | moved

    for name in sorted(settings.binding(folder) - marked("free")):
        old, new = stored[name], vars(cfg)[name]
        if old != new and folders.relative(old, before["directory"]) != folders.relative(new, Path.cwd()):
            difference = f"{dashed(name)} {old}, not {new}"
            raise UserError(f"the run in {folder} has {difference}; repeat its flags, or give a new --out")


def check_data(folder: Path, before: dict[str, Any], now: dict[str, Any], cfg: Config) -> None:
    """Refuse to draw one curve over two tasks, two sets of problems or two rewards."""
    old, new = before["code"][-1], now["code"][-1]
    changed = [flag for flag, value in old["inputs"].items() if value != new["inputs"].get(flag)]
    for name in ("eval_data", "eval_split"):  # what has no digest is known by its name
        if dashed(name) not in old["inputs"] and before["settings"][name] != vars(cfg)[name]:
            changed.append(dashed(name))
    if old["task_sha256"] not in (None, new["task_sha256"]):
        changed.append("the task's file")
    training, listed = problems.keys(cfg, train=True)[problems.divide(cfg).training], problems.listed(folder)
    if before["problems"] not in ({}, now["problems"]) or (len(listed) and problems.outside(training, listed)):
        changed.append("the set of problems")
    if changed and not cfg.changed_data:
        advice = "give --changed-data to resume all the same, or a new --out"
        raise UserError(f"{changed[0]} has other contents than when this run last ran; {advice}")


@contextlib.contextmanager
def claim(cfg: Config, flags: dict[str, Any]) -> Iterator["Run"]:
    """Lock the run's folder, and make it ready to start or to resume."""
    folder = Path(cfg.out)
    with contextlib.ExitStack() as stack:
        if parallel.RANK == 0:
            if not folders.is_run(folder) and (folder.is_file() or any(folder.glob("[!.]*"))):
                raise UserError(f"--out {folder} holds no run, and is never overwritten; choose a new folder")
            made = [path for path in (folder, *folder.parents) if not path.exists()]
            folder.mkdir(parents=True, exist_ok=True)
            try:
                fcntl.flock(stack.enter_context(open(folder / ".lock", "w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(f"another run is using {folder}") from None
            stack.callback(discard_if_unstarted, folder, made)
            Run(cfg).prepare(flags)
        parallel.barrier()
        run = Run(cfg)
        run.dashboards = stack.enter_context(contextlib.closing(metrics.Dashboards(cfg)))
        yield run


def discard_if_unstarted(folder: Path, made: list[Path]) -> None:
    """A run that is refused before its warm start leaves nothing behind."""
    if not (folders.started(folder) or any(folder.glob(".base.warm-start-*"))):
        shutil.rmtree(folder / "wandb", ignore_errors=True)
        for name in ("config.json", ".lock", ".wandb-id", folders.TRAINED_ON):
            (folder / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # a folder stays if anything else is in it
            for path in made:
                path.rmdir()


class Run:
    """A run's folder, its metrics so far, and its clock."""

    dashboards: metrics.Dashboards

    def __init__(self, cfg: Config) -> None:
        self.cfg, self.folder, self.base = cfg, Path(cfg.out), Path(cfg.out, "base")
        path = self.folder / "metrics.jsonl"
        self.metrics = load_lines(path) if path.exists() else []
        self.saved = max((i for i in self.on_disk("state") if i <= self.iteration), default=0)
        self.saved_at = time.monotonic()
        self.seconds: dict[str, float] = {}  # of the iteration in hand, by stage

    @property
    def iteration(self) -> int:
        """The last one finished; -1 before the warm start is evaluated."""
        return len(self.metrics) - 1

    def path(self, kind: str, iteration: int) -> Path:
        return self.folder / kind / f"{iteration:04}"

    def on_disk(self, kind: str) -> list[int]:
        """The iterations that have a folder in state/, checkpoints/ or dagger/."""
        names = [path.name for path in self.folder.glob(f"{kind}/????*")]
        return sorted(int(name) for name in names if name.isdecimal())

    def paths(self, kind: str) -> list[Path]:
        return [self.path(kind, i) for i in self.on_disk(kind)]

    # Resuming

    def prepare(self, flags: dict[str, Any]) -> None:
        """Check that the run can resume, go back to its last save, and write config.json."""
        cfg, before = self.cfg, None
        if folders.started(self.folder):
            before = migrate.description(self.folder)
            check_settings(self.folder, before, cfg)
            self.check_whole()
            self.check_from(before["settings"]["from_"])
        now = description(cfg, flags)
        if before:
            check_data(self.folder, before, now, cfg)
            self.rewind()
            code = now["code"][0] | {"from_iteration": self.iteration + 1}
            is_new = code | {"from_iteration": 0} != before["code"][-1] | {"from_iteration": 0}
            now["code"] = [*before["code"], code] if is_new else before["code"]
        folders.replace(self.folder / "config.json", json.dumps(now, indent=1))
        problems.record(cfg, self.folder, training=True, demonstrations=os.path.exists(cfg.demos))

    def check_whole(self) -> None:
        """Refuse a run that has lost a part, since resuming would train something else."""
        cfg = self.cfg
        if any(i > max(self.iteration, 0) + 1 for i in self.on_disk("state")):
            raise UserError(f"{self.folder}/metrics.jsonl is missing or cut short: state/ is ahead of it")
        if cfg.iterations < self.iteration:
            raise UserError(f"the run in {self.folder} is past --iterations, at {self.iteration}")
        done = range(1, (self.saved or self.iteration) + 1)  # iteration 1 is always saved
        needed = [self.base] if self.metrics else []
        needed += [self.path("state", i) for i in done[-1:]]
        needed += [self.path("dagger", i) for i in done if self.metrics[i]["targets"]]
        if cfg.lora_rank and cfg.uses("method"):  # its adapters are the merge's history
            needed += [self.path("checkpoints", i) for i in done]
        if missing := [path for path in needed if not path.is_dir()]:
            raise UserError(f"the run cannot resume without {missing[0]}, which is missing")
        weights.check_link(self.base)

    def check_from(self, stored: str) -> None:
        """--from must name this run's warm start. If that folder is gone, its name has to do."""
        named = Path(self.cfg.from_, "base")
        same = self.cfg.from_ in ("", stored)
        if self.cfg.from_ and named.is_dir():
            same = weights.Checkpoint(named).fingerprint == weights.Checkpoint(self.base).fingerprint
        if not same:
            raise UserError(f"the run in {self.folder} has another warm start than --from; give a new --out")

    def rewind(self) -> None:
        """Forget the iterations after the last save. They are played again, with the same seeds."""
        stale = [*self.folder.glob(".*.partial"), *self.folder.glob("*/.????.*.partial")]
        for kind in ("state", "checkpoints", "dagger"):
            stale += [self.path(kind, i) for i in self.on_disk(kind) if i > self.saved]
        for path in stale:
            shutil.rmtree(path, ignore_errors=True)
        if self.iteration > self.saved:
            say(f"the last save is that of iteration {self.saved}, so later ones are played again")
            del self.metrics[self.saved + 1 :]
            self.write_metrics()

    def load_targets(self, agent: "Policy") -> list[Row]:
        """The target thoughts of all iterations so far."""
        return [row for path in self.paths("dagger") for row in records.load(path, agent.chat.fingerprint)[1]]

    # Saving

    def write(self, name: str, text: str) -> None:
        if parallel.RANK == 0:
            (self.folder / name).parent.mkdir(exist_ok=True)
            folders.replace(self.folder / name, text)

    def write_metrics(self) -> None:
        self.write("metrics.jsonl", "".join(json.dumps(line) + "\n" for line in self.metrics))

    def save_model(self, policy: "Policy", path: Path) -> None:
        with output(self.cfg, path, new=False) as folder:
            policy.write(folder)

    def save_checkpoint(self, agent: "Policy") -> Path:
        """Keep the agent for merge.py, if it is an adapter or --keep-every says so."""
        path, every = self.path("checkpoints", agent.version), self.cfg.keep_every
        if agent.lora or (every and agent.version % every == 0):
            self.save_model(agent, path)
        return path

    def save_episodes(self, agent: "Policy", episodes: list[Episode], targets: list[Row]) -> None:
        """Write an iteration's new target thoughts, and a few of its episodes for report.py."""
        if targets:
            with parallel.atomic(self.path("dagger", agent.version)) as folder:
                records.save(folder, {"tokenizer": agent.chat.fingerprint}, [], targets)
        name = "first" if agent.version == 1 else "last"
        self.write(f"samples/{name}.json", json.dumps(metrics.samples(episodes, agent.chat.decode)))

    def save_evaluation(self, agent: "Policy", episodes: list[Episode]) -> None:
        """Write the success on each problem, by which report.py pairs runs, and a few episodes."""
        evaluation = {"iteration": agent.version, "success": metrics.outcomes(episodes)}
        self.write("evaluation.json", json.dumps(evaluation))
        samples = metrics.samples(episodes, agent.chat.decode, count=8)
        self.write("samples/evaluation.json", json.dumps(samples))

    def save_is_due(self, iteration: int) -> bool:
        """The first iteration is always saved, so that a fault in saving shows early."""
        late = parallel.any_rank(time.monotonic() - self.saved_at >= 60 * self.cfg.save_minutes)
        return late or iteration in (1, self.cfg.iterations)

    def save_state(self, agent: "Policy", state: dict[str, Tensor]) -> None:
        """Write the agent, and the tensors that resuming needs, unless they are on disk already."""
        if self.saved < agent.version:
            with self.timed("save"):
                self.save_model(agent, self.folder / "agent")
                with parallel.atomic(self.path("state", agent.version)) as folder:
                    weights.write_shards(state.items(), folder)
            self.saved, self.saved_at = agent.version, time.monotonic()

    def drop_old_states(self) -> None:
        for iteration in self.on_disk("state") if parallel.RANK == 0 else []:
            if iteration < self.saved:
                shutil.rmtree(self.path("state", iteration))

    def finish(self, line: dict[str, Any], gap_limit: float) -> None:
        """End an iteration: add its line to metrics.jsonl, and tell the user."""
        line = {"iteration": self.iteration + 1, **line}
        self.metrics.append(line)
        line["warnings"] = list(metrics.warnings(self.metrics, self.cfg, gap_limit))
        line["seconds"], self.seconds = self.seconds, {}
        self.write_metrics()
        self.drop_old_states()  # only now does the newer one count

        say(metrics.status(self.metrics, self.cfg))
        for warning in line["warnings"]:
            say(f"warning: {warning}")
        self.dashboards.write(line)

    def best(self) -> dict[str, Any]:
        """The best evaluation of a model that the run has kept: its base, a checkpoint or its agent."""
        kept = [self.metrics[i] for i in (0, *self.on_disk("checkpoints"), self.iteration)]
        evaluated = [line for line in kept if line.get("eval_success") is not None]
        if not evaluated:
            return {}
        line = max(evaluated, key=lambda line: line["eval_success"])
        return {"best_iteration": line["iteration"], "best_eval_success": line["eval_success"]}

    @contextlib.contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if parallel.GPU:
            torch.cuda.synchronize()
        self.seconds[stage] = self.seconds.get(stage, 0.0) + time.perf_counter() - start
