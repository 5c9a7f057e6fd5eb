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
from config import Config, seed_of, shuffled
from envs import Observation, Task, UserError
from envs import pool as pools
from envs.pool import Fault, Pool
from episodes import Episode, Row, mean
from sampler import Sampler
from score import Sampling
from summary import means, passed, summarise, verdicts, wilson  # noqa: F401 (released under this module's name)


def play(
    sampler: Sampler, chat: Chat, pool: Pool, wave: list[Episode], cfg: Config, cap: int, tick: Callable[[], object]
) -> None:
    """Play a wave of episodes to their ends, or for `cap` turns, filling them in. `tick` is called as each one ends.

    An episode's `slot` is its place in the wave, and names its env in the pool.
    """
    task, sampling = pool.rules, Sampling.of(cfg)
    prompts: dict[int, Row] = {}  # of the live episodes, by slot
    written: dict[int, str] = {}  # their last observations, as text

    def show(slot: int, observation: Observation, end: str = "") -> None:
        """Make an observation the episode's next prompt, or end the episode."""
        episode = wave[slot]
        if end in ("", "truncated"):
            so_far = episode.rows[-1] if task.conversation and episode.rows else None
            try:
                row = chat.ask(task.system, observation, so_far)
                if not episode.rows:
                    chat.check_room(row, cfg)
            except UserError as error:  # the model cannot read this problem, but may read the others
                return lose(slot, Fault(str(error)))
            if len(row.ids) + sampling.max_new_tokens > cfg.context:  # ids are never cut, so the episode ends here
                end = end or "overflow"
            elif end:  # it is cut off here, and PPO takes this observation's value for the rest
                episode.last = Row(row.ids, row.pictures)
                episode.last.reply([chat.stop])
            else:
                system = "" if episode.rows else observation.system or task.system
                prompts[slot], written[slot] = row, f"{system}\n\n{observation.written()}".removeprefix("\n\n")
        if end:
            episode.end = end
            tick()

    def lose(slot: int, fault: Fault) -> None:
        """Drop an episode that cannot be played."""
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
        texts = {slot: chat.decode(ids) for slot, (ids, _) in zip(slots, replies, strict=True)}
        calls = [(slot, pools.play, (text,)) for slot, text in texts.items()]

        # Record each turn, and show what the env answered.
        for slot, row, (ids, logprobs), played in zip(slots, rows, replies, pool.run(calls), strict=True):
            if isinstance(played, Fault):
                lose(slot, played)
                continue
            episode, turn = wave[slot], row.reply(ids, prompt=written[slot], text=texts[slot])
            turn.sampled, turn.cut = logprobs, ids[-1] != chat.stop
            turn.thought, turn.action = chat.span(ids, played.thought), played.action
            turn.reward, turn.checks = played.reward, played.checks
            episode.rows = [row] if task.conversation else [*episode.rows, row]
            episode.info, episode.success = played.info, float(played.info.get("success", 0))
            if played.terminated:
                show(slot, played.observation, "done")
            elif played.truncated or depth + 1 == cap:
                show(slot, played.observation, "truncated")
            else:
                show(slot, played.observation)


def deal(task: Task, chat: Chat, cfg: Config, train: bool, stream: object, version: int, k: int = 1) -> list[Episode]:
    """Make the episodes to play, each with its env's seed. Those of a group share one. An evaluation's groups have k.

    If the task has a finite set of problems, an evaluation plays each at most once, and training goes through them in
    shuffled epochs. An iteration's number fixes its place in those, so a resumed run goes on where it was.
    """
    size = cfg.group_size if train else k
    groups = math.ceil(cfg.episodes / size)
    grid = {"grid": chat.grid} if task.points else {}
    options: list[dict[str, Any]] = [grid] * groups
    if task.problems and train:
        first, name = (max(0, stream - 1) * groups, "epoch") if isinstance(stream, int) else (0, stream)
        places = (divmod(first + g, task.problems) for g in range(groups))
        options = [grid | {"problem": shuffled(task.problems, seed_of(cfg.seed, name, e))[at]} for e, at in places]
    elif task.problems:
        options = [grid | {"problem": i} for i in shuffled(task.problems, seed_of(cfg.seed, "order"))[:groups]]

    group_of = [g for g in range(len(options)) for _ in range(size)]
    if train:  # pass@k needs whole groups, but training plays just as many episodes as it is asked to
        group_of = group_of[: cfg.episodes]
    return [Episode(i, g, seed_of(cfg.seed, stream, g), version, options=options[g]) for i, g in enumerate(group_of)]


def rollout(
    sampler: Sampler, chat: Chat, pool: Pool, cfg: Config, stream: object, cap: int = 0, k: int = 1
) -> list[Episode]:
    """Play cfg.episodes episodes, shared out over the ranks. Every rank gets all of them back.

    The same `stream`, such as an iteration's number, deals the same problems. A `cap` limits an episode's turns.
    """
    dealt = deal(pool.rules, chat, cfg, pool.options["train"], stream, sampler.version, k)
    mine = [e for e in dealt if e.group % parallel.WORLD == parallel.RANK]  # a group shares its prompt's cache
    with parallel.progress("rollout", total=len(mine)) as bar:
        for start in range(0, len(mine), cfg.live_episodes):
            wave = mine[start : start + cfg.live_episodes]
            play(sampler, chat, pool, wave, cfg, cap or pool.rules.max_turns, bar.update)
    episodes = sorted(parallel.gather(mine), key=lambda episode: episode.index)
    if warning := pools.tolerate([e.info["error"] for e in episodes if e.end == "error"], len(episodes), "episodes"):
        cli.say(f"warning: {warning}")
    return episodes


def main(given: dict[str, Any]) -> dict[str, Any]:
    cfg = config.combine(settings.layers("rollout", given, gpu=False))
    if cfg.train:
        cfg.check_groups()
    weights.check_new(cfg.out)
    pool = cfg.make_pool(cfg.train)
    make_sampler = samplers.choose(cfg, lora=weights.Checkpoint(cfg.model).lora is not None)
    k = cfg.group_size if "group_size" in given and not cfg.train else 1  # tries at each problem
    if not cfg.train and "episodes" not in given:  # a benchmark is played whole
        cfg.episodes = k * (pool.rules.problems or cfg.episodes)
    if not cfg.train and "temperature" not in given and cfg.temperature != cfg.eval_temperature:
        differs = f"this samples at temperature {cfg.temperature:g}, but train.py evaluates at {cfg.eval_temperature:g}"
        cli.say(f"warning: {differs}; to compare the two, give --temperature {cfg.eval_temperature:g}")
    policy = model.load_frozen(cfg.model, cfg)
    sampler = make_sampler(policy, cfg)
    with sampler.serving(policy):
        episodes = rollout(sampler, policy.chat, pool, cfg, "by hand" if cfg.train else "test", k=k)
    with weights.atomic(cfg.out, new=True) as folder:
        records.save(folder, {"tokenizer": policy.chat.fingerprint, "settings": dataclasses.asdict(cfg)}, episodes, [])
    sampler.close()

    cli.say("\n".join(verdicts(episodes)))
    summary, best = summarise(episodes), passed(episodes)
    summary["interval"] = list(wilson(summary["success"], len(best)))
    if k > 1:
        summary[f"pass@{k}"] = mean(best)
    return {"sampler": sampler.name, **summary, "out": cfg.out}


if __name__ == "__main__":
    parallel.launch("rollout", main)
