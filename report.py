"""Write one self-contained HTML page about runs: their curves, and sample episodes.

    python report.py runs/points24
    python report.py runs/kl-* runs/ppo-* --out compare.html

Runs whose settings differ only in the seed share a line, their mean, inside a band from the lowest to the highest.
"""

import argparse
import json
import math
from html import escape
from itertools import accumulate, zip_longest
from pathlib import Path
from statistics import mean
from typing import Any

import cli
import config
from envs import UserError
from envs.files import load_json, load_lines

Run = dict[str, Any]
Curve = list[tuple[float, float, float, float]]  # x, and the lowest, mean and highest y over seeds
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#882255"]
METRICS = ["success", "return", "teacher_kl", "entropy", "distinct_thoughts", "format_rate", "turns"]
METRICS += ["clip_fraction", "approx_kl", "explained_variance", "reference_kl", "thought_kl", "logprob_gap"]
METRICS += ["cap", "late_repeats"]
BY_TURN = {"kl": "KL", "survivors": "survivors", "loss_share": "share of the loss", "repeats": "repeated replies"}
GENERATOR = '<meta name="generator" content="gtr-turbo">'
STYLE = """body{font:15px system-ui,sans-serif;max-width:1140px;margin:2em auto;padding:0 1em;color:#222}
svg{width:360px;max-width:100%;margin:8px}td,th{padding:2px 10px;text-align:left;vertical-align:top}
code{white-space:pre-wrap;overflow-wrap:anywhere}img{width:168px}.rest{color:#777}table{margin-bottom:1.5em}"""


def training_seconds(line: dict[str, Any]) -> float:
    """Evaluations are left out, so that how often a run evaluates does not slow its curves."""
    return sum(line["seconds"].values()) - line["seconds"].get("evaluate", 0)


def read_run(folder: Path) -> Run:
    if not (folder / "metrics.jsonl").is_file():
        raise UserError(f"{folder} holds no run: it has no metrics.jsonl")
    try:
        lines = list(load_lines(folder / "metrics.jsonl").values())
        settings = config.completed(load_json(folder / "config.json")["settings"])
        for line, seconds in zip(lines, accumulate(map(training_seconds, lines)), strict=True):
            line["minutes"] = seconds / 60
            line |= {f"{kind}: {name}": x for kind in ("checks", "scores") for name, x in line.get(kind, {}).items()}
    except (KeyError, TypeError) as error:
        raise UserError(f"{folder}: metrics.jsonl or config.json is damaged: {error!r}") from None
    samples = {path.stem: load_json(path) for path in sorted(folder.glob("samples/*.json"))}
    return {"name": folder.resolve().name, "settings": settings, "lines": lines, "samples": samples}


def best(lines: list[dict[str, Any]]) -> dict[str, Any]:
    """The first iteration with the highest success in evaluation. Empty if none was evaluated."""
    evaluated = [line for line in lines if "eval_success" in line]
    line = max(evaluated, key=lambda line: line["eval_success"], default=None)
    return {"best_iteration": line["iteration"], "best_eval_success": line["eval_success"]} if line else {}


def grouped(runs: list[Run]) -> dict[str, list[Run]]:
    """Runs by the settings in which they differ, but for the seed and what only concerns the machine."""
    names = [name for name, field in config.FIELDS.items() if not field.metadata.get("free") and name != "seed"]
    names += ["iterations", "eval_temperature"]
    differing = [name for name in names if len({str(run["settings"][name]) for run in runs}) > 1]
    groups: dict[str, list[Run]] = {}
    for run in runs:
        label = ", ".join(f"{name} {run['settings'][name]}" for name in differing) or run["settings"]["task"]
        groups.setdefault(label, []).append(run)
    return groups


def curve(runs: list[Run], metric: str, x: str = "iteration") -> Curve:
    """Iteration 0 has only evaluations; its other figures follow the evaluation rules, and would not compare."""
    points: dict[int, list[tuple[float, float]]] = {}
    for line in (line for run in runs for line in run["lines"]):
        if line.get(metric) is not None and (line["iteration"] or metric.endswith("_success")):
            points.setdefault(line["iteration"], []).append((line[x], line[metric]))
    return banded(points)


def turn_curve(runs: list[Run], name: str, half: int) -> Curve:
    """A distillation's figure by turn: each run's mean over the iterations of one half. A turn never reached is 0.

    The KL and the repeats of such a turn do not exist, so they are left out.
    """
    points: dict[int, list[tuple[float, float]]] = {}
    for run in runs:
        series = [line["by_turn"][name] for line in run["lines"] if "by_turn" in line]
        middle, absent = (len(series) + 1) // 2, None if name in ("kl", "repeats") else 0
        chosen = series[middle:] if half else series[:middle]
        for turn, values in enumerate(zip_longest(*chosen, fillvalue=absent)):
            points.setdefault(turn, []).append((turn, mean(x for x in values if x is not None)))
    return banded(points)


def banded(points: dict[int, list[tuple[float, float]]]) -> Curve:
    columns = (zip(*points[key], strict=True) for key in sorted(points))
    return [(mean(xs), min(ys), mean(ys), max(ys)) for xs, ys in columns]


def ticks(low: float, high: float) -> list[float]:
    """Round numbers that enclose a range."""
    rough = (high - low or abs(high) or 1) / 5
    step = next(s for m in (1, 2, 5, 10) if (s := m * 10 ** math.floor(math.log10(rough))) >= rough)
    return [
        i * step for i in range(math.floor(low / step), max(math.ceil(high / step), math.floor(low / step) + 1) + 1)
    ]


def chart(title: str, x_name: str, curves: list[tuple[Curve, str, bool]]) -> str:
    """An SVG of (curve, colour, dashed) lines; empty if there is nothing to draw."""
    points = [point for line, _, _ in curves for point in line]
    if not points:
        return ""
    xs, ys = ticks(0, max(p[0] for p in points)), ticks(min(p[1] for p in points), max(p[3] for p in points))

    def at(x: float, y: float) -> tuple[float, float]:
        return round(52 + 296 * x / xs[-1], 1), round(200 - 172 * (y - ys[0]) / (ys[-1] - ys[0]), 1)

    def path(pairs: list[tuple[float, float]]) -> str:
        return " ".join("{},{}".format(*at(x, y)) for x, y in pairs)

    parts = [f'<text x="52" y="14" font-size="13" font-weight="bold">{escape(title)}</text>']
    parts.append(f'<text x="200" y="234" text-anchor="middle">{x_name}</text>')
    parts += [f'<text x="{at(x, 0)[0]}" y="216" text-anchor="middle">{x:g}</text>' for x in xs]
    for y in ys:
        parts.append(f'<polyline points="{path([(0, y), (xs[-1], y)])}" stroke="#ddd"/>')
        parts.append(f'<text x="46" y="{at(0, y)[1] + 4}" text-anchor="end">{y:.3g}</text>')
    for line, colour, dashed in curves:
        band = path([(p[0], p[1]) for p in line] + [(p[0], p[3]) for p in reversed(line)])
        stroke = f'fill="none" stroke="{colour}" stroke-width="2" stroke-dasharray="{"5 4" if dashed else "none"}"'
        parts.append(f'<polygon points="{band}" fill="{colour}" opacity=".13"/>')
        parts.append(f'<polyline points="{path([(p[0], p[2]) for p in line])}" {stroke}/>')
        dot = f'r="2" stroke="{colour}" fill="{"white" if dashed else colour}"'
        parts += ['<circle cx="{}" cy="{}" {}/>'.format(*at(p[0], p[2]), dot) for p in line]
    attributes = 'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 360 240" font-size="11" font-family="sans-serif"'
    return f"<svg {attributes}>{''.join(parts)}</svg>"


def episode_table(episode: dict[str, Any], strongest: float) -> str:
    rows, last_picture = [], None
    for turn in episode["turns"]:
        picture = f'<img alt="what the agent saw" src="data:image/png;base64,{escape(turn["picture"] or "")}">'
        picture, last_picture = picture if turn["picture"] not in (None, last_picture) else "", turn["picture"]
        reply = ""
        for i, (token, kl) in enumerate(
            zip(turn["tokens"], turn["token_kl"] or [0] * len(turn["tokens"]), strict=True)
        ):
            shade = f"rgba({'213,94,0' if kl > 0 else '0,114,178'},{0.7 * math.sqrt(abs(kl) / strongest):.2f})"
            kind = "thought" if turn["thought"][0] <= i < turn["thought"][1] else "rest"
            reply += f'<span class="{kind}" style="background:{shade}" title="KL {kl:.3g}">{escape(token)}</span>'
        action = "none" if turn["action"] is None else f"<code>{escape(str(turn['action']))}</code>"
        rows.append(f"<tr><td>{picture}<td><code>{reply}</code><td>{action}<td>{turn['reward']:g}")
    outcome = "success" if episode["success"] else "failure"
    return f"<table><tr><th>{outcome}<th>reply<th>action<th>reward{''.join(rows)}</table>"


def group_row(label: str, group: list[Run], colour: str) -> str:
    """A row of the legend: the mean and range of the runs' last evaluations, and where each was at its best."""
    lasts, names = [], []
    for run in group:
        lasts += [line["eval_success"] for line in run["lines"] if "eval_success" in line][-1:]
        top = best(run["lines"])
        names.append(run["name"] + (f" ({top['best_eval_success']:.1%} at {top['best_iteration']})" if top else ""))
    last = f"{mean(lasts):.1%}" if lasts else ""
    if len(lasts) > 1:
        last += f" ({min(lasts):.1%} to {max(lasts):.1%})"
    return f'<tr><th style="color:{colour}">{escape(label)}<td>{last}<td>{escape(", ".join(names))}'


def page(runs: list[Run]) -> str:
    groups = [(label, group, COLOURS[i % len(COLOURS)]) for i, (label, group) in enumerate(grouped(runs).items())]
    body = ["<h1>gtr-turbo</h1><table><tr><th>settings<th>last evaluation<th>runs, and the best iteration of each"]
    body += [group_row(*group) for group in groups]
    body.append("</table><h2>Evaluation</h2><p>The agent is solid, and its teacher dashed and hollow.</p>")
    for x in ("iteration", "minutes"):
        both = [
            (curve(group, m, x), colour, m != "eval_success")
            for _, group, colour in groups
            for m in ("eval_success", "teacher_success")
        ]
        body.append(chart("success in evaluation", x, both))
    body.append("<h2>Training episodes</h2>")
    checks = sorted({name for run in runs for line in run["lines"] for name in line if ": " in name})
    for metric, x in [("success", "minutes"), *((metric, "iteration") for metric in METRICS + checks)]:
        body.append(chart(metric, x, [(curve(group, metric, x), colour, False) for _, group, colour in groups]))
    if any("by_turn" in line for run in runs for line in run["lines"]):
        body.append("<h2>By turn</h2><p>The first half of a run is dashed, and the second solid.</p>")
    for name, title in BY_TURN.items():
        halves = [(turn_curve(group, name, half), colour, not half) for _, group, colour in groups for half in (0, 1)]
        body.append(chart(title, "turn", halves))
    body.append("<h2>Sample episodes</h2><p>Orange tokens are likelier to the agent than to its teacher, and blue ones")
    body.append("less likely. What follows the thought is grey. Hover for a token's term of the KL.</p>")
    for run in runs:
        for which, episodes in run["samples"].items():
            strongest = max([0.05] + [abs(kl) for e in episodes for turn in e["turns"] for kl in turn["token_kl"]])
            body.append("<details open>" if which == "last" and run is runs[0] else "<details>")
            body.append(f"<summary>{escape(run['name'])}, {escape(which)} iteration</summary>")
            body += [*(episode_table(episode, strongest) for episode in episodes), "</details>"]
    head = f'<!doctype html><html lang="en"><meta charset="utf-8">{GENERATOR}<title>gtr-turbo</title>'
    return head + f"<style>{STYLE}</style>" + "\n".join(body) + "</html>"


def main() -> None:
    parser = cli.Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="folders that train.py wrote")
    parser.add_argument("--out", type=Path, help="the page to write (default: report.html in the first run)")
    args = parser.parse_args()
    out = args.out or args.runs[0] / "report.html"
    try:
        if out.exists() and (out.is_dir() or GENERATOR.encode() not in out.read_bytes()):
            raise UserError(f"--out {out} exists and is not a report, so it is not overwritten")
        text = page([read_run(folder) for folder in args.runs])
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(text, encoding="utf-8")
    except (UserError, OSError) as error:
        cli.fail(f"error: {error}")
    print(json.dumps({"out": str(out), "runs": len(args.runs)}))


if __name__ == "__main__":
    main()
