"""train.py --preflight: find out in minutes whether a long run will work on this machine, and how long it will take.

It takes a few steps of the warm start and one iteration of one epoch, with the run's own model, ranks, sampler and
sizes, in a folder that it then deletes. So short a warm start leaves a model that cannot play yet. The model still
samples every reply, to the length of the expert's, but the expert's action is the one that is played.
"""

import contextlib
import dataclasses
import datetime
import math
import os
import resource
import shutil
import statistics
import sysconfig
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
import torch

from envs import UserError
from envs.common import validation
from envs.common.pool import Call, Fault, Pool
from gtr_turbo import gauges, parallel, runs, samplers, weights
from gtr_turbo.config import Config
from gtr_turbo.console import say
from gtr_turbo.metrics import ROUNDING_LIMIT
from gtr_turbo.parallel import GPU, WORLD
from gtr_turbo.score import GAP_LIMIT, score_rollouts

WARM_STEPS = 8
GB = 1e9


class ExpertActs(Pool):
    def run(self, calls: list[Call]) -> list[Any]:
        return super().run(
            [(slot, validation.play_for_expert if f is validation.play else f, more) for slot, f, more in calls]
        )


def verdict(what: str, found: str, fault: str = "") -> None:
    """Say what a check found. All ranks stop if one has a fault."""
    if faults := parallel.all_gather([fault] if fault else []):
        raise UserError(f"preflight, {what}: {faults[0]}")
    say(f"preflight | {what:9} ok | {found}")


def check_machine(cfg: Config) -> None:
    device = f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}" if GPU else "no GPU"
    compiler = shutil.which(os.environ.get("CC", "gcc")) or shutil.which("clang")
    has_headers = Path(sysconfig.get_path("include"), "Python.h").is_file()
    uses_vllm, fault = cfg.sampler != "transformers" and not samplers.why_no_vllm(), ""
    if GPU and uses_vllm and not (compiler and has_headers):
        fault = "vLLM builds its kernels with a C compiler and Python.h; install gcc and Python's headers (python3-dev)"
    verdict("machine", f"torch {torch.__version__}, {device}", fault)

    start = time.perf_counter()
    agree = parallel.all_reduce(torch.ones(2**22, device=parallel.DEVICE)).eq(WORLD).all().item()
    found = f"{WORLD} sum 16 MB in {time.perf_counter() - start:.2f} s"
    verdict("ranks", found, "" if agree else "a sum over the ranks is wrong")


def check_sync(trainer: Any) -> None:
    """Change the agent until that shows, and see whether the sampler's log-probs are the new weights' or the old."""
    agent, few = trainer.agent, dataclasses.replace(trainer.cfg, episodes=WORLD, group_size=1)
    rounding = score_rollouts(agent, None, trainer.play(few, 0, cap=1), few)
    for size in (0.002, 0.01, 0.05):
        with gauges.nudged(agent.trainable().values(), size):
            episodes = trainer.play(few, 0, cap=1)
            to_new = score_rollouts(agent, None, episodes, few)
        to_old = score_rollouts(agent, None, episodes, few)
        if max(to_new, to_old) > max(0.01, 10 * rounding):
            break
    found = f"the sampler's log-probs are {to_new:.1e} from those of new weights, and {to_old:.1e} from the old ones'"
    verdict("sync", found, f"the sampler has stale weights: {found}" if to_new > to_old / 3 else "")


def check_iteration(line: dict[str, Any], dtype: torch.dtype) -> None:
    gap = f"sampler and trainer differ by at most {line['logprob_gap']:.1e} on a token"
    verdict("log-probs", gap, gap if line["logprob_gap"] > GAP_LIMIT[dtype] else "")

    outside = line.get("rounding_clip_fraction", 0)
    found = f"in {str(dtype).removeprefix('torch.')}, rounding alone puts {outside:.0%} of the ratios outside the clip"
    verdict("rounding", found, f"{found}; use a finer --dtype" if outside >= ROUNDING_LIMIT else "")

    found = f"{line['steps']} steps, with a gradient of norm {line['grad_norm']:.3g}"
    found += "" if line["grad_norm"] else " (the trial gave no signal, so this shows only that the steps run)"
    verdict("update", found, "some steps had no finite gradient" if line["skipped_steps"] else "")


def check_going_on(run: runs.Run) -> None:
    """Wipe all that the run has saved from memory, and read it again as a new start would."""

    def sums() -> list[float]:
        return [parallel.local(tensor.detach()).sum(dtype=torch.float64).item() for tensor in run.state.values()]

    before = sums()
    for tensor in run.state.values():
        tensor.detach().zero_()
    parallel.barrier()  # rank 0 may still be writing metrics.jsonl
    again = runs.Run(run.folder, run.cfg)
    again.check_whole()
    again.restore(run.state, run.agent)
    verdict("going on", f"{len(before)} tensors", "" if sums() == before else "the saved state differs when it is read")


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())


def check_room(run: runs.Run, cfg: Config, made_base: bool) -> None:
    if GPU:
        peak, total = max(parallel.all_gather([torch.cuda.max_memory_reserved()])), torch.cuda.mem_get_info()[1]
        verdict("GPU", f"torch's peak was {peak / GB:.0f} GB, with vLLM's share, on cards of {total / GB:.0f} GB")

    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    peak, host = ranks_here * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, psutil.virtual_memory()
    found = f"the ranks' peaks add up to {peak / GB:.1f} GB, and {host.available / GB:.1f} GB are free beside them"
    verdict("host", found, found if host.available < 0.05 * host.total else "")

    # An agent or a state is written before the last one is deleted. The teacher is a whole model in fp32.
    agent, state = size_of(run.folder / "agent"), size_of(run.folder / "state")
    checkpoints = cfg.iterations if run.agent.lora else cfg.iterations // (cfg.keep_every or math.inf)
    teacher = 4 * sum(map(math.prod, weights.Checkpoint(run.base).shapes.values())) if cfg.has_teacher else 0
    base = size_of(run.base) if made_base else 0  # otherwise it is links
    needed = base + (2 + checkpoints) * agent + 2 * state + cfg.iterations * size_of(run.folder / "dagger") + teacher
    free = shutil.disk_usage(run.folder).free + base + agent + state + size_of(run.folder / "checkpoints")
    found = f"the run needs {needed / GB:.2f} GB, and {free / GB:.2f} GB are free"
    verdict("disk", found, f"too little room for {cfg.out}: {found}" if needed > free else "")


def projected(cfg: Config, warm_step: float, seconds: dict[str, float], merges: float) -> dict[str, float]:
    """The seconds of the whole run by stage, from those of the trial.

    `merges` is how many checkpoints a merge reads on average. An evaluation's episodes are taken to be as long as
    training's.
    """
    each = {stage: seconds[stage] for stage in ("rollout", "score", "guidance")}
    each |= {"update": cfg.epochs * seconds["update"], "merge": merges * seconds["merge"]}
    whole = {"sft": cfg.sft_steps * warm_step} | {stage: cfg.iterations * x for stage, x in each.items()}

    players = 2 if cfg.has_teacher and cfg.teacher == "merged" else 1
    evaluations = 1 + players * math.ceil(cfg.iterations / cfg.eval_every)
    whole["evaluate"] = evaluations * seconds["rollout"] * cfg.eval_episodes / cfg.episodes
    saves = min(cfg.iterations, 2 + sum(whole.values()) / max(1, 60 * cfg.save_minutes))
    return whole | {"save": saves * seconds["save"]}


@contextlib.contextmanager
def scratch_beside(out: Path) -> Iterator[Path]:
    """A folder on the disk that the run will use. Rank 0 names it, and deletes it."""
    parent = next(folder for folder in out.resolve().parents if folder.is_dir())
    scratch = parent / parallel.all_gather([f".preflight-{os.urandom(4).hex()}"])[0]
    try:
        yield scratch
    finally:
        if parallel.RANK == 0:
            shutil.rmtree(scratch, ignore_errors=True)


def stand_in(trainer: Any) -> None:
    """Let the expert act, and end each reply at the length of the expert's."""
    cfg, chat = trainer.cfg, trainer.agent.chat
    played = trainer.pool.run([(0, validation.expert_episode, (seed, {})) for seed in range(64)])
    lengths = [len(chat.encode_reply(reply)) for one in played if not isinstance(one, Fault) for _, reply in one[0]]
    if lengths:
        cfg.max_new_tokens = min(cfg.max_new_tokens, round(statistics.mean(lengths)))
        trainer.pool = ExpertActs(cfg.task, cfg.env_options(train=True), cfg.env_timeout, cfg.env_workers)


def check(cfg: Config, start: Callable[[runs.Run], tuple[Any, float]]) -> dict[str, Any]:
    """Try a run, and return the seconds that the whole one will take.

    `start` is train.py's. It makes a run's warm start, and returns its trainer and the seconds of a warm-start step.
    """
    check_machine(cfg)
    warm_start = cfg.out if Path(cfg.out, "base").is_dir() else cfg.from_
    small: dict[str, Any] = {"sft_steps": min(cfg.sft_steps, WARM_STEPS), "epochs": 1, "wandb": "", "from_": warm_start}
    small |= {"iterations": max(1, cfg.iterations), "eval_episodes": min(cfg.eval_episodes, WORLD)}

    with scratch_beside(Path(cfg.out)) as folder:
        trial = dataclasses.replace(cfg, out=str(folder), **small)
        with runs.claim(trial) as run:
            trainer, warm_step = start(run)
            verdict("start", f"a step of the warm start takes {warm_step:.2f} s" if warm_step else "no step to take")
            if warm_step:
                stand_in(trainer)
            check_sync(trainer)
            run.commit(0, {})

            line = trainer.iterate(1)
            check_iteration(line, trainer.agent.dtype)
            run.save()
            if trial.eval_episodes:  # it also merges the new checkpoint, and serves the teacher
                trainer.evaluations(trainer.evaluate(trainer.agent))
            seconds = run.commit(1, line)["seconds"]
            check_going_on(run)
            check_room(run, cfg, made_base=bool(warm_step))
            unkept = getattr(trainer.teacher.history, "uncached", 0.0) if cfg.has_teacher else 0.0
            trainer.sampler.close()

    whole = projected(cfg, warm_step, seconds, merges=1 + unkept * cfg.iterations / 2)
    parts = ", ".join(f"{stage} {x / 60:.1f}" for stage, x in whole.items())
    say(f"preflight | passed; the run will take about {datetime.timedelta(seconds=round(sum(whole.values())))}")
    say(f"preflight | in minutes: {parts}")
    return {"sampler": trainer.sampler.name, "projected_seconds": sum(whole.values()), "seconds": whole}
