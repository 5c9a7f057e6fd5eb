"""GTR-Turbo: a warm start, then PPO whose thoughts a merge of the run's own checkpoints guides.

In:   a task, and a model: Qwen2.5-VL-7B with LoRA if there is a GPU, and otherwise the tiny `nano`.
Out:  a run's folder, with the agent, its teacher and metrics. The same command resumes the run.

    python train.py --task points24
    torchrun --nproc_per_node=8 train.py --task points24
    python train.py --task vstar                                      # multi-turn GRPO, as in ViGoRL
    python train.py --task search --data FILE --algo opd --teacher M  # distillation, as in TurnOPD

Start reading at `Trainer.iterate`. docs/method.md lists where we depart from the paper.
"""

from gtr_turbo import cli
from gtr_turbo.cli import say

if __name__ == "__main__":
    cli.flags("train", __doc__)
    say("loading torch and transformers")

import dataclasses
import gc
from pathlib import Path
from typing import Any

import guidance
import merge
import ppo
import rollout
import sft
from envs import UserError
from gtr_turbo import (
    corrector,
    diagnostics,
    load,
    metrics,
    parallel,
    problems,
    runs,
    samplers,
    settings,
    turnopd,
    weights,
)
from gtr_turbo.config import Config
from gtr_turbo.learner import Learner, lr_scale
from gtr_turbo.policy import Policy
from gtr_turbo.records import Episode
from gtr_turbo.score import GAP_LIMIT, logprob_gap, score_rollouts

Metrics = dict[str, Any]
EVALUATED = ["success", "return", "checks", "scores", "by_kind", "scores_by_kind", "ends"]


class Trainer:
    """Everything that lives from one iteration to the next."""

    def __init__(self, run: runs.Run) -> None:
        self.run, self.cfg = run, (cfg := run.cfg)
        self.stop = parallel.StopRequest()
        make_sampler = samplers.choose(cfg, cfg.lora_rank > 0)
        self.endpoint = corrector.connect(cfg)
        say(f"{cfg.task} with {cfg.model} on {parallel.WORLD} x {parallel.DEVICE.type}, in {cfg.out}")

        # The warm start makes the base, which is the first agent and the first teacher.
        self.warm_start = make_base(run) if parallel.any_rank(not run.base.is_dir()) else {}
        self.agent = agent = load.trainable(run.base, cfg)
        self.sampler = make_sampler(agent, cfg)
        self.learner = Learner(agent, cfg)
        self.pool = cfg.make_pool(train=True)  # the envs
        self.eval_pool = cfg.make_pool(train=False)

        # The frozen models start as copies of the base, so they come before the agent is restored.
        if cfg.reference_weight:
            self.learner.reference = load.frozen_copy(agent, cfg)
        self.history = None  # of checkpoints, whose merge is the teacher. A fixed teacher ignores them
        if cfg.has_teacher:
            teacher = load.teacher(agent, cfg) if cfg.outside_teacher else load.frozen_copy(agent, cfg)
            self.learner.teacher = teacher
            self.history = merge.start_history(agent, teacher, run.paths("checkpoints"), cfg)
            self.history.free()
        self.teacher_success: dict[int, float] = {}  # by the teacher's version

        # The tensors that a save writes, and that resuming fills in.
        self.state: dict[str, Any] = {f"agent.{name}": p for name, p in agent.trainable().items()}
        self.state |= self.learner.state() | (self.history.state() if self.history else {})
        if run.iteration > 0:
            weights.restore(self.state, run.path("state", run.iteration))
            agent.version = run.iteration
        self.targets = run.load_targets(agent)  # the target thoughts of all iterations, as in DAgger
        self.depth = turnopd.Depth.restored(run.metrics)  # TurnOPD's limit on an episode's turns

    def iterate(self, iteration: int) -> Metrics:
        """Run one iteration of the method, and return its metrics."""
        cfg, run, agent, history = self.cfg, self.run, self.agent, self.history
        for policy in filter(None, [agent, self.learner.teacher, self.learner.reference]):
            policy.features.clear()  # of the last iteration's pictures

        # 1. The agent plays episodes.
        with run.timed("rollout"):
            cap = self.depth.cap(cfg, iteration, self.pool.rules.max_turns)
            episodes = self.play(cfg, iteration, cap)
        self.stop_if_asked()

        # 2. It reads its own replies, for PPO's old log-probs and values.
        with run.timed("score"):
            if not cfg.scores_in_update:
                score_rollouts(agent, self.learner.value_head, episodes, cfg)

        # 3. The teacher is the merge of all checkpoints so far.
        with run.timed("merge"):
            teacher = history.merged() if history else None

        # 4. It scores each thought, or writes its own as a target.
        with run.timed("guidance"):
            guides = guidance.Guides(teacher, self.sampler, self.pool, self.endpoint)
            guided, targets = guidance.guide(agent, guides, episodes, cfg, iteration)
            self.targets += targets
            if history and not cfg.distils:  # only distillation runs the teacher in the update
                history.free()
        self.stop_if_asked()  # the last chance: from here on, the state is in flux

        # 5. The agent learns.
        with run.timed("update"):
            if cfg.distils:
                updated = self.distil(episodes, iteration) | {"cap": cap}
            else:
                updated = ppo.update(self.learner, episodes, self.targets, cfg, lr_scale(cfg, iteration))

        # 6. The new checkpoint joins the history.
        with run.timed("merge"):
            checkpoint = run.save_checkpoint(agent)
            if history:
                history.free()
                history.add(agent, checkpoint)

        with run.timed("save"):
            run.save_episodes(agent, episodes, targets)
        return metrics.summarise(episodes) | {"logprob_gap": logprob_gap(episodes)} | guided | updated

    def play(self, cfg: Config, iteration: int, cap: int) -> list[Episode]:
        """An iteration's episodes, of at most `cap` turns."""
        episodes = problems.for_training(self.pool.rules, cfg, iteration)
        with self.sampler.serving(self.agent) as sampler:
            return rollout.rollout(sampler, self.agent.chat, self.pool, episodes, cfg, cap)

    def distil(self, episodes: list[Episode], iteration: int) -> Metrics:
        """TurnOPD's update: weigh the turns, follow the teacher, and let the KL steer the depth."""
        cfg = self.cfg
        turnopd.weigh_turns(episodes, turnopd.blend(cfg, iteration))
        updated = ppo.update(self.learner, episodes, self.targets, cfg, lr_scale(cfg, iteration))
        self.depth = self.depth.after(episodes, cfg, iteration)
        return updated | turnopd.summarise(episodes, self.depth)

    def evaluate(self, policy: Policy) -> Metrics:
        """Play by the evaluation rules, on the same seeds every time, which training never uses."""
        cfg = dataclasses.replace(self.cfg, **self.cfg.evaluation())
        episodes = problems.for_evaluation(self.eval_pool.rules, cfg)
        with self.run.timed("evaluate"), self.sampler.serving(policy) as sampler:
            episodes = rollout.rollout(sampler, policy.chat, self.eval_pool, episodes, cfg)
        if policy is self.agent:
            self.run.save_evaluation(policy, episodes)
        return metrics.summarise(episodes)

    def evaluate_teacher(self, history: merge.History) -> Metrics:
        """The teacher's success. It plays only if it has changed."""
        line, version = {}, history.teacher.version
        if version not in self.teacher_success:
            with self.run.timed("merge"):
                teacher = history.merged()
            self.teacher_success[version] = self.evaluate(teacher)["success"]
            history.free()
            line = {"teacher_serving_error": self.sampler.error} if self.sampler.error else {}
        return line | {"teacher_success": self.teacher_success[version]}

    def step(self, iteration: int) -> None:
        """Iterate, evaluate and save as they are due, and log. Iteration 0 only evaluates the base."""
        cfg, run = self.cfg, self.run
        line: Metrics = dict.fromkeys(["success", "return", "turns", "teacher_kl", "logprob_gap"])
        if iteration > 0:
            line = self.iterate(iteration)

        if cfg.eval_episodes and (iteration % cfg.eval_every == 0 or iteration == cfg.iterations):
            played = self.evaluate(self.agent)
            if iteration == 0:
                line |= played
            line |= {f"eval_{name}": played[name] for name in EVALUATED}
            if self.history:
                if iteration == 0 and not cfg.outside_teacher:  # the teacher is still the agent
                    self.teacher_success[self.history.teacher.version] = played["success"]
                line |= self.evaluate_teacher(self.history)

        if run.save_is_due(iteration):
            run.save_state(self.agent, self.state)
        run.finish(line, GAP_LIMIT[self.agent.dtype])

    def stop_if_asked(self) -> None:
        """If any rank has had a signal, save the last finished iteration and stop them all."""
        if parallel.any_rank(self.stop.asked):
            self.run.save_state(self.agent, self.state)
            self.run.drop_old_states()
            self.sampler.close()
            raise KeyboardInterrupt


def make_base(run: runs.Run) -> Metrics:
    """Run the warm start, or link that of --from."""
    with run.timed("sft"):
        if not run.cfg.from_:
            summary = sft.warm_start(run.cfg, run.base)
            gc.collect()  # its model refers to itself, and would stay on the GPU
            return summary
        with runs.output(run.cfg, run.base) as folder:
            if folder:
                weights.link(Path(run.cfg.from_, "base"), folder)
        return {}


def train(cfg: Config, flags: dict[str, Any]) -> Metrics:
    """Run the whole method in cfg.out, or resume the run that is there."""
    with runs.claim(cfg, flags) as run:
        trainer = Trainer(run)
        run.save_model(trainer.agent, run.folder / "agent")
        if run.iteration >= 0:
            say(f"resuming after iteration {run.iteration}")

        with trainer.stop.listening():
            for iteration in range(run.iteration + 1, cfg.iterations + 1):
                trainer.stop_if_asked()
                trainer.step(iteration)

        if trainer.history and not cfg.outside_teacher:
            run.save_model(trainer.history.merged(), run.folder / "teacher")
        trainer.sampler.close()

    if best := run.best():
        success, iteration = best["best_eval_success"], best["best_iteration"]
        say(f"of the models that the run kept, the best is iteration {iteration}'s, with {success:.1%}")
    return {"sampler": trainer.sampler.name, "out": cfg.out, **run.metrics[-1], **best}


def main(flags: dict[str, Any]) -> Metrics:
    cfg = settings.resolve("train", flags, parallel.GPU)
    kept = settings.kept(flags, parallel.GPU)
    if kept and not cfg.from_:
        say(f"keeping the run's own {', '.join(kept)}")
    if cfg.distils and not cfg.outside_teacher:
        if "teacher" not in flags:
            raise UserError("--algo opd needs --teacher: a stronger model with the same tokenizer")
        if cfg.guidance == "none":
            say(f"warning: a {cfg.teacher} teacher starts as the student, so it has nothing to teach")
    problems.announce(cfg.make_env(train=True), cfg, trains=True, evaluates=cfg.eval_episodes > 0)
    return diagnostics.preflight(cfg, Trainer) if cfg.preflight else train(cfg, flags)


if __name__ == "__main__":
    parallel.launch("train", main)
