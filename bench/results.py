"""Does the teacher help? The Points24 tables of docs/results.md, with nano, and the README's picture.

    python bench/results.py rates           success against learning rate, in about three CPU-hours; redraws the picture
    python bench/results.py full methods    the default run on the full deck, and the paper's other methods
    python bench/results.py                 only print the tables, and draw the picture, from bench/results/

The rows of a seed share its warm start, train on the same deals, and are tested greedily on the same fresh ones.
"""

import math
from functools import partial
from statistics import mean, stdev
from typing import Any

from measure import ROOT, Rows, Table, measure, trained, untrained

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


def success(table: Table, row: str) -> dict[int, float]:
    """In percent, by seed."""
    return {seed: 100 * result["success"] for seed, result in table.stored().get(row, {}).items()}


def difference(table: Table, row: str, other: str) -> str:
    """One row minus another, by seed. Over three seeds it has Student's 95% interval, which holds training's noise."""
    ours, theirs = success(table, row), success(table, other)
    gains = [ours[seed] - theirs[seed] for seed in ours if seed in theirs]
    interval = f" ± {4.303 * stdev(gains) / math.sqrt(3):.1f}" if len(gains) == 3 else ""
    return f"{row} minus {other}: {mean(gains):+.1f}{interval} ({', '.join(f'{gain:+.1f}' for gain in gains)})"


def compare_at_best_rates(table: Table) -> None:
    def best(name: str) -> str:
        return max((f"{name} at {lr:g}" for lr in RATES), key=lambda row: mean(success(table, row).values()))

    print()
    for name, other in [
        ("loss form", "PPO alone"),
        ("the paper's KL", "PPO alone"),
        ("loss form", "loss form, static teacher"),
    ]:
        print(difference(table, best(name), best(other)))


def draw(table: Table) -> None:
    """Each method's mean, with a dot for each seed, on a logarithmic axis of rates."""

    def at(lr: float, percent: float) -> tuple[float, float]:
        return round(70 + 380 * math.log10(lr / RATES[0]), 1), round(270 - 2.9 * percent, 1)

    def text(x: float, y: float, words: str, anchor: str = "start", colour: str = "#222") -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{words}</text>'

    def line(points: list[tuple[float, float]], style: str) -> str:
        return f'<polyline points="{" ".join(f"{x},{y}" for x, y in points)}" fill="none" {style}/>'

    parts = [text(20, 20, "Greedy success on Points24 (ranks 1 to 5), %"), text(260, 312, "learning rate", "middle")]
    parts += [text(at(lr, 0)[0], 292, f"{lr:.1e}".replace("-0", "-").replace(".0", ""), "middle") for lr in RATES]
    for percent in range(0, 81, 20):
        y = at(RATES[0], percent)[1]
        parts += [line([(50, y), (470, y)], 'stroke="#e4e4e4"'), text(42, y + 4, str(percent), "end")]
    y = at(RATES[0], mean(success(table, WARM).values()))[1]
    parts += [
        line([(50, y), (470, y)], 'stroke="#777" stroke-dasharray="5 4"'),
        text(480, y + 4, "warm start", colour="#777"),
    ]
    for i, (name, colour) in enumerate(zip(METHODS, ["#d55e00", "#e69f00", "#0072b2", "#56b4e9"], strict=True)):
        by_rate = {lr: success(table, f"{name} at {lr:g}").values() for lr in RATES}
        parts.append(
            line([at(lr, mean(wins)) for lr, wins in by_rate.items()], f'stroke="{colour}" stroke-width="2.5"')
        )
        dots = [at(lr, percent) for lr, wins in by_rate.items() for percent in wins]
        parts += [f'<circle cx="{x + 4 * i - 6}" cy="{y}" r="2.2" fill="{colour}"/>' for x, y in dots]
        parts.append(text(480, 44 + 18 * i, name, colour=colour))
    svg = 'xmlns="http://www.w3.org/2000/svg" width="660" viewBox="0 0 660 324" font-size="13" font-family="sans-serif"'
    page = f'<svg {svg}><rect width="660" height="324" fill="white"/>{"".join(parts)}</svg>\n'
    (ROOT / "docs" / "points24.svg").write_text(page)


if __name__ == "__main__":
    tables = [Table("rates", rates, SEEDS), Table("full", full, SEEDS[:1]), Table("methods", methods, SEEDS)]
    measure(tables, __doc__)
    for table in tables:
        table.show({"teacher": ".1%", "return": ".2f", "cards_read": ".0%", "plan_valid": ".0%", "minutes": ".1f"})
    if sum(map(len, tables[0].stored().values())) == len(SEEDS) * (1 + len(RATES) * len(METHODS)):
        compare_at_best_rates(tables[0])
        draw(tables[0])
