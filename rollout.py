"""Play many episodes at once, turn by turn. Alone, this is the evaluator.

In:   a task, and a model to play it.
Out:  its success, with a 95% interval, and a folder of the episodes, which guidance.py and ppo.py read.

    python rollout.py --task points24 --model runs/points24/agent --out runs/test --episodes 2000 --temperature 0
    python rollout.py --task points24 --model runs/points24/base --out runs/by-hand/played --train
"""

import cli

if __name__ == "__main__":
    cli.flags("rollout", __doc__)

import dataclasses
import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import config
import episodes as records
import model
import parallel
import sampler as samplers
import settings
import weights
from chat import Chat
from config import Config, seed_of
from envs import Observation, Task
from envs import pool as pools
from envs.pool import Fault, Pool
from episodes import Episode, Row, mean
from sampler import Sampler
from score import Sampling


def play(
    sampler: Sampler, chat: Chat, pool: Pool, wave: list[Episode], cfg: Config, cap: int, tick: Callable[[], object]
) -> None:
    """Play a wave of episodes to their ends, or for `cap` turns, filling them in. `tick` is called as each one ends.

    An episode's `slot` is its place in the wave, and names its env in the pool.
    """
    task, sampling = pool.rules, Sampling.of(cfg)
    prompts: dict[int, Row] = {}  # of the live episodes, by slot

    def show(slot: int, observation: Observation, end: str = "") -> None:
        """Make an observation the episode's next prompt, or end the episode."""
        episode = wave[slot]
        if end in ("", "truncated"):
            row = chat.ask(task.system, observation, episode.rows[-1] if task.conversation and episode.rows else None)
            if not episode.rows:
                chat.check_room(row, cfg)
            if len(row.ids) + sampling.max_new_tokens > cfg.context:  # ids are never cut, so the episode ends here
                end = end or "overflow"
            elif end:  # it is cut off here, and PPO takes this observation's value for the rest
                episode.last = Row(row.ids, row.pictures)
                episode.last.reply([chat.stop])
            else:
                prompts[slot] = row
        if end:
            episode.end = end
            tick()

    def lose(slot: int, fault: Fault) -> None:
        """Drop an episode whose env has failed."""
        wave[slot].rows, wave[slot].end, wave[slot].info = [], "error", {"error": fault.message}
        tick()

    # Reset every env.
    for slot, first in enumerate(pool.run([(slot, pools.start, (e.seed, e.options)) for slot, e in enumerate(wave)])):
        if isinstance(first, Fault):
            lose(slot, first)
        else:
            show(slot, first)

    for depth in range(cap):
        slots, rows = list(prompts), list(prompts.values())
        if not slots:
            break
        prompts.clear()

        # All live episodes answer in one call to the sampler, and then their envs take a step.
        replies = sampler.generate(rows, [seed_of(wave[s].seed, wave[s].index, depth) for s in slots], sampling)
        calls = [(slot, pools.play, (chat.decode(ids),)) for slot, (ids, _) in zip(slots, replies, strict=True)]

        # Record each turn, and show what the env answered.
        for slot, row, (ids, logprobs), played in zip(slots, rows, replies, pool.run(calls), strict=True):
            if isinstance(played, Fault):
                lose(slot, played)
                continue
            episode, turn = wave[slot], row.reply(ids)
            turn.sampled, turn.cut = logprobs, ids[-1] != chat.stop
            turn.thought, turn.action = chat.span(ids, played.thought), played.action
            turn.reward, turn.checks = float(played.reward), played.checks
            episode.rows = [row] if task.conversation else [*episode.rows, row]
            episode.info, episode.success = played.info, float(played.info.get("success", 0))
            if played.terminated:
                show(slot, played.observation, "done")
            elif played.truncated or depth + 1 == cap:
                show(slot, played.observation, "truncated")
            else:
                show(slot, played.observation)


def deal(task: Task, chat: Chat, cfg: Config, train: bool, stream: object, version: int) -> list[Episode]:
    """Make the episodes to play, each with its env's seed. In training, those of a group share one.

    An evaluation on a finite set of problems plays each at most once.
    """
    groups = [i // cfg.group_size if train else i for i in range(cfg.episodes)]
    grid = {"grid": chat.grid} if task.points else {}
    episodes = [Episode(i, g, seed_of(cfg.seed, stream, g), version, options=grid) for i, g in enumerate(groups)]
    if train or not task.problems:
        return episodes
    order = random.Random(seed_of(cfg.seed, "order")).sample(range(task.problems), task.problems)
    return [dataclasses.replace(e, options=grid | {"problem": i}) for e, i in zip(episodes, order, strict=False)]


def rollout(sampler: Sampler, chat: Chat, pool: Pool, cfg: Config, stream: object, cap: int = 0) -> list[Episode]:
    """Play cfg.episodes episodes, shared out over the ranks. Every rank gets all of them back.

    The same `stream`, such as an iteration's number, deals the same problems. A `cap` limits an episode's turns.
    """
    dealt = deal(pool.rules, chat, cfg, pool.options["train"], stream, sampler.version)
    mine = [e for e in dealt if e.group % parallel.WORLD == parallel.RANK]  # a group shares its prompt's cache
    with parallel.progress("rollout", total=len(mine)) as bar:
        for start in range(0, len(mine), cfg.live_episodes):
            wave = mine[start : start + cfg.live_episodes]
            play(sampler, chat, pool, wave, cfg, cap or pool.rules.max_turns, bar.update)
    episodes = sorted(parallel.gather(mine), key=lambda episode: episode.index)
    if warning := pools.tolerate([e.info["error"] for e in episodes if e.end == "error"], len(episodes), "episodes"):
        cli.say(f"warning: {warning}")
    return episodes


def redraw_flat_groups(
    episodes: list[Episode], sampler: Sampler, chat: Chat, pool: Pool, cfg: Config, stream: object
) -> list[Episode]:
    """A group whose returns are all equal teaches GRPO nothing. Replace each by a new one, up to --redraws times."""
    for attempt in range(cfg.redraws):
        flat = {group[0].group for group in records.groups_of(episodes) if len({e.outcome for e in group}) == 1}
        if not flat:
            break
        fewer = dataclasses.replace(cfg, episodes=len(flat) * cfg.group_size)
        fresh = iter(rollout(sampler, chat, pool, fewer, (stream, "redraw", attempt)))
        episodes = [
            dataclasses.replace(next(fresh), index=e.index, group=e.group) if e.group in flat else e for e in episodes
        ]
    return episodes


def wilson(share: float, n: int, z: float = 1.96) -> tuple[float, float]:
    """Wilson's 95% interval for a share of n trials."""
    centre, half = share + z * z / (2 * n), z * math.sqrt(share * (1 - share) / n + z * z / (4 * n * n))
    return max(0.0, (centre - half) / (1 + z * z / n)), min(1.0, (centre + half) / (1 + z * z / n))


def means(records: list[dict[str, Any]]) -> dict[str, float]:
    names = dict.fromkeys(name for record in records for name in record)
    return {name: mean(float(record[name]) for record in records if name in record) for name in names}


def summarise(episodes: list[Episode]) -> dict[str, Any]:
    """The metrics of play, over the episodes that their env did not lose. A return holds only the task's rewards."""
    ends = Counter(episode.end for episode in episodes)
    episodes = [episode for episode in episodes if episode.end != "error"]
    rows = records.rows_of(episodes)
    turns = records.turns_of(rows)
    parsed = [(row, turn) for row in rows for turn in row.turns if turn.action is not None]
    thoughts = {tuple(row.ids[turn.start + turn.thought[0] : turn.start + turn.thought[1]]) for row, turn in parsed}
    by_kind = defaultdict(list)
    if any("kind" in episode.info for episode in episodes):
        for episode in episodes:
            by_kind[str(episode.info.get("kind", "unknown"))].append(episode)
    kinds = sorted(by_kind.items())
    return {
        "episodes": len(episodes),
        "success": mean(episode.success for episode in episodes),
        "return": sum(turn.reward for turn in turns) / len(episodes),
        "turns": len(turns) / len(episodes),
        "reply_tokens": mean(turn.tokens for turn in turns),
        "format_rate": len(parsed) / len(turns),
        "distinct_thoughts": len(thoughts) / len(turns),
        "checks": means([turn.checks for turn in turns]),
        "scores": means([episode.info.get("scores", {}) for episode in episodes]),
        "by_kind": {kind: mean(e.success for e in some) for kind, some in kinds},
        "scores_by_kind": {kind: means([e.info.get("scores", {}) for e in some]) for kind, some in kinds},
        "ends": dict(sorted(ends.items())),
    }


def main(given: dict[str, Any]) -> dict[str, Any]:
    cfg = config.combine(settings.layers("rollout", given, gpu=False))
    if cfg.train:
        cfg.check_groups()
    weights.check_new(cfg.out)
    pool = cfg.make_pool(cfg.train)
    make_sampler = samplers.choose(cfg, lora=weights.Checkpoint(cfg.model).lora is not None)
    if not cfg.train and "episodes" not in given:  # a benchmark is played whole
        cfg.episodes = pool.rules.problems or cfg.episodes
    if not cfg.train and "temperature" not in given and cfg.temperature != cfg.eval_temperature:
        differs = f"this samples at temperature {cfg.temperature:g}, but train.py evaluates at {cfg.eval_temperature:g}"
        cli.say(f"warning: {differs}; to compare the two, give --temperature {cfg.eval_temperature:g}")
    policy = model.load_frozen(cfg.model, cfg)
    sampler = make_sampler(policy, cfg)
    with sampler.serving(policy):
        episodes = rollout(sampler, policy.chat, pool, cfg, "by hand" if cfg.train else "test")
    with weights.atomic(cfg.out) as folder:
        records.save(folder, {"tokenizer": policy.chat.fingerprint, "settings": dataclasses.asdict(cfg)}, episodes, [])
    sampler.close()
    summary = summarise(episodes)
    low, high = wilson(summary["success"], summary["episodes"])
    cli.say(
        f"success {summary['success']:.1%} (95% interval {low:.1%} to {high:.1%}) over {summary['episodes']} episodes"
    )
    return {"sampler": sampler.name, **summary, "interval": [low, high], "out": cfg.out}


if __name__ == "__main__":
    parallel.launch("rollout", main)
