"""GTR-Turbo: a warm start, then PPO whose thoughts are guided by a merge of the run's own checkpoints.

In:   a task, and a model to start from. That is Qwen2.5-VL-7B with LoRA if there is a GPU, and otherwise nano.
Out:  a run's folder, with the trained agent, its teacher, and metrics. The same command goes on from its last save.

    python train.py --task points24
    torchrun --nproc_per_node=8 train.py --task points24
    python train.py --task vstar                                          multi-turn GRPO, as in ViGoRL
    python train.py --task search --data FILE --algo opd --teacher M      on-policy distillation, as in TurnOPD

docs/hacking.md is a guide to the code, and docs/method.md lists where it departs from the paper.
"""

from gtr_turbo import cli
from gtr_turbo.console import say

if __name__ == "__main__":
    cli.flags("train", __doc__)
    say("loading torch and transformers")

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import guidance
import merge
import ppo
import rollout
import sft
from envs import UserError
from gtr_turbo import corrector, deals, holdout, load, metrics, parallel, preflight, runs, samplers, settings, turnopd
from gtr_turbo.config import Config
from gtr_turbo.learner import Learner, lr_scale
from gtr_turbo.policy import Policy
from gtr_turbo.records import Episode, Row
from gtr_turbo.score import score_rollouts

Metrics = dict[str, Any]
EVALUATED = ["success", "return", "checks", "scores", "by_kind", "scores_by_kind", "ends"]


class Teacher:
    """A frozen policy that guides the agent: the merge of its checkpoints, its warm start, or a model from outside."""

    def __init__(self, agent: Policy, run: runs.Run, cfg: Config) -> None:
        """The agent must still have the warm start's weights."""
        self.agent, self.run, self.outside = agent, run, cfg.outside_teacher
        self.success: float | None = None  # in evaluation, if it has played since it last changed
        if self.outside:
            self.policy = load.teacher(agent, cfg)
            self.policy.offload()
        else:
            self.policy = load.frozen_copy(agent, cfg)

        self.history = merge.start_history(agent, self.policy, run.finished("checkpoints"), cfg)

    def absorb(self, checkpoint: Path) -> None:
        self.history.add(self.agent, checkpoint)
        if self.policy.version:
            self.success = None

    @contextlib.contextmanager
    def ready(self) -> Iterator[Policy]:
        with self.run.timed("merge"):
            teacher = self.history.merged()
        yield teacher
        self.history.free()


class Trainer:
    """Everything that lives from one iteration to the next. Start reading at `iterate`."""

    teacher: Teacher  # only where cfg.has_teacher

    def __init__(
        self, run: runs.Run, make_sampler: type[samplers.Sampler], endpoint: corrector.Endpoint | None, cfg: Config
    ) -> None:
        self.run, self.endpoint, self.cfg = run, endpoint, cfg
        self.agent = agent = load.trainable(run.base, cfg)
        self.sampler = make_sampler(agent, cfg)
        self.learner = Learner(agent, cfg)
        self.pool = cfg.make_pool(train=True)  # the envs
        self.eval_pool = cfg.make_pool(train=False)

        # These start as copies of the warm start, so they are made before the agent is restored.
        if cfg.reference_weight:
            self.learner.reference = load.frozen_copy(agent, cfg)
        if cfg.has_teacher:
            self.teacher = Teacher(agent, run, cfg)
            self.learner.teacher = self.teacher.policy

        # The tensors that a save writes, and that a resumed run fills in.
        state = {f"agent.{name}": param for name, param in agent.trainable().items()} | self.learner.state()
        if cfg.has_teacher:
            state |= self.teacher.history.state()
        self.targets = run.restore(state, agent)  # the target thoughts of all iterations, as in DAgger
        self.depth = turnopd.Depth.restored(run.metrics)  # TurnOPD's limit on the turns of an episode

    def iterate(self, iteration: int) -> Metrics:
        """Run one iteration of the method, and return its metrics."""
        cfg, agent, run = self.cfg, self.agent, self.run
        self.learner.forget_pictures()

        # 1. Play episodes.
        with run.timed("rollout"):
            cap = self.depth.cap(cfg, iteration, self.pool.rules.max_turns)
            episodes = self.play(cfg, iteration, cap)
        self.stop_if_asked()

        # 2. The agent reads its own replies, for PPO's old log-probs and values.
        with run.timed("score"):
            gap = score_rollouts(agent, self.learner.value_head, episodes, cfg)
        line = metrics.summarise(episodes) | {"logprob_gap": gap, "teacher_kl": None}

        # 3. The teacher scores each thought, or writes its own as a target.
        targets: list[Row] = []
        with run.timed("guidance"):
            if cfg.guidance == "kl":
                with self.teacher.ready() as teacher:
                    line["teacher_kl"] = guidance.kl_guidance(agent, teacher, episodes, cfg)
            elif cfg.guidance == "sft":
                with self.teacher.ready() as teacher, self.sampler.serving(teacher) as sampler:
                    targets = guidance.sft_guidance(sampler, agent.chat, self.pool.rules, episodes, cfg, iteration)
                    line["teacher_serving_error"] = sampler.error
            elif cfg.guidance == "corrector":
                targets, counts = guidance.corrector_guidance(self.endpoint, self.pool, agent.chat, episodes, cfg)
                line |= counts
        self.targets += targets
        self.stop_if_asked()  # the last chance: from here to the iteration's end, the state is in flux

        # 4. Update the agent.
        with run.timed("update"):
            if cfg.distils:
                line |= self.distil(episodes, iteration) | {"cap": cap}
            else:
                line |= ppo.update(self.learner, episodes, self.targets, cfg, lr_scale(cfg, iteration))

        # 5. The new checkpoint joins the teacher's history.
        with run.timed("merge"):
            checkpoint = run.checkpoint()
            if cfg.has_teacher:
                self.teacher.absorb(checkpoint)

        with run.timed("save"):
            run.keep(episodes, targets)
        return line | {"targets": len(targets)}

    def play(self, cfg: Config, iteration: int, cap: int) -> list[Episode]:
        """An iteration's episodes, of at most `cap` turns."""
        with self.sampler.serving(self.agent) as sampler:
            dealt = deals.for_training(self.pool.rules, cfg, iteration)
            return rollout.rollout(sampler, self.agent.chat, self.pool, dealt, cfg, cap)

    def distil(self, episodes: list[Episode], iteration: int) -> Metrics:
        """TurnOPD's update: weigh the turns, follow the teacher, and let the KL at each turn steer the depth."""
        cfg = self.cfg
        turnopd.weigh_turns(episodes, turnopd.blend(cfg, iteration))
        with self.teacher.ready():
            updated = ppo.update(self.learner, episodes, self.targets, cfg, lr_scale(cfg, iteration))
        self.depth = self.depth.after(episodes, cfg, iteration)
        return updated | turnopd.summarise(episodes, self.depth)

    # Evaluation

    def evaluate(self, policy: Policy) -> Metrics:
        """Play by the evaluation rules: on the same seeds every time, which training never uses."""
        cfg = for_evaluation(self.cfg)
        with self.run.timed("evaluate"), self.sampler.serving(policy) as sampler:
            dealt = deals.for_evaluation(self.eval_pool.rules, cfg, "evaluation")
            episodes = rollout.rollout(sampler, policy.chat, self.eval_pool, dealt, cfg)
        if policy is self.agent:
            self.run.keep_evaluation(episodes)
        return metrics.summarise(episodes) | ({"teacher_serving_error": sampler.error} if sampler.error else {})

    def evaluations(self, played: Metrics) -> Metrics:
        """Name the agent's evaluation as metrics, and add the teacher's. The teacher plays only if it has changed."""
        line = {f"eval_{name}": played[name] for name in EVALUATED}
        if not self.cfg.has_teacher:
            return line
        if self.teacher.success is None:
            with self.teacher.ready() as teacher:
                taught = self.evaluate(teacher)
            self.teacher.success = taught["success"]
            if "teacher_serving_error" in taught:
                line["teacher_serving_error"] = taught["teacher_serving_error"]
        return line | {"teacher_success": self.teacher.success}

    def first_line(self) -> Metrics:
        """Evaluate the warm start, as iteration 0. It is also the first teacher, unless that comes from outside."""
        line: Metrics = dict.fromkeys(["success", "return", "turns", "teacher_kl", "logprob_gap"])
        if self.cfg.eval_episodes:
            line |= self.evaluate(self.agent)
            if self.cfg.has_teacher and not self.cfg.outside_teacher:
                self.teacher.success = line["success"]
            line |= self.evaluations(line)
        return line

    def stop_if_asked(self) -> None:
        """If any rank has had a signal, save the last finished iteration and stop them all."""
        if parallel.any_rank(self.run.stop.asked):
            self.run.save()
            self.run.drop_old_states()
            self.sampler.close()
            raise KeyboardInterrupt


def for_evaluation(cfg: Config) -> Config:
    """The settings of an evaluation: its own seed, one try at each problem, and its own temperature."""
    return dataclasses.replace(
        cfg,
        seed=cfg.seed if cfg.eval_seed < 0 else cfg.eval_seed,
        episodes=cfg.eval_episodes,
        group_size=1,
        temperature=cfg.eval_temperature,
    )


def check(cfg: Config) -> None:
    """Refuse what can be refused before the warm start, and warn of what would mislead."""
    if cfg.temperature == 0:
        raise UserError("--temperature 0 is greedy, and training needs to sample; see --eval-temperature")
    holdout.announce(cfg.make_env(train=True), cfg, trains=True, evaluates=cfg.eval_episodes > 0)
    if cfg.distils and cfg.guidance == "none" and not cfg.outside_teacher:
        say(f"warning: a {cfg.teacher} teacher starts as the student, so there is only rounding noise to learn")


def start(run: runs.Run) -> tuple[Trainer, float]:
    """Make the warm start, unless the run has it. Returns the trainer, and the seconds of a warm-start step, if any."""
    cfg, a_step = run.cfg, 0.0
    make_sampler, endpoint = samplers.choose(cfg, cfg.lora_rank > 0), corrector.connect(cfg)
    say(f"{cfg.task} with {cfg.model} on {parallel.WORLD} x {parallel.DEVICE.type}, in {run.folder}")

    # The warm start's result, the base, is the first agent and the first teacher.
    if not run.base.is_dir():
        with run.timed("sft"):
            if cfg.from_:
                run.take_warm_start(Path(cfg.from_))
            else:
                a_step = sft.warm_start(cfg, run.base)["seconds_a_step"]
            holdout.record(cfg, run.base)
        parallel.release_memory()
    return Trainer(run, make_sampler, endpoint, cfg), a_step


def train(cfg: Config, given: Iterable[str] = ()) -> Metrics:
    """Run the whole method in cfg.out, or go on with the run that is there. `given` names the flags of the command."""
    check(cfg)
    if cfg.preflight:
        return preflight.check(cfg, start)

    with runs.claim(cfg, given) as run:
        trainer, _ = start(run)
        run.write(trainer.agent, run.folder / "agent")
        if run.iteration < 0:
            run.finish(0, trainer.first_line())
        else:
            say(f"going on after iteration {run.iteration}")

        # The loop.
        with run.stop.listening():
            for iteration in range(run.iteration + 1, cfg.iterations + 1):
                trainer.stop_if_asked()
                line = trainer.iterate(iteration)
                if cfg.eval_episodes and (iteration % cfg.eval_every == 0 or iteration == cfg.iterations):
                    line |= trainer.evaluations(trainer.evaluate(trainer.agent))
                run.finish(iteration, line)

        if cfg.has_teacher and not cfg.outside_teacher:
            with trainer.teacher.ready() as teacher:
                run.write(teacher, run.folder / "teacher")
        trainer.sampler.close()

    best = metrics.best(run.metrics)
    if best:
        say(f"the best evaluation was {best['best_eval_success']:.1%}, at iteration {best['best_iteration']}")
    return {"sampler": trainer.sampler.name, "out": cfg.out, **run.metrics[-1], **best}


def main(given: dict[str, Any]) -> Metrics:
    cfg = settings.resolve("train", given, parallel.GPU)
    kept = settings.kept(given, parallel.GPU)
    if kept:
        say(f"keeping the run's own {', '.join(kept)}")
    if cfg.distils and not ("teacher" in given or cfg.outside_teacher):
        raise UserError("--algo opd needs --teacher: a stronger model with the same tokenizer")
    return train(cfg, given)


if __name__ == "__main__":
    parallel.launch("train", main)
