"""Play many episodes at once, turn by turn. Alone, this is the evaluator.

In:   a task, and a model to play it. A run's model repeats that run's evaluation.
Out:  its success, with a 95% interval, and the episodes, which guidance.py and ppo.py read.

    python rollout.py --model runs/points24/agent --out runs/test --episodes 2000
    python rollout.py --task points24 --model runs/points24/base --train --out runs/played
"""

from gtr_turbo import cli

if __name__ == "__main__":
    cli.flags("rollout", __doc__)

from collections.abc import Iterator
from typing import Any

from envs import Observation, Task, UserError
from envs.common import validation
from envs.common.pool import Fault, Pool, tolerate
from gtr_turbo import folders, load, metrics, parallel, problems, records, runs, samplers, settings
from gtr_turbo.chat import Chat
from gtr_turbo.cli import progress, say
from gtr_turbo.config import Config, seed_of
from gtr_turbo.decoding import Reply
from gtr_turbo.records import Episode, Row, mean
from gtr_turbo.samplers import Sampler
from gtr_turbo.score import Sampling


class Game:
    """An episode in progress. It keeps the record, and the env in its `slot` keeps the state."""

    prompt: Row  # what the agent answers next
    about_prompt: dict[str, str]  # what its turn records of it

    def __init__(self, episode: Episode, slot: int, task: Task, chat: Chat, cfg: Config) -> None:
        self.episode, self.slot, self.task, self.chat, self.cfg = episode, slot, task, chat, cfg

    @property
    def seed(self) -> int:
        """Of the next reply. It does not depend on the episodes that are played beside this one."""
        return seed_of(self.episode.seed, self.episode.index, len(self.episode.turns))

    def set_prompt(self, observation: Observation) -> None:
        rows, task = self.episode.rows, self.task
        so_far = rows[-1] if task.conversation and rows else None
        self.prompt = self.chat.encode_prompt(task.system, observation, so_far)

        text, pictures = observation.written(), self.prompt.pictures
        keys = [picture.key for picture in pictures[len(pictures) - len(observation.pictures) :]]
        system = "" if rows else observation.system or task.system
        self.about_prompt = {
            "prompt": f"{system}\n\n{text}" if system else text,
            "observation": f"{seed_of(text, keys):x}",
        }

    def record(self, reply: Reply, text: str, played: validation.Played) -> None:
        """Write down a turn."""
        ids, logprobs = reply
        turn = self.prompt.reply(ids, text=text, sampled=logprobs, **self.about_prompt)
        turn.cut = ids[-1] not in self.chat.stops
        turn.thought = self.chat.span(ids, text, played.thought)
        turn.action, turn.reward, turn.checks = played.action, played.reward, played.checks
        self.episode.rows = records.joined(self.episode.rows, self.prompt)
        self.episode.note(played.info)

    def continue_or_end(self, played: validation.Played, max_turns: int) -> None:
        """Make the env's answer the next prompt, or say how the episode has ended."""
        episode = self.episode
        if played.terminated:
            episode.end = "done"
            return

        self.set_prompt(played.observation)
        fits = len(self.prompt.ids) + self.cfg.max_new_tokens <= self.chat.context
        if played.truncated or len(episode.turns) == max_turns:
            episode.end = "truncated"
            if fits:  # PPO bootstraps from the value of the unanswered prompt
                episode.last = Row(self.prompt.ids, self.prompt.pictures)
                episode.last.reply([self.chat.stop])
        elif not fits:  # ids are never cut
            episode.end, episode.success = "overflow", 0.0

    def fail(self, cause: str) -> None:
        """An episode that cannot be played teaches nothing, and counts as a failure."""
        self.episode.rows, self.episode.end = [], "error"
        self.episode.note({"error": cause})


def reset(pool: Pool, games: list[Game]) -> None:
    """Reset the games' envs, and make their first prompts."""
    calls = [(game.slot, validation.begin, (game.episode.seed, game.episode.options)) for game in games]
    for game, first in zip(games, pool.run(calls), strict=True):
        if isinstance(first, Fault):
            game.fail(first.message)
            continue
        observation, game.episode.info = first
        try:
            game.set_prompt(observation)
            game.chat.check_room(game.prompt, game.cfg)
        except UserError as error:  # the model cannot read this problem, but may read the others
            game.fail(str(error))


def play(sampler: Sampler, pool: Pool, games: list[Game], max_turns: int, cfg: Config) -> Iterator[Game]:
    """Play games to their ends, all at once. Yields each one as it ends."""
    at_once = 8 * (len(pool.workers) or 1)  # a photo is large until its prompt has shrunk it
    for start in range(0, len(games), at_once):
        reset(pool, games[start : start + at_once])
    yield from (game for game in games if game.episode.end)

    while live := [game for game in games if not game.episode.end]:
        # All live games answer in one call to the sampler, and then their envs take a step.
        prompts, seeds = [game.prompt for game in live], [game.seed for game in live]
        replies = sampler.generate(prompts, seeds, Sampling.of(cfg))
        texts = [game.chat.read(game.prompt, ids) for game, (ids, _) in zip(live, replies, strict=True)]
        steps = pool.run([(game.slot, validation.play, (texts[i],)) for i, game in enumerate(live)])

        for game, reply, text, played in zip(live, replies, texts, steps, strict=True):
            if isinstance(played, Fault):
                game.fail(played.message)
                continue
            game.record(reply, text, played)
            try:
                game.continue_or_end(played, max_turns)
            except UserError as error:
                game.fail(str(error))
        yield from (game for game in live if game.episode.end)


def rollout(
    sampler: Sampler, chat: Chat, pool: Pool, episodes: list[Episode], cfg: Config, cap: int = 0
) -> list[Episode]:
    """Play new episodes, each rank its shard of them. Every rank gets all of them back.

    A `cap` limits an episode's turns, in place of the task's own limit.
    """
    task = pool.rules
    # A group stays on one rank, where it shares its prompt's cache.
    mine = [episode for episode in episodes if episode.group % parallel.WORLD == parallel.RANK]
    for episode in mine:
        episode.version = sampler.version
        if task.points:  # its replies name pixels, so it must know which sizes are not rescaled
            episode.options = {"grid": chat.grid} | episode.options

    with progress("rollout", total=len(mine)) as bar:
        for start in range(0, len(mine), cfg.live_episodes):
            wave = mine[start : start + cfg.live_episodes]
            games = [Game(episode, slot, task, chat, cfg) for slot, episode in enumerate(wave)]
            for _ in play(sampler, pool, games, cap or task.max_turns, cfg):
                bar.update()

    episodes = sorted(parallel.all_gather(mine), key=lambda episode: episode.index)
    errors = [episode.info["error"] for episode in episodes if episode.end == "error"]
    if warning := tolerate(errors, len(episodes), "episodes"):
        say(f"warning: {warning}")
    return episodes


def main(flags: dict[str, Any]) -> dict[str, Any]:
    cfg = settings.resolve("rollout", flags)
    folders.check_new(cfg.out)
    pool = cfg.make_pool(cfg.train)
    episodes = problems.for_script(pool.rules, cfg)

    policy = load.frozen(cfg.model, cfg)
    sampler = samplers.for_policy(policy, cfg)
    with sampler.serving(policy):
        episodes = rollout(sampler, policy.chat, pool, episodes, cfg)
    with runs.output(cfg, cfg.out, training=cfg.train) as folder:
        header = {"tokenizer": policy.chat.fingerprint, "settings": vars(cfg)}
        header["inputs"] = runs.inputs(cfg)
        header["part"] = problems.part(cfg, problems.unseen(pool.rules, cfg))
        records.save(folder, header, episodes, [])
    sampler.close()

    say("\n".join(metrics.verdicts(episodes)))
    summary = metrics.summarise(episodes)
    if best_tries := metrics.passed(episodes):  # there are none if the task knows no success
        summary["interval"] = list(metrics.wilson(summary["success"], len(best_tries)))
        if cfg.group_size > 1 and not cfg.train:
            summary[f"pass@{cfg.group_size}"] = mean(best_tries)
    return {"sampler": sampler.name, **summary, "out": cfg.out}


if __name__ == "__main__":
    parallel.launch("rollout", main)
