"""GTR-Turbo: a warm start, then PPO whose thoughts are guided by a merge of the run's own checkpoints.

    python train.py --task points24
    torchrun --nproc_per_node=8 train.py --task points24
    python train.py --task vstar                                          multi-turn GRPO, as in ViGoRL
    python train.py --task search --data FILE --algo opd --teacher M      on-policy distillation, as in TurnOPD

With a GPU this trains Qwen2.5-VL-7B with LoRA; without one, the nano model. The same command on the same folder goes
on from the last saved iteration. docs/method.md lists where this code and its recipe depart from the paper's.
"""

import cli

if __name__ == "__main__":
    cli.flags("train", __doc__)
    cli.say("loading torch and transformers")

import contextlib
import dataclasses
import inspect
import os
import signal
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

import corrector
import disk
import distill
import guidance
import logs
import model
import origin
import parallel
import ppo
import report
import rollout
import runs
import sampler as samplers
import sft
from cli import say
from config import Config
from envs import UserError
from episodes import Episode, Row
from model import Policy
from sampler import Sampler
from score import GAP_LIMIT, review
from teacher import Teacher

EVALUATED = ["success", "return", "checks", "scores", "by_kind", "scores_by_kind", "ends"]


def for_evaluation(cfg: Config) -> Config:
    problems: dict[str, Any] = {"data": cfg.eval_data or cfg.data, "split": cfg.eval_split}
    problems["seed"] = cfg.seed if cfg.eval_seed < 0 else cfg.eval_seed
    return dataclasses.replace(cfg, episodes=cfg.eval_episodes, temperature=cfg.eval_temperature, **problems)


class Trainer:
    """Everything that lives from one iteration to the next."""

    def __init__(
        self, run: runs.Run, make_sampler: type[Sampler], endpoint: corrector.Endpoint | None, cfg: Config
    ) -> None:
        self.run, self.endpoint, self.cfg = run, endpoint, cfg
        self.agent = agent = model.load_trainable(run.base, cfg)
        self.sampler = make_sampler(agent, cfg)
        self.learner = ppo.Learner(agent, cfg)
        self.pool, self.eval_pool = cfg.make_pool(train=True), for_evaluation(cfg).make_pool(train=False)
        self.seconds: dict[str, float] = {}
        self.saved_at, self.asked_to_stop = time.monotonic(), False

        self.reference = model.twin(agent, cfg) if cfg.reference_weight else None  # it stays the warm start
        self.teacher = Teacher(agent, run.finished("checkpoints"), cfg) if cfg.has_teacher else None

        self.state = {f"agent.{name}": p for name, p in agent.trainable().items()} | self.learner.state()
        self.state |= self.teacher.state() if self.teacher else {}
        self.dagger = run.restore(self.state, agent)  # the target thoughts of all iterations
        self.depth = distill.Depth.restored(run.metrics)

    def iterate(self, iteration: int) -> dict[str, Any]:
        """One iteration of the method. Returns its metrics."""
        cfg, agent, teacher = self.cfg, self.agent, self.teacher

        with self.timed("rollout"), self.serving(agent) as sampler:
            cap = self.depth.cap(cfg, iteration, self.pool.rules.max_turns)  # only a distillation has a lower one
            played = rollout.rollout(sampler, agent.chat, self.pool, cfg, iteration, cap)
            episodes = rollout.redraw_flat_groups(played, sampler, agent.chat, self.pool, cfg, iteration)

        self.stop_if_asked()
        with self.timed("score"):
            line: dict[str, Any] = {"logprob_gap": review(agent, self.learner.value_head, episodes, cfg)}

        with self.timed("guidance"):
            lesson = guidance.Lesson() if cfg.guides_by_loss else None
            targets, guided = self.guide(episodes, iteration, lesson)
            self.dagger += targets
            line |= guided

        self.stop_if_asked()  # the last chance: from here to the iteration's end, the state is in flux
        with self.timed("update"):
            rate = ppo.rate(cfg, iteration)
            if teacher and cfg.algo == "opd":  # the teacher scores inside the update, and its KL steers the depth
                distill.weigh_turns(episodes, distill.blend(cfg, iteration))
                with teacher.at_work() as policy:
                    line |= ppo.update(self.learner, policy, episodes, self.dagger, cfg, rate)
                self.depth = self.depth.after(episodes, cfg, iteration)
                line |= distill.summarise(episodes, self.depth) | {"cap": cap}
            else:
                line |= ppo.update(self.learner, self.reference, episodes, self.dagger, cfg, rate, lesson)

        with self.timed("merge"):
            saved = self.run.checkpoint(agent)
            if teacher:
                teacher.absorb(agent, saved)

        with self.timed("save"):
            self.run.keep_targets(agent, targets)
            self.run.keep_samples(iteration, logs.samples(episodes, agent.chat))

        return rollout.summarise(played) | line

    def guide(
        self, episodes: list[Episode], iteration: int, lesson: guidance.Lesson | None = None
    ) -> tuple[list[Row], dict[str, Any]]:
        """Fill in K on each turn and any lesson, or make target thoughts. Returns the new targets, and metrics."""
        cfg, chat, kl = self.cfg, self.agent.chat, None
        counts: dict[str, Any] = {}
        targets: list[Row] = []
        if self.teacher and cfg.guidance == "kl":
            with self.teacher.at_work() as policy:
                kl = guidance.kl_guidance(self.agent, policy, episodes, cfg, lesson)
        elif self.teacher and cfg.guidance == "sft":
            with self.teacher.at_work() as policy, self.serving(policy) as sampler:
                targets = guidance.sft_guidance(sampler, chat, self.pool.rules, episodes, cfg, iteration)
                counts = {"teacher_serving_error": sampler.error}
        elif cfg.guidance == "corrector":
            targets, counts = guidance.corrector_guidance(self.endpoint, self.pool, chat, episodes, cfg)
        return targets, {"teacher_kl": kl, "targets": len(targets), **counts}

    @contextlib.contextmanager
    def serving(self, policy: Policy) -> Iterator[Sampler]:
        """The run's sampler or, for a teacher of another architecture, transformers."""
        sampler = self.sampler if samplers.can_share(self.agent, policy) else samplers.Transformers(policy, self.cfg)
        with sampler.serving(policy):
            yield sampler

    def evaluate(self, policy: Policy) -> dict[str, Any]:
        """Play by the evaluation rules: on the same seeds every time, which training never uses."""
        cfg = for_evaluation(self.cfg)
        with self.timed("evaluate"), self.serving(policy) as sampler:
            episodes = rollout.rollout(sampler, policy.chat, self.eval_pool, cfg, "evaluation")
        return rollout.summarise(episodes) | ({"teacher_serving_error": sampler.error} if sampler.error else {})

    def evaluations(self, played: dict[str, Any]) -> dict[str, Any]:
        """The metrics of the agent's evaluation, and the teacher's success. It plays only if it has changed."""
        line = {f"eval_{name}": played[name] for name in EVALUATED}
        if self.teacher and self.teacher.success is None:
            with self.teacher.at_work() as policy:
                taught = self.evaluate(policy)
            self.teacher.success = taught["success"]
            line |= {name: taught[name] for name in taught.keys() & {"teacher_serving_error"}}
        return line | ({"teacher_success": self.teacher.success} if self.teacher else {})

    def first_line(self) -> dict[str, Any]:
        """Iteration 0: how the warm start plays. It is also the first teacher, unless that comes from outside."""
        line: dict[str, Any] = dict.fromkeys(["success", "return", "turns", "teacher_kl", "logprob_gap"])
        if self.cfg.eval_episodes:
            line |= self.evaluate(self.agent)
            if self.teacher and not self.teacher.outside:
                self.teacher.success = line["success"]
            line |= self.evaluations(line)
        return line

    @contextlib.contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if parallel.GPU:
            torch.cuda.synchronize()
        self.seconds[stage] = self.seconds.get(stage, 0.0) + time.perf_counter() - start

    def save(self) -> None:
        """Write the agent and the state, unless they are on disk already."""
        if self.run.saved < self.agent.version:
            with self.timed("save"):
                self.agent.save(self.run.folder / "agent")
                self.run.save(self.state, self.agent)
            self.saved_at = time.monotonic()

    @contextlib.contextmanager
    def deferring_stops(self) -> Iterator[None]:
        """Make Ctrl-C, SIGTERM and SIGUSR1 wait for `stop_if_asked`. A second Ctrl-C does not wait."""

        def note(number: int, frame: object) -> None:
            if self.asked_to_stop and number == signal.SIGINT:
                raise KeyboardInterrupt
            if not self.asked_to_stop and parallel.RANK == 0:  # print is not safe in a signal's handler
                os.write(2, b"\nsaving and stopping after the stage in hand\n")
            self.asked_to_stop = True

        with contextlib.ExitStack() as stack:
            for number in parallel.STOPS:
                stack.callback(signal.signal, number, signal.signal(number, note))
            yield

    def stop_if_asked(self) -> None:
        """If any rank has had a signal, save the last finished iteration and stop them all."""
        if parallel.anyone(self.asked_to_stop):
            self.save()
            self.run.drop_old_states()
            self.sampler.close()
            raise KeyboardInterrupt

    def finish(self, iteration: int, line: dict[str, Any]) -> dict[str, Any]:
        """Commit an iteration, with its state if a save is due, and tell the user."""
        due = parallel.anyone(time.monotonic() - self.saved_at >= 60 * self.cfg.save_minutes)
        if due or iteration in (1, self.cfg.iterations):  # if saving fails, it fails early
            self.save()
        line, self.seconds = {"iteration": iteration, **line, "seconds": self.seconds}, {}
        self.run.finish(line)
        for policy in filter(None, (self.agent, self.reference, self.teacher.policy if self.teacher else None)):
            policy.features.clear()
        say(logs.status(self.run.metrics, self.cfg))
        for warning in logs.warnings(self.run.metrics, self.cfg, GAP_LIMIT[self.agent.dtype]):
            say(f"warning: {warning}")
        return line


def check(cfg: Config) -> None:
    """Refuse what can be refused before the warm start, and warn of what would mislead."""
    if cfg.temperature == 0:
        raise UserError("--temperature 0 is greedy, and training needs to sample; see --eval-temperature")
    cfg.check_groups()
    task, _ = cfg.make_env(train=True), for_evaluation(cfg).make_env(train=False)
    has_splits = "split" in inspect.signature(type(task)).parameters
    if cfg.data and cfg.eval_episodes and not (cfg.eval_data or has_splits):
        say("warning: evaluation plays the problems that training does; hold some out with --eval-data")
    if cfg.algo == "opd" and cfg.guidance == "none" and not cfg.outside_teacher:
        say(f"warning: a {cfg.teacher} teacher starts as the student, so there is only rounding noise to learn")


def train(cfg: Config, given: Iterable[str] = ()) -> dict[str, Any]:
    check(cfg)
    make_sampler, endpoint = samplers.choose(cfg, cfg.lora_rank > 0), corrector.connect(cfg)
    with runs.claim(cfg, given) as run, contextlib.closing(logs.Dashboards(cfg)) as dashboards:
        say(f"{cfg.task} with {cfg.model} on {parallel.WORLD} x {parallel.DEVICE.type}, in {run.folder}")
        start = time.perf_counter()
        if not run.base.is_dir():
            disk.check_room(cfg)
            if cfg.from_:
                origin.link_warm_start(Path(cfg.from_), run.base)
            else:
                sft.warm_start(cfg, run.base)
        warm_start = time.perf_counter() - start

        trainer = Trainer(run, make_sampler, endpoint, cfg)
        trainer.agent.save(run.folder / "agent")
        if run.iteration < 0:
            trainer.seconds["sft"] = warm_start
            dashboards.write(trainer.finish(0, trainer.first_line()))
        else:
            say(f"going on after iteration {run.iteration}")
        with trainer.deferring_stops():
            for iteration in range(run.iteration + 1, cfg.iterations + 1):
                trainer.stop_if_asked()
                line = trainer.iterate(iteration)
                if cfg.eval_episodes and (iteration % cfg.eval_every == 0 or iteration == cfg.iterations):
                    line |= trainer.evaluations(trainer.evaluate(trainer.agent))
                dashboards.write(trainer.finish(iteration, line))

        if trainer.teacher and not cfg.outside_teacher:
            with trainer.teacher.at_work() as policy:
                policy.save(run.folder / "teacher")
        trainer.sampler.close()
    best = report.best(run.metrics)
    if best:
        say(f"the best evaluation was {best['best_eval_success']:.1%}, at iteration {best['best_iteration']}")
    return {"sampler": trainer.sampler.name, "out": cfg.out, **run.metrics[-1], **best}


def main(given: dict[str, Any]) -> dict[str, Any]:
    cfg = runs.settings(given)
    if cfg.algo == "opd" and not ("teacher" in given or cfg.outside_teacher):
        raise UserError("--algo opd needs --teacher: a stronger model with the same tokenizer")
    return train(cfg, given)


if __name__ == "__main__":
    parallel.launch("train", main)
