"""Play many episodes at once, turn by turn. Alone, this is the evaluator.

In:   a task, and a model to play it.
Out:  its success, with a 95% interval, and a folder of the episodes, which guidance.py and ppo.py read.

    python rollout.py --task points24 --model runs/points24/agent --out runs/test --episodes 2000 --temperature 0
    python rollout.py --task points24 --model runs/points24/base --out runs/by-hand/played --train
"""

from gtr_turbo import cli

if __name__ == "__main__":
    cli.flags("rollout", __doc__)

import dataclasses
from collections.abc import Iterator
from typing import Any

from envs import Observation, Task, UserError
from envs.common import validation
from envs.common.pool import Fault, Pool, tolerate
from gtr_turbo import deals, folders, holdout, load, metrics, parallel, records, runs, samplers, settings, weights
from gtr_turbo.chat import Chat
from gtr_turbo.config import Config, seed_of
from gtr_turbo.console import progress, say
from gtr_turbo.decoding import Reply
from gtr_turbo.records import Episode, Row, mean
from gtr_turbo.samplers import Sampler
from gtr_turbo.score import Sampling


class Game:
    """An episode in progress. It keeps the record, and the env in its `slot` of the pool keeps the state."""

    prompt: Row  # what the agent answers next
    written: str  # the last observation in it, as text

    def __init__(self, episode: Episode, slot: int, task: Task, chat: Chat, cfg: Config, cap: int) -> None:
        self.episode, self.slot, self.task, self.chat, self.cfg = episode, slot, task, chat, cfg
        self.turns, self.cap = 0, cap  # how many it has had, and may have

    @property
    def over(self) -> bool:
        return bool(self.episode.end)

    @property
    def seed(self) -> int:
        """Of the next reply. It does not depend on which other episodes are played beside this one."""
        return seed_of(self.episode.seed, self.episode.index, self.turns)

    def show(self, observation: Observation) -> None:
        """Make an observation the next prompt. Ids are never cut, so one that leaves no room ends the episode."""
        episode, task = self.episode, self.task
        so_far = episode.rows[-1] if task.conversation and episode.rows else None
        try:
            self.prompt = self.chat.encode_prompt(task.system, observation, so_far)
            if not episode.rows:
                self.chat.check_room(self.prompt, self.cfg)
        except UserError as error:  # the model cannot read this problem, but may read the others
            return self.lose(str(error))
        system = "" if episode.rows else observation.system or task.system
        self.written = f"{system}\n\n{observation.written()}" if system else observation.written()
        if len(self.prompt.ids) + self.cfg.max_new_tokens > self.chat.context:
            episode.end = "overflow"

    def record(self, reply: Reply, text: str, played: validation.Played) -> None:
        """Write down a turn, and show what the env answered."""
        episode, (ids, logprobs) = self.episode, reply
        turn = self.prompt.reply(ids, prompt=self.written, text=text, sampled=logprobs)
        turn.cut = ids[-1] not in self.chat.stops
        turn.thought = self.chat.span(ids, text, played.thought)
        turn.action, turn.reward, turn.checks = played.action, played.reward, played.checks
        episode.rows = records.joined(episode.rows, self.prompt)
        episode.note(played.info)
        self.turns += 1

        if played.terminated:
            episode.end = "done"
            return
        self.show(played.observation)
        if (played.truncated or self.turns == self.cap) and episode.end != "error":
            self.cut_off()
        if episode.end == "overflow":
            episode.success = 0.0

    def cut_off(self) -> None:
        """End at a limit on turns. PPO takes the value of the unanswered prompt, if it fits, for the rest."""
        if self.episode.end != "overflow":
            self.episode.last = Row(self.prompt.ids, self.prompt.pictures)
            self.episode.last.reply([self.chat.stop])
        self.episode.end = "truncated"  # it had all its turns, so a lack of room for one more is no overflow

    def lose(self, cause: str) -> None:
        """An episode that cannot be played teaches nothing, and counts as a failure."""
        self.episode.rows, self.episode.end = [], "error"
        self.episode.note({"error": cause})


def begin(pool: Pool, games: list[Game]) -> None:
    """Reset the games' envs."""
    firsts = pool.run([(game.slot, validation.begin, (game.episode.seed, game.episode.options)) for game in games])
    for game, first in zip(games, firsts, strict=True):
        if isinstance(first, Fault):
            game.lose(first.message)
        else:
            observation, game.episode.info = first
            game.show(observation)


def play(sampler: Sampler, chat: Chat, pool: Pool, games: list[Game], cfg: Config) -> Iterator[Game]:
    """Play games to their ends, all at once. Yields each one as it ends."""
    at_once = 8 * (len(pool.workers) or 1)  # a photo is large until `show` has shrunk it to what the model sees
    for start in range(0, len(games), at_once):
        begin(pool, games[start : start + at_once])
    yield from (game for game in games if game.over)

    while live := [game for game in games if not game.over]:
        # All live games answer in one call to the sampler, and then their envs take a step.
        replies = sampler.generate([game.prompt for game in live], [game.seed for game in live], Sampling.of(cfg))
        texts = [chat.read(game.prompt, ids) for game, (ids, _) in zip(live, replies, strict=True)]
        steps = pool.run([(game.slot, validation.play, (text,)) for game, text in zip(live, texts, strict=True)])

        for game, reply, text, played in zip(live, replies, texts, steps, strict=True):
            if isinstance(played, Fault):
                game.lose(played.message)
            else:
                game.record(reply, text, played)
        yield from (game for game in live if game.over)


def rollout(sampler: Sampler, chat: Chat, pool: Pool, dealt: list[Episode], cfg: Config, cap: int = 0) -> list[Episode]:
    """Play the episodes that were dealt, shared out over the ranks. Every rank gets all of them back.

    A `cap` limits an episode's turns, in place of the task's own limit.
    """
    task = pool.rules
    mine = [e for e in dealt if e.group % parallel.WORLD == parallel.RANK]  # a group shares its prompt's cache
    for episode in mine:
        episode.version = sampler.version
        if task.points:  # its replies name pixels, so it must know which pictures the model sees unscaled
            episode.options = {"grid": chat.grid} | episode.options

    with progress("rollout", total=len(mine)) as bar:
        for start in range(0, len(mine), cfg.live_episodes):
            wave = mine[start : start + cfg.live_episodes]
            games = [Game(episode, slot, task, chat, cfg, cap or task.max_turns) for slot, episode in enumerate(wave)]
            for _ in play(sampler, chat, pool, games, cfg):
                bar.update()

    episodes = sorted(parallel.all_gather(mine), key=lambda episode: episode.index)
    if warning := tolerate([e.info["error"] for e in episodes if e.end == "error"], len(episodes), "episodes"):
        say(f"warning: {warning}")
    return episodes


def main(given: dict[str, Any]) -> dict[str, Any]:
    cfg = settings.resolve("rollout", given)
    folders.check_new(cfg.out)
    pool = cfg.make_pool(cfg.train)
    dealt = deals.for_script(pool.rules, cfg)
    if not cfg.train and "temperature" not in given and cfg.temperature != cfg.eval_temperature:
        differs = f"this samples at temperature {cfg.temperature:g}, but train.py evaluates at {cfg.eval_temperature:g}"
        say(f"warning: {differs}; to compare the two, give --temperature {cfg.eval_temperature:g}")

    policy = load.frozen(cfg.model, cfg)
    sampler = samplers.for_policy(policy, cfg)
    with sampler.serving(policy):
        episodes = rollout(sampler, policy.chat, pool, dealt, cfg)
    with weights.atomic(cfg.out, new=True) as folder:
        header = {"tokenizer": policy.chat.fingerprint, "settings": dataclasses.asdict(cfg)}
        problems = {"inputs": runs.inputs(cfg), "part": holdout.part(cfg, holdout.unseen(pool.rules, cfg))}
        records.save(folder, header | problems, episodes, [])
        holdout.record(cfg, folder, training=cfg.train)
    sampler.close()

    say("\n".join(metrics.verdicts(episodes)))
    summary, best = metrics.summarise(episodes), metrics.passed(episodes)
    summary["interval"] = list(metrics.wilson(summary["success"], len(best)))
    if cfg.group_size > 1 and not cfg.train:
        summary[f"pass@{cfg.group_size}"] = mean(best)
    return {"sampler": sampler.name, **summary, "out": cfg.out}


if __name__ == "__main__":
    parallel.launch("rollout", main)
