"""The tables of docs/results.md beyond Points24: the other games, BabyAI, visual search and distillation, with nano.

    python bench/tables.py games babyai vstar distill deadline    measure afresh, and print the tables
    python bench/tables.py                                        only print them, from bench/results/

The rows of a seed share its warm start. Each model then plays fresh problems, greedily.
"""

import json
import random
from functools import partial
from typing import Any

from measure import ROOT, Result, Rows, Table, measure, tested, trained, untrained, warm_start

from envs.babyai import MOVES
from envs.common import validation
from envs.vstar import ABLATIONS
from gtr_turbo import deals, settings

SCHEDULES: dict[str, dict[str, Any]] = {
    "vanilla": {"schedule": "vanilla"},
    "TCOD": {"schedule": "tcod", "tcod_eta": 2},  # it then ends near the paper's share of the limit
    "TurnOPD": {},
    "depth control alone": {"turn_weights": False},
    "turn weights alone": {"depth_control": False},
}
RESCUES: dict[str, dict[str, Any]] = {  # of ezpoints from a weak start
    "loss form": {"beta": 3.0},
    "loss form on the reply, temperature 1": {"beta": 3.0, "scope": "reply", "temperature": 1.0},
}


def games(seed: int) -> Rows:
    rows: dict[str, tuple[int, dict[str, Any]]] = {
        "numberline": (500, {}),
        "ezpoints": (500, {}),
        "ezpoints brief": (500, {"sft_steps": 30}),
        "blackjack": (10_000, {}),
    }
    for name, (episodes, changes) in rows.items():
        given = {"task": name.split()[0], "seed": seed, "sampler": "transformers"} | changes
        yield f"{name}, warm start", partial(untrained, given, episodes)
        yield name, partial(trained, given, {}, episodes)
        for attempt, more in RESCUES.items() if name == "ezpoints brief" else []:
            yield f"{name}, {attempt}", partial(trained, given, {"placement": "loss"} | more, episodes)


def scripted(given: dict[str, Any], player: Any, episodes: int) -> Result:
    """A player that is no model, on the deals that `tested` plays."""
    cfg = settings.resolve("play", given | {"model": "nano", "episodes": episodes})
    env, wins = cfg.make_env(False), 0
    for episode in deals.for_script(env, cfg):
        validation.begin(env, episode.seed, episode.options)
        while not ((played := validation.play(env, player(env) or "")).terminated or played.truncated):
            pass
        wins += played.info["success"]
    return {"success": round(wins / episodes, 4)}


def babyai(seed: int) -> Rows:
    rules, rng = {"task": "babyai", "seed": seed}, random.Random(seed)
    given, bot = rules | {"sampler": "transformers"}, {"task_option": {"wander": "false"}}
    yield "random moves", partial(scripted, rules, lambda _: json.dumps({"action": rng.choice(MOVES)}), 300)
    yield "the bot", partial(scripted, rules | bot, validation.expert_reply, 300)
    yield "warm start", partial(untrained, given, 300)
    yield "PPO alone", partial(trained, given, {"guidance": "none"}, 300)
    yield "PPO with the merged teacher", partial(trained, given, {}, 300)
    yield "no RL: a warm start on the bot's moves", partial(untrained, given | bot, 300)


def vstar(seed: int) -> Rows:
    """As in the reproduction, the ablations start from the baseline's warm start. One without a tool has its own."""
    given = {"task": "vstar", "seed": seed, "sampler": "transformers"}
    yield "warm start", partial(untrained, given, 500)
    for name in ABLATIONS:
        ablation = {"ablation": name}
        yield name, partial(trained, given | ablation if name == "no123_rethink" else given, ablation, 500)
    yield "baseline with the merged teacher", partial(trained, given, {"guidance": "kl"}, 500)


def distill(seed: int, options: dict[str, str], schedules: list[str]) -> Rows:
    student = {"task": f"{ROOT}/examples/errand.py:Errand", "seed": seed, "sampler": "transformers"}
    teacher, rules = student | {"sft_steps": 500}, {"task_option": options}

    def row(name: str) -> Result:
        common = {"algo": "opd", "teacher": str(warm_start(teacher)), "eval_episodes": 100, "eval_every": 4}
        return trained(student, common | rules | SCHEDULES[name], 500)

    yield "student", lambda: tested(warm_start(student), student | rules, 500)
    yield "teacher", lambda: tested(warm_start(teacher), teacher | rules, 500)
    yield from ((name, partial(row, name)) for name in schedules)


DISTILLED = {"played": ",.0f", "minutes": ".2f", "minutes to 80%": ".2f"}
TABLES = [  # each with the columns to show
    (Table("games", games, [2, 3, 4]), {"return": ".3f", "minutes with the warm start": ".1f"}),
    (Table("babyai", babyai, [1, 2, 3]), {"front_seen": ".0%", "target_seen": ".0%", "minutes": ".1f"}),
    (Table("vstar", vstar, [3, 4, 5]), {"format": ".2f", "tool_calls": ".2f", "minutes": ".1f"}),
    (Table("distill", partial(distill, options={}, schedules=list(SCHEDULES)), [2, 3, 4]), DISTILLED),
    (
        Table("deadline", partial(distill, options={"deadline": "14"}, schedules=["vanilla", "TurnOPD"]), [2, 3, 4]),
        DISTILLED,
    ),
]

if __name__ == "__main__":
    measure([table for table, _ in TABLES], __doc__)
    for table, columns in TABLES:
        table.show(columns)
