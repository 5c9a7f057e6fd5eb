"""Measurements that change no run: of an update, and of whether a long run will work (--preflight)."""

import contextlib
import dataclasses
import datetime
import math
import os
import shutil
import statistics
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from envs import UserError
from envs.common import validation
from envs.common.pool import Call, Fault, Pool
from envs.data import tools
from gtr_turbo import parallel, runs, weights
from gtr_turbo.cli import say
from gtr_turbo.config import Config
from gtr_turbo.metrics import ROUNDING_LIMIT
from gtr_turbo.parallel import GPU, WORLD
from gtr_turbo.policy import Policy
from gtr_turbo.records import Row, mean
from gtr_turbo.score import GAP_LIMIT, ForwardPass, Sampling, micro_batches, score_rollouts

LossTermsOf = Callable[[ForwardPass], dict[str, Tensor]]
EXAMPLES = {"string": "1", "integer": 1, "number": 1, "boolean": True, "array": [], "object": {}}
GB = 1e9

# Of an update


@contextlib.contextmanager
def perturbed(params: Iterable[Tensor], std: float) -> Iterator[None]:
    """Add noise to weights, and afterwards put them back exactly."""
    tensors = [parallel.local(param.detach()) for param in params]
    originals = [tensor.clone() for tensor in tensors]
    generator = torch.Generator(parallel.DEVICE).manual_seed(0)
    for tensor in tensors:
        tensor.add_(torch.empty_like(tensor).normal_(std=std, generator=generator))
    yield
    for tensor, original in zip(tensors, originals, strict=True):
        tensor.copy_(original)


def sample_passes(agent: Policy, rows: list[Row], cfg: Config) -> Iterator[ForwardPass]:
    """The agent's passes over about 64 of the rows."""
    for batch, factor in micro_batches(rows[:: max(1, len(rows) // 64)], cfg.token_budget):
        with torch.no_grad():
            out = ForwardPass(agent, batch, Sampling.of(cfg))
        if factor:  # a rank with no rows left runs another's, since all must take part in a pass
            yield out


@torch.no_grad()
def rounding_clip_fraction(agent: Policy, rows: list[Row], terms_of: LossTermsOf, cfg: Config) -> float:
    """The fraction of ratios that leave the clip when the weights move by a hundredth of a step."""
    outside = []
    with perturbed(agent.trainable().values(), std=1e-7):
        for out in sample_passes(agent, rows, cfg):
            outside += terms_of(out)["clip_fraction"].tolist()
    return mean(parallel.all_gather(outside))


def gradient_norms(agent: Policy, rows: list[Row], terms_of: LossTermsOf, cfg: Config) -> list[float]:
    """Of the teacher's loss and of the policy's, at the last hidden states."""
    squares = torch.zeros(2, device=parallel.DEVICE)
    for out in sample_passes(agent, rows, cfg):
        out.hidden.requires_grad_()
        terms = terms_of(out)
        for i, loss in enumerate([cfg.beta * terms["thought_kl"], terms["policy_loss"]]):
            squares[i] += torch.autograd.grad(loss.sum(), out.hidden)[0].float().square().sum()
    return parallel.all_reduce(squares).sqrt().tolist()


# The preflight: a short real run in a scratch folder, with the run's own model, ranks and sizes.


def verdict(what: str, found: str, failed: object = False) -> None:
    """Say what a check found. All ranks stop if it has failed on one."""
    if faults := parallel.all_gather([found] if failed else []):
        raise UserError(f"preflight, {what}: {faults[0]}")
    say(f"preflight | {what:9} ok | {found}")


def check_sync(trainer: Any) -> None:
    """Change the agent until that shows, and see whether the sampler has the new weights or the old."""
    agent, few = trainer.agent, dataclasses.replace(trainer.cfg, episodes=WORLD, group_size=1)
    rounding = score_rollouts(agent, None, trainer.play(few, 0, cap=1), few)
    for std in (0.002, 0.01, 0.05):
        with perturbed(agent.trainable().values(), std):
            episodes = trainer.play(few, 0, cap=1)
            to_new = score_rollouts(agent, None, episodes, few)
        to_old = score_rollouts(agent, None, episodes, few)
        if max(to_new, to_old) > max(0.01, 10 * rounding):
            break
    found = f"the sampler is {to_new:.1e} from new weights' log-probs, and {to_old:.1e} from stale ones'"
    verdict("sync", found, to_new > to_old / 3)


def check_tools(pool: Pool) -> None:
    """An untrained model may call no tool, so each is called here. It may reject these arguments."""
    for schema in pool.rules.tool_schemas:
        name, parameters = schema["function"]["name"], schema["function"].get("parameters", {})
        kinds = {key: str(value.get("type")) for key, value in parameters.get("properties", {}).items()}
        arguments = {key: EXAMPLES.get(kinds[key], "1") for key in parameters.get("required", [])}
        reply = tools.write_calls([{"name": name, "arguments": arguments}])
        _, played = pool.run([(0, validation.start, (0, {})), (0, validation.play, (reply,))])
        result = played.message if isinstance(played, Fault) else played.observation.text
        verdict("tool", f"{name} with {arguments} gives {result!r:.200}", isinstance(played, Fault))


class ExpertActs(Pool):
    """Envs in which the expert's action is played, whatever the model has said."""

    def run(self, calls: list[Call]) -> list[Any]:
        swap: dict[Any, Any] = {validation.play: validation.play_for_expert}
        return super().run([(slot, swap.get(call, call), more) for slot, call, more in calls])


def let_expert_act(trainer: Any) -> None:
    """After a few steps of warm start the model cannot play, so the expert gives the lengths."""
    cfg, chat, lengths = trainer.cfg, trainer.agent.chat, []
    for played in trainer.pool.run([(0, validation.expert_episode, (seed, {})) for seed in range(64)]):
        if not isinstance(played, Fault):
            lengths += [len(chat.encode_reply(reply)) for _, reply in played[0]]
    if lengths:
        cfg.max_new_tokens = min(cfg.max_new_tokens, round(statistics.mean(lengths)))
        trainer.pool = ExpertActs(cfg.task, cfg.env_options(True), cfg.env_timeout, cfg.env_workers)


def check_iteration(line: dict[str, Any], dtype: torch.dtype) -> None:
    gap, outside = line["logprob_gap"], line.get("rounding_clip_fraction", 0)
    verdict("log-probs", f"sampler and trainer differ by at most {gap:.1e}", gap > GAP_LIMIT[dtype])
    verdict("rounding", f"{dtype} alone puts {outside:.0%} of ratios outside the clip", outside >= ROUNDING_LIMIT)
    found = f"a gradient of norm {line['grad_norm']:.3g}, and {line['skipped_steps']} not finite"
    verdict("update", found, line["skipped_steps"])


def check_room(run: runs.Run, cfg: Config) -> None:
    if GPU:
        peak, total = torch.cuda.max_memory_reserved(), torch.cuda.mem_get_info()[1]
        verdict("GPU", f"torch's peak was {peak / GB:.0f} GB of {total / GB:.0f} GB")

    def size(name: str) -> int:
        return sum(file.stat().st_size for file in (run.folder / name).rglob("*"))

    # Beyond the trial's files: a second state while one is saved, the checkpoints, and the teacher.
    checkpoints = cfg.iterations if cfg.lora_rank else cfg.iterations // (cfg.keep_every or math.inf)
    needed = (1 + checkpoints) * size("agent") + size("state") + cfg.iterations * size("dagger")
    if cfg.has_teacher:
        needed += 4 * sum(map(math.prod, weights.Checkpoint(run.base).shapes.values()))
    free = shutil.disk_usage(run.folder).free
    verdict("disk", f"the run needs {needed / GB:.2f} GB more, and {free / GB:.2f} GB are free", needed > free)


def projected(cfg: Config, warm_step: float, seconds: dict[str, float]) -> dict[str, float]:
    """The whole run's seconds by stage, from those of its start, one evaluation and one iteration of one epoch."""
    each = {stage: seconds[stage] for stage in ("rollout", "score", "guidance", "merge")}
    each["update"] = cfg.epochs * seconds["update"]
    whole = {"start": seconds["start"], "sft": cfg.sft_steps * warm_step}
    whole |= {stage: cfg.iterations * x for stage, x in each.items()}

    players = 2 if cfg.uses("method") else 1  # a merged teacher is evaluated too
    whole["evaluate"] = (1 + players * math.ceil(cfg.iterations / cfg.eval_every)) * seconds["evaluate"]
    saves = min(cfg.iterations, 2 + sum(whole.values()) / max(1, 60 * cfg.save_minutes))
    return whole | {"save": saves * seconds["save"]}


def preflight(cfg: Config, make_trainer: Callable[[runs.Run], Any]) -> dict[str, Any]:
    """Try eight steps of the warm start and one iteration, and project the whole run's time."""
    disk = next(folder for folder in Path(cfg.out).resolve().parents if folder.is_dir())
    scratch = disk / parallel.all_gather([f".preflight-{os.urandom(4).hex()}"])[0]
    trial = dataclasses.replace(cfg, out=str(scratch), iterations=1, epochs=1, wandb="")
    trial.from_ = cfg.out if Path(cfg.out, "base").is_dir() else cfg.from_

    with contextlib.ExitStack() as stack:
        if parallel.RANK == 0:
            stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        run = stack.enter_context(runs.claim(trial, {}))
        with run.timed("start"):
            trainer = make_trainer(run)
        with contextlib.closing(trainer.sampler):  # an engine that is destroyed while asleep crashes
            check_tools(trainer.pool)
            if warm_step := trainer.warm_start.get("seconds_a_step", 0.0):
                let_expert_act(trainer)
            check_sync(trainer)
            trainer.step(0)
            trial.eval_episodes = min(cfg.eval_episodes, WORLD)  # one whole evaluation has been timed
            trainer.step(1)
            check_iteration(run.metrics[1], trainer.agent.dtype)
            check_room(run, cfg)

    before, during = (line["seconds"] for line in run.metrics)
    whole = projected(cfg, warm_step, {"evaluate": 0} | during | before)
    total = sum(whole.values())
    say(f"preflight | passed; the run will take about {datetime.timedelta(seconds=round(total))}")
    say("preflight | in minutes: " + ", ".join(f"{stage} {x / 60:.1f}" for stage, x in whole.items()))
    return {"sampler": trainer.sampler.name, "projected_seconds": total, "seconds": whole}
