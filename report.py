"""Show how runs went and why their agents fail: as a page, a figure for a paper, or a table.

    python report.py runs/points24                              a page, with curves and episodes
    python report.py runs/ppo-* runs/kl-* --out figure.pdf      or .svg or .png; see --metrics
    python report.py runs/ppo-* runs/kl-* --out numbers.csv
    python report.py runs/test                                  a folder that rollout.py wrote

kl-1 and kl-2 are two seeds of the experiment kl. Each experiment is compared with the first.
"""

import argparse
import csv
import io
import json
import math
import re
from html import escape
from itertools import zip_longest
from pathlib import Path
from statistics import mean
from typing import Any

from envs import UserError
from envs.common import validation
from gtr_turbo import cli, folders
from gtr_turbo.cli import fail, say
from gtr_turbo.experiments import Experiment, Interval, Run, band, compare, figure, read, rendered
from gtr_turbo.metrics import Line, means

KINDS = ["html", "svg", "pdf", "png", "csv"]
COLUMNS = ["arm", "run", "seed", "iteration"]  # the first of a .csv, whose `arm` is the experiment
OURS = rb'^arm,run,seed,|("generator" content="|<dc:title>|/Creator \(|Software\0)gtr-turbo'
# The page leads with the first of these that were logged and change.
LEADING = "eval_success success eval_checks/.* teacher_kl eval_return return format_rate entropy"
HEAD = """<!doctype html><html lang="en"><meta charset="utf-8">
<meta name="generator" content="gtr-turbo"><title>gtr-turbo</title><style>
body{font:15px/1.4 system-ui,sans-serif;max-width:1100px;margin:2em auto;padding:0 1em;color:#222}
svg{zoom:1.6;height:auto;max-width:100%}img{width:200px}summary{cursor:pointer}.rest{color:#666}
td,th{padding:2px 16px 2px 0;text-align:left;vertical-align:top}table{margin-bottom:1em}
pre{white-space:pre-wrap;overflow-wrap:anywhere;max-height:12em;overflow:auto;margin:0}
section{display:grid;grid-template-columns:fit-content(200px) 2fr 2fr 1fr;gap:1em;margin:.5em 0}
section div+pre{display:flex;flex-direction:column-reverse} /* a long prompt shows its end */
article{border-top:1px solid #ccc;padding:.7em 0}article p{margin:0;max-height:6em;overflow:auto}
h1{font-size:1.5em;overflow-wrap:anywhere}</style>"""
EPISODES = """<h2>Evaluation episodes</h2><p>Failures come first, the commonest kind leading. Each
shows its last picture, prompt, reply and result. What follows a reply's thought is grey. In training,
orange tokens are likelier to the agent than to its teacher, and blue ones less likely.</p>"""


def logged(runs: list[Run]) -> dict[str, set[float]]:
    """The values of every number that any run has logged, in the order of metrics.jsonl."""
    values: dict[str, set[float]] = {}
    for line in (line for run in runs for line in reversed(run.lines)):
        for name, value in line.items():
            if isinstance(value, int | float) and name != "iteration":
                values.setdefault(name, set()).add(value)
    return values


def runs_of(experiments: list[Experiment]) -> list[Run]:
    return [run for experiment in experiments for run in experiment.runs]


def table(experiments: list[Experiment]) -> list[list[str]]:
    """Each experiment's final success and its difference from the first, in percent."""

    def span(ends: Interval | None) -> str:
        return f"{100 * ends[0]:+.1f} to {100 * ends[1]:+.1f}" if ends else ""

    def of_seed(run: Run, counted: list[Run]) -> str:
        low, success, high = (f"{100 * x:.1f}" for x in band(run, run.evaluation, "eval_success"))
        if not run.finished:
            return f"({success} at iteration {run.evaluation['iteration']})"
        if len(runs_of(experiments)) == 1:
            return f"{success} (95% interval {low} to {high})"
        return success if run in counted else f"({success} unpaired)"

    minus = f"minus {experiments[0].name}"
    rows = [["experiment", "success %", "by seed", minus, "95% over seeds", "95% over problems"]]
    for e in experiments:
        final = [100 * run.evaluation["eval_success"] for run in e.counted if run.finished]
        by_seed = ", ".join(of_seed(run, e.counted) for run in e.runs if run.evaluation)
        row = [e.name, f"{mean(final):.1f}" if final else "", by_seed]
        if found := e.difference:
            row += [f"{100 * found.mean:+.1f}", span(found.over_seeds), span(found.over_problems)]
        else:
            row += [e.unpaired and f"not paired: {e.unpaired}", "", ""]
        rows.append(row)
    return rows if len(experiments) > 1 else [row[:3] for row in rows]


def markdown(rows: list[list[str]]) -> str:
    rows = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def numbers(experiments: list[Experiment]) -> str:
    """A .csv, with a row for each iteration of each run."""
    names = list(logged(runs_of(experiments)))
    rows: list[list[Any]] = [COLUMNS + names]
    for e in experiments:
        for run in e.runs:
            start = [e.name, run.folder.name, run.seed]
            rows += [[*start, line["iteration"], *map(line.get, names)] for line in run.lines]

    def as_text(cell: Any) -> Any:
        """A spreadsheet would take a name that starts like a formula for one."""
        return re.sub(r"^(?=[-=+@\t\r])", "'", cell) if isinstance(cell, str) else cell

    csv.writer(file := io.StringIO()).writerows(map(as_text, row) for row in rows)
    return file.getvalue()


# The page


def html_table(rows: list[list[str]]) -> str:
    header, *others = ([escape(cell) for cell in row] for row in rows)
    body = "".join("<tr><td>" + "<td>".join(row) for row in others)
    return f"<table><tr><th>{'<th>'.join(header)}{body}</table>"


def details(summary: str, contents: str, shown: bool = False) -> str:
    start = f"<details{' open' * shown}><summary>{escape(summary)}</summary>"
    return f"{start}{contents}</details>" if contents else ""


def charts(experiments: list[Experiment], names: list[str], x: str = "iteration") -> str:
    if not names:
        return ""
    svg = rendered(figure(experiments, names, x), "svg").decode()
    return svg[svg.index("<svg") :]


def image(png: str | None) -> str:
    return f'<img alt="observation" src="data:image/png;base64,{escape(png)}">' if png else ""


def turn_html(turn: Line, strongest: float) -> str:
    """A turn's prompt, reply and result, side by side. Each token is shaded by its KL."""
    reply = ""
    for i, (token, kl) in enumerate(zip_longest(turn["tokens"], turn["token_kl"], fillvalue=0)):
        colour, depth = "213,94,0" if kl > 0 else "0,114,178", 0.7 * math.sqrt(abs(kl) / strongest)
        kind = "thought" if turn["thought"][0] <= i < turn["thought"][1] else "rest"
        shade = f'style="background:rgba({colour},{depth:.2f})" title="{kl:.3g}"'
        reply += f"<span class={kind} {shade}>{escape(str(token))}</span>"
    result = [f"action: {turn['action']}", f"reward: {turn['reward']:g}"]
    result += [f"{'✓' if ok else '✗'} {name}" for name, ok in turn.get("checks", {}).items()]
    cells = [escape(turn.get("prompt", "")), reply, escape("\n".join(result))]
    return "".join(f"<pre>{cell}</pre>" for cell in cells)


def episode_html(episode: Line, strongest: float) -> str:
    """How it ended, its checks, and its last picture and turn. All its turns fold away."""
    turns = episode["turns"]
    outcome = {None: "Episode", 0: "Failure", 1: "Success"}.get(episode["success"], "In part")
    facts = [f"actions: {' '.join(str(turn['action']) for turn in turns)}"]
    checks = means(check for turn in turns for check in turn.get("checks", {}).items())
    facts += [f"{name}: {passed:.0%} passed" for name, passed in checks.items()]
    facts += [f"{name}: {x}" for name, x in episode.get("info", {}).items() if name != "success"]

    html = f"<article><b>{outcome}:</b> {escape(episode.get('diagnosis', ''))}"
    html += f"<p class=rest>{escape(' · '.join(facts))}</p>"
    picture = episode["picture"] if "picture" in episode else turns[-1]["picture"]
    last = "".join(turn_html(turn, strongest) for turn in turns[-1:])
    html += f"<section><div>{image(picture)}</div>{last}</section>"
    rows = [f"<div>{image(turn['picture'])}</div>{turn_html(turn, strongest)}" for turn in turns]
    return html + details("Turn by turn", f"<section>{''.join(rows)}</section>") + "</article>"


def episodes_html(episodes: list[Line]) -> str:
    kls = [abs(kl) for e in episodes for turn in e["turns"] for kl in turn["token_kl"]]
    return "".join(episode_html(episode, max([0.05, *kls])) for episode in episodes)


def page(experiments: list[Experiment]) -> str:
    runs = runs_of(experiments)
    values = logged(runs)
    changing = [name for name in values if len(values[name]) > 1]
    leading = [name for like in LEADING.split() for name in changing if re.fullmatch(like, name)]
    leading = leading[: 6 - any(e.difference for e in experiments)]

    played = (f"{e.runs[0].settings['task']} with {e.runs[0].model}" for e in experiments)
    body = [f"<h1>{escape('; '.join(dict.fromkeys(played)))}</h1>", html_table(table(experiments))]
    for run in runs:
        said = [(line["iteration"], text) for line in run.lines for text in line.get("warnings", [])]
        shown = "".join(f"<div>iteration {i}: {escape(text)}</div>" for i, text in said)
        body.append(details(f"Warnings of {run.folder.name} ({len(said)})", shown, len(said) < 4))
    constant = ", ".join(f"{name} {min(xs):.4g}" for name, xs in values.items() if len(xs) == 1)
    body += [charts(experiments, leading), f"<p class=rest>One value: {escape(constant)}", EPISODES]
    for e in experiments:
        for run in e.runs:
            shown = episodes_html(run.samples.get("evaluation", []))
            shown = shown or "<p>This run kept no episodes of an evaluation.</p>"
            body.append(details(run.folder.name, shown, run is e.runs[0]))

    body.append("<h2>More</h2>")
    for run in runs:
        for which in ("first", "last"):
            shown = episodes_html(run.samples.get(which, []))
            body.append(details(f"Training episodes of {run.folder.name}, {which} iteration", shown))
    others = [name for name in changing if name not in leading]
    of_turns = {name: 0 for run in runs for x in run.by_turn for name in x if name != "turn"}
    timed = ["eval_success"] * ("eval_success" in changing and "minutes" in values)
    body.append(details("Other charts", charts(experiments, others)))
    body.append(details("Success by minutes of training", charts(experiments, timed, "minutes")))
    body.append(details("Distillation, by turn", charts(experiments, list(of_turns), "turn")))
    return validation.text(HEAD + "\n".join(body) + "</html>")


# The command


def write(experiments: list[Experiment], out: Path, shown: list[str]) -> None:
    kind, known = out.suffix.lower().removeprefix("."), logged(runs_of(experiments))
    if out.exists() and not (out.is_file() and re.search(OURS, out.read_bytes())):
        raise UserError(f"--out {out} exists and is not a report, so it is not overwritten")
    if kind not in KINDS:
        raise UserError(f"the name of --out {out} must end in one of .{', .'.join(KINDS)}")
    if kind == "html":
        contents = page(experiments).encode()
    elif kind == "csv":
        contents = numbers(experiments).encode()
    elif missing := [name for name in shown if name not in known]:
        raise UserError(f"no run has logged {missing[0]}; --metrics takes: {' '.join(known)}")
    else:
        contents = rendered(figure(experiments, shown), kind)
    out.parent.mkdir(parents=True, exist_ok=True)
    folders.replace(out, contents)


def main() -> None:
    parser = cli.Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run, or rollouts")
    parser.add_argument("--out", type=Path, help="default: report.html in the first folder")
    parser.add_argument("--metrics", nargs="+", default=["eval_success"], help="a figure's panels")
    args = parser.parse_args()
    out = args.out or args.runs[0] / "report.html"
    try:
        experiments = compare([read(folder) for folder in args.runs])
        write(experiments, out, args.metrics)
    except (UserError, OSError) as error:
        fail(f"error: {error}")
    say(markdown(table(experiments)))
    differences = {e.name: e.difference and vars(e.difference) for e in experiments[1:]}
    print(json.dumps({"out": str(out), "runs": len(args.runs), "differences": differences}))


if __name__ == "__main__":
    main()
