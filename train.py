"""GTR-Turbo: a warm start, then PPO whose thoughts are guided by a merge of the run's own checkpoints.

In:   a task, and a model to start from. That is Qwen2.5-VL-7B with LoRA if there is a GPU, and otherwise nano.
Out:  a run's folder, with the trained agent, its teacher, and metrics. The same command goes on from its last save.

    python train.py --task points24
    torchrun --nproc_per_node=8 train.py --task points24
    python train.py --task vstar                                          multi-turn GRPO, as in ViGoRL
    python train.py --task search --data FILE --algo opd --teacher M      on-policy distillation, as in TurnOPD

docs/hacking.md is a guide to the code, and docs/method.md lists where it departs from the paper.
"""

import cli

if __name__ == "__main__":
    cli.flags("train", __doc__)
    cli.say("loading torch and transformers")

import contextlib
import dataclasses
import inspect
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

import config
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
import settings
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


class Trainer:
    """Everything that lives from one iteration to the next. Start reading at `iterate`."""

    def __init__(
        self, run: runs.Run, make_sampler: type[Sampler], endpoint: corrector.Endpoint | None, cfg: Config
    ) -> None:
        self.run, self.endpoint, self.cfg = run, endpoint, cfg
        self.agent = agent = model.load_trainable(run.base, cfg)
        self.sampler = make_sampler(agent, cfg)
        self.learner = ppo.Learner(agent, cfg)
        self.pool = cfg.make_pool(train=True)  # the envs
        self.eval_pool = for_evaluation(cfg).make_pool(train=False)
        self.seconds: dict[str, float] = {}  # of the iteration in hand, by stage
        self.saved_at, self.stop = time.monotonic(), parallel.StopRequest()

        # Both start as copies of the warm start, so they are made before the agent is restored.
        self.reference = model.twin(agent, cfg) if cfg.reference_weight else None  # GRPO's; it never changes
        self.teacher = Teacher(agent, run.finished("checkpoints"), cfg) if cfg.has_teacher else None

        # The tensors that a save writes, and that a resumed run fills in.
        self.state = {f"agent.{name}": p for name, p in agent.trainable().items()} | self.learner.state()
        self.state |= self.teacher.state() if self.teacher else {}
        self.dagger = run.restore(self.state, agent)  # the target thoughts of all iterations
        self.depth = distill.Depth.restored(run.metrics)  # TurnOPD's limit on the turns of an episode

    def iterate(self, iteration: int) -> dict[str, Any]:
        """Run one iteration of the method, and return its metrics."""
        cfg, agent = self.cfg, self.agent

        # 1. Play episodes.
        with self.timed("rollout"), self.serving(agent) as sampler:
            cap = self.depth.cap(cfg, iteration, self.pool.rules.max_turns)
            episodes = rollout.rollout(sampler, agent.chat, self.pool, cfg, iteration, cap)
        self.stop_if_asked()

        # 2. The agent reads its own replies, for PPO's old log-probs and values.
        with self.timed("score"):
            gap = review(agent, self.learner.value_head, episodes, cfg)

        # 3. The teacher scores each thought, or writes its own as a target.
        with self.timed("guidance"):
            targets, guided = self.guide(episodes, iteration)
            self.dagger += targets
        self.stop_if_asked()  # the last chance: from here to the iteration's end, the state is in flux

        # 4. Update the agent.
        with self.timed("update"):
            updated = self.update(episodes, iteration, cap)

        # 5. Merge the new checkpoint into the teacher.
        with self.timed("merge"):
            saved = self.run.checkpoint(agent)
            if self.teacher:
                self.teacher.absorb(agent, saved)

        with self.timed("save"):
            self.run.keep_targets(agent, targets)
            self.run.keep_samples(iteration, logs.samples(episodes, agent.chat))
        return rollout.summarise(episodes) | {"logprob_gap": gap} | guided | updated

    def guide(self, episodes: list[Episode], iteration: int) -> tuple[list[Row], dict[str, Any]]:
        """Guide the episodes with this run's teacher, sampler and envs. Returns new target thoughts, and metrics."""
        with self.teaching() if self.cfg.guided_by_teacher else contextlib.nullcontext() as teacher:
            tools: dict[str, Any] = {"serving": self.serving, "pool": lambda: self.pool, "endpoint": self.endpoint}
            return guidance.guide(self.agent, teacher, episodes, self.cfg, **tools, stream=iteration)

    def update(self, episodes: list[Episode], iteration: int, cap: int) -> dict[str, Any]:
        """Take the iteration's optimiser steps. A distillation needs its teacher during them."""
        cfg, learner = self.cfg, self.learner
        if not cfg.distils:
            return ppo.update(learner, self.reference, episodes, self.dagger, cfg, ppo.rate(cfg, iteration))
        with self.teaching() as teacher:
            self.depth, metrics = distill.update(learner, teacher, episodes, self.dagger, self.depth, cfg, iteration)
        return metrics | {"cap": cap}

    @contextlib.contextmanager
    def teaching(self) -> Iterator[Policy]:
        """Get the teacher ready, and lend it to the block. Under LoRA, this is when the adapters are merged."""
        assert self.teacher
        with contextlib.ExitStack() as stack:
            with self.timed("merge"):
                policy = stack.enter_context(self.teacher.at_work())
            yield policy

    @contextlib.contextmanager
    def serving(self, policy: Policy) -> Iterator[Sampler]:
        """Load a policy into the run's sampler. One that the sampler cannot hold is sampled with transformers."""
        sampler = self.sampler if samplers.can_share(self.agent, policy) else samplers.Transformers(policy, self.cfg)
        with sampler.serving(policy):
            yield sampler

    # Evaluation

    def evaluate(self, policy: Policy) -> dict[str, Any]:
        """Play by the evaluation rules: on the same seeds every time, which training never uses."""
        cfg = for_evaluation(self.cfg)
        with self.timed("evaluate"), self.serving(policy) as sampler:
            episodes = rollout.rollout(sampler, policy.chat, self.eval_pool, cfg, "evaluation")
        return rollout.summarise(episodes) | ({"teacher_serving_error": sampler.error} if sampler.error else {})

    def evaluations(self, played: dict[str, Any]) -> dict[str, Any]:
        """Name the agent's evaluation as metrics, and add the teacher's. The teacher plays only if it has changed."""
        line = {f"eval_{name}": played[name] for name in EVALUATED}
        if not self.teacher:
            return line
        if self.teacher.success is None:
            with self.teaching() as policy:
                taught = self.evaluate(policy)
            self.teacher.success = taught["success"]
            if "teacher_serving_error" in taught:
                line["teacher_serving_error"] = taught["teacher_serving_error"]
        return line | {"teacher_success": self.teacher.success}

    def first_line(self) -> dict[str, Any]:
        """Evaluate the warm start, as iteration 0. It is also the first teacher, unless that comes from outside."""
        line: dict[str, Any] = dict.fromkeys(["success", "return", "turns", "teacher_kl", "logprob_gap"])
        if self.cfg.eval_episodes:
            line |= self.evaluate(self.agent)
            if self.teacher and not self.teacher.outside:
                self.teacher.success = line["success"]
            line |= self.evaluations(line)
        return line

    # Keeping time, saving and stopping

    @contextlib.contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        """Add the block's time to a stage, less what any stage inside the block takes."""
        start, counted = time.perf_counter(), sum(self.seconds.values())
        yield
        if parallel.GPU:
            torch.cuda.synchronize()
        inside = sum(self.seconds.values()) - counted
        self.seconds[stage] = self.seconds.get(stage, 0.0) + time.perf_counter() - start - inside

    def save(self) -> None:
        """Write the agent and the state, unless they are on disk already."""
        if self.run.saved < self.agent.version:
            with self.timed("save"):
                self.agent.save(self.run.folder / "agent")
                self.run.save(self.state, self.agent)
            self.saved_at = time.monotonic()

    def stop_if_asked(self) -> None:
        """If any rank has had a signal, save the last finished iteration and stop them all."""
        if parallel.anyone(self.stop.asked):
            self.save()
            self.run.drop_old_states()
            self.sampler.close()
            raise KeyboardInterrupt

    def finish(self, iteration: int, line: dict[str, Any]) -> dict[str, Any]:
        """Commit an iteration, with its state if a save is due, and tell the user."""
        due = parallel.anyone(time.monotonic() - self.saved_at >= 60 * self.cfg.save_minutes)
        if due or iteration in (1, self.cfg.iterations):  # if saving fails, it fails early
            self.save()
        line = {"iteration": iteration, **line, "seconds": self.seconds}
        line["warnings"] = list(logs.warnings([*self.run.metrics, line], self.cfg, GAP_LIMIT[self.agent.dtype]))
        self.seconds = {}
        self.run.finish(line)

        for policy in filter(None, (self.agent, self.reference, self.teacher.policy if self.teacher else None)):
            policy.features.clear()  # the next iteration has other pictures

        say(logs.status(self.run.metrics, self.cfg))
        for warning in line["warnings"]:
            say(f"warning: {warning}")
        return line


def for_evaluation(cfg: Config) -> Config:
    """The settings of an evaluation: its own problems, number of episodes and temperature."""
    problems: dict[str, Any] = {"data": cfg.eval_data or cfg.data, "split": cfg.eval_split}
    problems["seed"] = cfg.seed if cfg.eval_seed < 0 else cfg.eval_seed
    return dataclasses.replace(cfg, episodes=cfg.eval_episodes, temperature=cfg.eval_temperature, **problems)


def check(cfg: Config) -> None:
    """Refuse what can be refused before the warm start, and warn of what would mislead."""
    if cfg.temperature == 0:
        raise UserError("--temperature 0 is greedy, and training needs to sample; see --eval-temperature")
    cfg.check_groups()
    task, tested = cfg.make_env(train=True), for_evaluation(cfg).make_env(train=False)
    has_splits = "split" in inspect.signature(type(task)).parameters
    same_split = not has_splits or getattr(task, "split", "train") == getattr(tested, "split", "test")
    if cfg.data and cfg.eval_episodes and same_split and not cfg.eval_data:
        say("warning: evaluation plays the problems that training does; hold some out with --eval-data")
    if cfg.distils and cfg.guidance == "none" and not cfg.outside_teacher:
        say(f"warning: a {cfg.teacher} teacher starts as the student, so there is only rounding noise to learn")


def train(cfg: Config, given: Iterable[str] = ()) -> dict[str, Any]:
    """Run the whole method in cfg.out, or go on with the run that is there. `given` names the flags of the command."""
    check(cfg)
    make_sampler, endpoint = samplers.choose(cfg, cfg.lora_rank > 0), corrector.connect(cfg)
    with runs.claim(cfg, given) as run, contextlib.closing(logs.Dashboards(cfg)) as dashboards:
        say(f"{cfg.task} with {cfg.model} on {parallel.WORLD} x {parallel.DEVICE.type}, in {run.folder}")

        # The warm start. Its result, the base, is the first agent and the first teacher.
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

        # The loop.
        with trainer.stop.listening():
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
    *_, last = layers = settings.layers("train", given, parallel.GPU)
    cfg = config.combine(layers)
    if last.source == settings.KEPT and last.values:
        say("keeping the run's own " + ", ".join(f"{config.dashed(name)} {x}" for name, x in last.values.items()))
    if cfg.distils and not ("teacher" in given or cfg.outside_teacher):
        raise UserError("--algo opd needs --teacher: a stronger model with the same tokenizer")
    return train(cfg, given)


if __name__ == "__main__":
    parallel.launch("train", main)
