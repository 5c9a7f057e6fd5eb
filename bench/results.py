"""Does the teacher help? The Points24 tables of docs/results.md, with nano, and their picture.

    python bench/results.py rates           success against learning rate, in about three CPU-hours; redraws the picture
    python bench/results.py full methods    the default run on the full deck, and the paper's other methods
    python bench/results.py                 only print the tables, and draw the picture, from bench/results/

The rows of a seed share its warm start, train on the same deals, and are tested greedily on the same fresh ones.
"""

from functools import partial
from statistics import mean
from typing import Any

from matplotlib.figure import Figure
from measure import ROOT, Rows, Table, measure, trained, untrained

from gtr_turbo import arms, charts
from gtr_turbo.arms import Arm, Trial

SEEDS = [2, 3, 4]
RATES = [1e-4, 2.5e-4, 3.5e-4, 5e-4, 1e-3]
WARM = "warm start alone"
METHODS: dict[str, dict[str, Any]] = {  # what differs from the default run
    "PPO alone": {"guidance": "none"},
    "the paper's KL": {"placement": "advantage", "beta": 10.0},
    "loss form": {},
    "loss form, static teacher": {"teacher": "static"},
}


def points24(seed: int, **changes: Any) -> dict[str, Any]:
    return {"task": "points24", "seed": seed, "sampler": "transformers"} | changes


def at_rate(lr: float) -> dict[str, float]:
    return {"lr": lr, "final_lr": lr / 5}


def rates(seed: int) -> Rows:
    given = points24(seed, task_option={"ranks": "5"}, sft_steps=480, iterations=16, episodes=192)
    given |= {"epochs": 1, "minibatches": 4, "whole_episodes": False}
    yield WARM, partial(untrained, given, 600)
    for lr in RATES:
        for name, changes in METHODS.items():
            yield f"{name} at {lr:g}", partial(trained, given, changes | at_rate(lr), 600, name == "loss form")


def full(seed: int) -> Rows:
    given = points24(seed)
    yield WARM, partial(untrained, given, 2000)
    yield "loss form (the default)", partial(trained, given, {}, 2000, test_teacher=True)
    yield "PPO alone", partial(trained, given, METHODS["PPO alone"], 2000)


def methods(seed: int) -> Rows:
    """The paper's forms, with equal weights in the merge, at one gentle rate."""
    given = points24(seed, task_option={"ranks": "7"}, sft_steps=700, iterations=8, episodes=256)
    gentle = {"epochs": 2, "minibatches": 3, "warm_up": 0.0, "temperature": 0.7, **at_rate(1e-4)}
    gentle |= {"whole_episodes": False}
    paper = METHODS["the paper's KL"] | {"weighting": "sma"}
    yield WARM, partial(untrained, given, 1000)
    for name, changes in {
        "PPO alone": {"guidance": "none"},
        "GTR, solver as corrector": {"guidance": "corrector"},
        "GTR-Turbo SFT": {"guidance": "sft", "weighting": "sma"},
        "GTR-Turbo KL": paper,
        "KL, linear merge": paper | {"method": "linear"},
    }.items():
        yield name, partial(trained, given, gentle | changes, 1000, "KL" in name)


def arm(table: Table, row: str) -> Arm:
    """A row's stored results, in the form that report.py compares and draws."""
    by_seed = table.stored()[row].items()
    return Arm(row, [Trial(row, seed, {}, [{"eval_success": result["success"]}]) for seed, result in by_seed])


def compare(found: list[Arm]) -> None:
    print("\n" + arms.markdown(arms.table(found)))


def compare_at_best_rates(table: Table) -> None:
    def best(name: str) -> Arm:
        return max((arm(table, f"{name} at {lr:g}") for lr in RATES), key=lambda one: mean(one.successes().values()))

    for names in (["PPO alone", "the paper's KL", "loss form"], ["loss form, static teacher", "loss form"]):
        compare([best(name) for name in names])


def draw(table: Table) -> None:
    """Each method's mean, in a band over its seeds, on a logarithmic axis of rates."""
    axes = (figure := Figure(figsize=(6, 3.2), layout="constrained")).add_subplot(xscale="log")
    for index, name in enumerate(METHODS):
        wins = ((lr, lr, x) for lr in RATES for x in arm(table, f"{name} at {lr:g}").successes().values())
        charts.draw(axes, charts.banded(wins), index)
    axes.axhline(start := mean(arm(table, WARM).successes().values()), color="0.5", linestyle=":")
    axes.annotate("warm start", (RATES[-1], start), ha="right", va="bottom", color="0.4")
    charts.label(axes, "Greedy success on Points24, ranks 1 to 5", "learning rate", percent=True)
    axes.set_xticks(RATES, [f"{lr:.1e}".replace("-0", "-").replace(".0", "") for lr in RATES])
    axes.minorticks_off()
    charts.legend(figure, list(METHODS))
    (ROOT / "docs" / "points24.svg").write_bytes(charts.rendered(figure, "svg"))


if __name__ == "__main__":
    tables = [Table("rates", rates, SEEDS), Table("full", full, SEEDS), Table("methods", methods, SEEDS)]
    measure(tables, __doc__)
    for table in tables:
        table.show({"teacher": ".1%", "return": ".2f", "cards_read": ".0%", "plan_valid": ".0%", "minutes": ".1f"})
    pair = ["PPO alone", "loss form (the default)"]
    if set(pair) <= tables[1].stored().keys():
        compare([arm(tables[1], row) for row in pair])
    if sum(map(len, tables[0].stored().values())) == len(SEEDS) * (1 + len(RATES) * len(METHODS)):
        compare_at_best_rates(tables[0])
        draw(tables[0])
