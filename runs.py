"""A run's folder: claiming it, saving an iteration so that no kill can lose an earlier one, and going on from it.

An iteration is finished when its line is in metrics.jsonl, which is replaced in one step after all else is on disk.
Its state is large, and is saved only now and then. A run goes on from the last finished iteration that has one.
There is no random state to save: every seed is derived from the run's seed and the iteration.
"""

import contextlib
import dataclasses
import fcntl
import importlib.metadata
import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

import config
import episodes as records
import folders
import origin
import parallel
import weights
from cli import say
from config import Config
from envs import UserError
from envs.files import load_json, load_lines
from episodes import Row
from folders import replace
from model import Policy
from settings import changes, started

FORMAT = 1
LIBRARIES = ["torch", "transformers", "vllm", "peft", "safetensors", "tokenizers", "numpy", "pillow"]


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
        for name, before in changes(folder, saved, cfg).items():
            difference = f"{config.dashed(name)} {before}, not {getattr(cfg, name)}"
            raise UserError(f"the run in {folder} has {difference}; a new run needs a new --out")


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
            run.rewind()
            describe(run, given)
        parallel.barrier()
        yield Run(folder, cfg)


def describe(run: "Run", given: Iterable[str]) -> None:
    """Write config.json: the run's settings, and the code and libraries that it runs on."""
    path = run.folder / "config.json"
    earlier = load_json(path).get("code", []) if started(run.folder) else []
    code = origin.code_history(earlier, run.cfg, run.iteration + 1)
    if earlier and earlier[-1]["task_sha256"] != code[-1]["task_sha256"]:
        say("warning: the task's file has changed since this run last ran")
    for flag, before in earlier[-1].get("inputs", {}).items() if earlier else []:
        if code[-1]["inputs"].get(flag) != before:
            say(f"warning: {flag} has other contents than when this run last ran")
    about = {
        "format": FORMAT,
        "settings": dataclasses.asdict(run.cfg),
        "given": sorted(given),
        "code": code,
        "versions": {name: it.version for name in LIBRARIES for it in importlib.metadata.distributions(name=name)},
    }
    replace(path, json.dumps(about, indent=1))


def discard_if_unstarted(folder: Path, made: list[Path]) -> None:
    if not started(folder):
        if (folder / ".wandb-id").exists():
            shutil.rmtree(folder / "wandb", ignore_errors=True)
        for name in ("config.json", ".lock", ".wandb-id"):
            (folder / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # a folder stays if anything else is in it
            for path in made:
                path.rmdir()


class Run:
    def __init__(self, folder: Path, cfg: Config) -> None:
        self.folder, self.cfg, self.base = folder, cfg, folder / "base"
        self.metrics = list(load_lines(path).values()) if (path := folder / "metrics.jsonl").exists() else []
        self.saved = max((i for i in self.on_disk("state") if i <= self.iteration), default=0)  # 0 is the base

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
            beside = [path.name for path in weights.side_files(self.base)] + ["adapter_config.json"]
            ours = {"state": folders.WEIGHTS, "checkpoints": folders.WEIGHTS + beside, "dagger": folders.ROLLOUTS}
            folders.remove(self.path(kind, iteration), ours[kind])

    def finished(self, kind: str) -> list[Path]:
        return [self.path(kind, i) for i in sorted(self.on_disk(kind)) if i <= self.iteration]

    def restore(self, state: dict[str, Tensor], agent: Policy) -> list[Row]:
        """Load the last finished iteration into the state's tensors. Returns the DAgger store."""
        if self.iteration > 0:
            weights.restore(state, self.path("state", self.iteration))
            agent.version = self.iteration
        return [row for path in self.finished("dagger") for row in records.load(path, agent.chat.fingerprint)[1]]

    def checkpoint(self, agent: Policy) -> Path:
        """Keep the agent for merge.py, if this iteration is one to keep. With LoRA, these are the merge's history."""
        path = self.path("checkpoints", agent.version)
        if agent.lora or (self.cfg.keep_every and agent.version % self.cfg.keep_every == 0):
            agent.save(path)
        return path

    def save(self, state: dict[str, Tensor], agent: Policy, targets: list[Row] | None = None) -> None:
        """Write all that the run needs to go on from here."""
        self.keep_targets(agent, targets or [])
        with weights.atomic(self.path("state", agent.version)) as folder:
            weights.write_shards(state.items(), folder)
        self.saved = agent.version

    def keep_targets(self, agent: Policy, targets: list[Row]) -> None:
        if targets:
            with weights.atomic(self.path("dagger", agent.version)) as folder:
                records.save(folder, {"tokenizer": agent.chat.fingerprint}, [], targets)

    def keep_samples(self, iteration: int, samples: list[dict[str, Any]]) -> None:
        if parallel.RANK == 0:
            (self.folder / "samples").mkdir(exist_ok=True)
            replace(self.folder / "samples" / ("first.json" if iteration == 1 else "last.json"), json.dumps(samples))

    def finish(self, line: dict[str, Any]) -> None:
        """Commit an iteration, and only then drop any state that a newer one replaces."""
        self.metrics.append(line)
        self.write_metrics()
        self.drop_old_states()

    def drop_old_states(self) -> None:
        self.remove("state", [i for i in self.on_disk("state") if i < self.saved])

    def write_metrics(self) -> None:
        if parallel.RANK == 0:
            replace(self.folder / "metrics.jsonl", "".join(json.dumps(line) + "\n" for line in self.metrics))
