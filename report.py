"""Write one self-contained HTML page about runs, with their curves and sample episodes, or about rollouts.

    python report.py runs/points24
    python report.py runs/kl-* runs/ppo-* --out compare.html
    python report.py runs/test          a folder that rollout.py wrote

Runs whose settings differ only in the seed share a line, their mean, inside a band from the lowest to the highest.
A single run's success has its 95% interval as the band.
"""

import argparse
import json
import math
from html import escape
from itertools import accumulate, zip_longest
from pathlib import Path
from statistics import mean
from typing import Any

from envs import UserError
from envs.common import edge
from envs.common.files import load_json, load_lines
from gtr_turbo import cli, config, folders, records
from gtr_turbo.charts import Curve, banded, chart
from gtr_turbo.console import fail
from gtr_turbo.metrics import best, chosen, sample, summarise, verdicts, wilson

Run = dict[str, Any]
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#882255"]
METRICS = ["success", "return", "teacher_kl", "entropy", "distinct_thoughts", "format_rate", "turns"]
METRICS += ["clip_fraction", "approx_kl", "explained_variance", "reference_kl", "thought_kl", "logprob_gap"]
METRICS += ["cap", "late_repeats"]
NESTED = ["checks", "scores", "eval_checks", "eval_scores"]  # each holds a task's own measures
BY_TURN = {"kl": "KL", "survivors": "survivors", "loss_share": "share of the loss", "repeats": "repeated replies"}
GENERATOR = '<meta name="generator" content="gtr-turbo">'
STYLE = """body{font:15px system-ui,sans-serif;max-width:1140px;margin:2em auto;padding:0 1em;color:#222}
svg{width:360px;max-width:100%;margin:8px}td,th{padding:2px 10px;text-align:left;vertical-align:top}
code{white-space:pre-wrap;overflow-wrap:anywhere}img{max-width:168px}.rest{color:#777}table{margin-bottom:1.5em}"""


def training_seconds(line: dict[str, Any]) -> float:
    """Evaluations are left out, so that how often a run evaluates does not slow its curves."""
    return sum(line["seconds"].values()) - line["seconds"].get("evaluate", 0)


def read_run(folder: Path) -> Run:
    if not (folder / "metrics.jsonl").is_file():
        raise UserError(f"{folder} holds no run: it has no metrics.jsonl")
    try:
        lines = edge.jsonable(list(load_lines(folder / "metrics.jsonl").values()))  # an older run may hold NaN
        settings = config.completed(load_json(folder / "config.json")["settings"])
        for line, seconds in zip(lines, accumulate(map(training_seconds, lines)), strict=True):
            line["minutes"] = seconds / 60
            line |= {f"{kind}: {name}": x for kind in NESTED for name, x in line.get(kind, {}).items()}
    except (KeyError, TypeError) as error:
        raise UserError(f"{folder}: metrics.jsonl or config.json is damaged: {error!r}") from None
    samples = {
        name: load_json(path) for name in ("first", "last") if (path := folder / f"samples/{name}.json").exists()
    }
    return {"name": folder.resolve().name, "settings": settings, "lines": lines, "samples": samples}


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
    lines = [line for run in runs for line in run["lines"] if line.get(metric) is not None]
    lines = [line for line in lines if line["iteration"] or metric.startswith(("eval_", "teacher_success"))]
    if len(runs) == 1 and metric in ("success", "eval_success", "teacher_success"):
        return [(line[x], *with_interval(line, metric, runs[0]["settings"]["group_size"])) for line in lines]
    points: dict[int, list[tuple[float, float]]] = {}
    for line in lines:
        points.setdefault(line["iteration"], []).append((line[x], line[metric]))
    return banded(points)


def with_interval(line: dict[str, Any], metric: str, group_size: int) -> tuple[float, float, float]:
    """The training episodes of a group share their problem, so they count as one trial."""
    ends, share = line.get("ends" if metric == "success" else "eval_ends", {}), line[metric]
    played = (sum(ends.values()) - ends.get("error", 0)) // (group_size if metric == "success" else 1)
    low, high = wilson(share, played) if played and 0 <= share <= 1 else (share, share)
    return low, share, high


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


def episode_table(episode: dict[str, Any], strongest: float) -> str:
    rows, last_picture = [], None
    for turn in episode["turns"]:
        picture = f'<img alt="what the agent saw" src="data:image/png;base64,{escape(turn["picture"] or "")}">'
        picture, last_picture = picture if turn["picture"] not in (None, last_picture) else "", turn["picture"]
        reply = ""
        for i, (token, kl) in enumerate(zip_longest(turn["tokens"], turn["token_kl"], fillvalue=0)):
            shade = f"rgba({'213,94,0' if kl > 0 else '0,114,178'},{0.7 * math.sqrt(abs(kl) / strongest):.2f})"
            kind = "thought" if turn["thought"][0] <= i < turn["thought"][1] else "rest"
            reply += f'<span class="{kind}" style="background:{shade}" title="KL {kl:.3g}">{escape(str(token))}</span>'
        action = "none" if turn["action"] is None else f"<code>{escape(str(turn['action']))}</code>"
        prompt = f"<code class=rest>{escape(turn.get('prompt', ''))}</code>"
        rows.append(f"<tr><td>{picture}<td>{prompt}<td><code>{reply}</code><td>{action}<td>{turn['reward']:g}")
    outcome = "success" if episode["success"] else "failure"
    return f"<table><tr><th>{outcome}<th>prompt<th>reply<th>action<th>reward{''.join(rows)}</table>"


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
    body.append("</table>")
    for run in runs:
        warnings = [(line["iteration"], text) for line in run["lines"] for text in line.get("warnings", [])]
        body += [f"<h2>Warnings of {escape(run['name'])}</h2>"] if warnings else []
        body += [f"<div>iteration {iteration}: {escape(text)}</div>" for iteration, text in warnings]

    def drawn(metric: str, x: str = "iteration") -> str:
        return chart(metric, x, [(curve(group, metric, x), colour, False) for _, group, colour in groups])

    body.append("<h2>Evaluation</h2><p>The agent is solid, and its teacher dashed and hollow. A band is the range over")
    body.append("seeds or, for the success of a single run, its 95% interval.</p>")
    for x in ("iteration", "minutes"):
        both = [
            (curve(group, m, x), colour, m != "eval_success")
            for _, group, colour in groups
            for m in ("eval_success", "teacher_success")
        ]
        body.append(chart("success in evaluation", x, both))
    own = sorted({name for run in runs for line in run["lines"] for name in line if ": " in name})
    body += [drawn(metric) for metric in ["eval_return", *own] if metric.startswith("eval_")]
    body += ["<h2>Training episodes</h2>", drawn("success", "minutes")]
    body += [drawn(metric) for metric in METRICS + own if not metric.startswith("eval_")]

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
    return document(body)


def rollouts_page(folder: Path) -> str:
    header = records.read_header(folder)
    episodes, _ = records.load(folder, header["tokenizer"])
    if not any(episode.rows for episode in episodes):
        raise UserError(f"{folder} holds no episodes")
    summary, settings = summarise(episodes), header["settings"]
    body = [f"<h1>{escape(settings['task'])}, played by {escape(settings['model'])}</h1>"]
    body += [*(f"<p>{line}</p>" for line in verdicts(episodes)), "<table>"]
    for name, value in summary.items():
        rounded = json.loads(json.dumps(value), parse_float=lambda number: round(float(number), 3))
        body += [f"<tr><th>{name}<td>{escape(str(rounded))}"] if value != {} else []
    body.append("</table><h2>Sample episodes</h2>")
    if header["format"] == 1:
        body.append("<p>Rollouts of format 1 hold no text, so only pictures, actions and rewards are shown.</p>")
    return document(body + [episode_table(sample(episode), 1) for episode in chosen(episodes, 20)])


def document(body: list[str]) -> str:
    head = f'<!doctype html><html lang="en"><meta charset="utf-8">{GENERATOR}<title>gtr-turbo</title>'
    return edge.text(head + f"<style>{STYLE}</style>" + "\n".join(body) + "</html>")


def main() -> None:
    parser = cli.Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="folders of train.py, or one of rollout.py")
    parser.add_argument("--out", type=Path, help="the page to write (default: report.html in the first run)")
    args = parser.parse_args()
    out = args.out or args.runs[0] / "report.html"
    try:
        if out.exists() and (out.is_dir() or GENERATOR.encode() not in out.read_bytes()):
            raise UserError(f"--out {out} exists and is not a report, so it is not overwritten")
        if len(args.runs) == 1 and (args.runs[0] / "rollouts.json").is_file():
            text = rollouts_page(args.runs[0])
        else:
            text = page([read_run(folder) for folder in args.runs])
        out.parent.mkdir(parents=True, exist_ok=True)
        folders.replace(out, text)
    except (UserError, OSError) as error:
        fail(f"error: {error}")
    print(json.dumps({"out": str(out), "runs": len(args.runs)}))


if __name__ == "__main__":
    main()
