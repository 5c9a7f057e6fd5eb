"""Compare runs, or folders of rollouts: as one self-contained page, a figure for a paper, or a table of all numbers.

    python report.py runs/points24                                 a page, with every curve and sample episodes
    python report.py runs/ppo-* runs/kl-* --out figure.pdf         or .svg or .png; --metrics chooses its panels
    python report.py runs/ppo-* runs/kl-* --out numbers.csv
    python report.py runs/test                                     a folder that rollout.py wrote

Runs whose settings differ only in the seed are one arm. Each arm is compared with the first, seed by seed.
"""

import argparse
import csv
import io
import json
import math
from html import escape
from itertools import zip_longest
from pathlib import Path
from typing import Any

from envs import UserError
from envs.common import validation
from gtr_turbo import charts, cli, folders
from gtr_turbo.arms import Arm, Trial, arms_of, difference, markdown, read, table
from gtr_turbo.console import fail, say
from gtr_turbo.metrics import best

KINDS = ["html", "svg", "pdf", "png", "csv"]
KEYS = ["arm", "run", "seed", "iteration"]  # the first columns of a .csv
MARKS = [b'"generator" content="gtr-turbo"', b"<dc:title>gtr-turbo<", b"/Creator (gtr-turbo)", b"Software\0gtr-turbo"]
BY_TURN = {"kl": "KL", "survivors": "survivors", "loss_share": "share of the loss", "repeats": "repeated replies"}
HEAD = """<!doctype html><html lang="en"><meta charset="utf-8"><meta name="generator" content="gtr-turbo">
<title>gtr-turbo</title><style>
body{font:15px system-ui,sans-serif;max-width:1140px;margin:2em auto;padding:0 1em;color:#222}
svg{width:370px;height:auto;max-width:100%}.wide svg{width:820px}
td,th{padding:2px 10px;text-align:left;vertical-align:top}table{margin-bottom:1.5em}
code{white-space:pre-wrap;overflow-wrap:anywhere}img{max-width:168px}.rest{color:#777}</style>"""


def logged(arms: list[Arm]) -> list[str]:
    """The name of every number that any run has logged, in the order of metrics.jsonl."""
    lines = (line for arm in arms for trial in arm.trials for line in reversed(trial.lines))
    return list({name: None for line in lines for name, x in line.items() if isinstance(x, int | float)})


def numbers(arms: list[Arm]) -> str:
    """A row for each iteration of each run."""
    writer = csv.DictWriter(file := io.StringIO(), list(dict.fromkeys(KEYS + logged(arms))), extrasaction="ignore")
    writer.writeheader()
    for arm in arms:
        for trial in arm.trials:
            writer.writerows(line | {"arm": arm.label, "run": trial.name, "seed": trial.seed} for line in trial.lines)
    return file.getvalue()


# The page


def inline(figure: Any) -> str:
    svg = charts.rendered(figure, "svg").decode()
    return svg[svg.index("<svg") :]


def html_table(rows: list[list[str]]) -> str:
    cells = (("<th>" if i == 0 else "<td>").join(["", *map(escape, row)]) for i, row in enumerate(rows))
    return f"<table><tr>{'<tr>'.join(cells)}</table>"


def evaluations(trial: Trial) -> list[str]:
    """Its last evaluation with the interval and, for a run, that iteration and the best one."""
    if not trial.last:
        return []
    low, success, high = charts.with_interval(trial.last, "eval_success", trial.settings.get("tries", 1))
    cells = [f"{success:.1%}", f"{low:.1%} to {high:.1%}"]
    if trial.trained:
        top = best(trial.lines)
        cells += [str(trial.last["iteration"]), f"{top['best_eval_success']:.1%} at {top['best_iteration']}"]
    return cells


def overview(arms: list[Arm]) -> list[str]:
    """The comparison, what each arm is made of, and the runs' warnings."""
    body = ["<h1>gtr-turbo</h1>", html_table(table(arms))]
    if len(arms) > 1:
        body.append("<p>The interval over seeds holds the noise of training. That over deals holds only the luck of")
        body.append("the evaluation, so it speaks of these very models, and not of the method.</p>")
        body.append(f"<div class=wide>{inline(charts.figure(arms, ['eval_success']))}</div>")

    rows = [["arm", "settings", "folder", "success", "95% interval", "at iteration", "best"]]
    for arm in arms:
        rows += [[arm.label, arm.differs, trial.name, *evaluations(trial)] for trial in arm.trials]
    body.append(html_table(rows))

    for trial in (trial for arm in arms for trial in arm.trials):
        warnings = [(line["iteration"], text) for line in trial.lines for text in line.get("warnings", [])]
        body += [f"<h2>Warnings of {escape(trial.name)}</h2>"] if warnings else []
        body += [f"<div>iteration {iteration}: {escape(text)}</div>" for iteration, text in warnings]
    return body


def all_curves(arms: list[Arm]) -> list[str]:
    """A chart of every number that the runs have logged."""

    def chart(metric: str, x: str = "iteration") -> str:
        figure, axes = charts.small()
        charts.curves(axes, arms, metric, x)
        for index, arm in enumerate(arms if metric == "eval_success" else []):
            charts.draw(axes, charts.curve(arm, "teacher_success", x), index, dashed=True)
        return inline(figure)

    names = [name for name in logged(arms) if name != "iteration"]
    evaluated = [name for name in names if name.startswith(("eval_", "teacher_success"))]
    timed = [name for name in names if name.startswith(("seconds/", "minutes"))]
    body = ["<p>A band is the range over seeds or, for the success of a single run, its 95% interval.</p>"]
    if evaluated:
        body += ["<h2>Evaluation</h2><p>Beside the agent's success, its teacher's is dashed.</p>"]
        body += [chart("eval_success", "minutes"), *map(chart, evaluated)]
    body += ["<h2>Training</h2>", *(chart(name) for name in names if name not in evaluated + timed)]
    return [*body, "<h2>Time</h2>", *map(chart, timed)]


def curves_by_turn(arms: list[Arm]) -> list[str]:
    body = ["<h2>By turn</h2><p>The first half of a run is dashed, and the second solid.</p>"]
    for name, title in BY_TURN.items():
        figure, axes = charts.small()
        for index, arm in enumerate(arms):
            charts.draw(axes, charts.turn_curve(arm, name, half=0), index, dashed=True)
            charts.draw(axes, charts.turn_curve(arm, name, half=1), index)
        charts.label(axes, title, "turn")
        body.append(inline(figure))
    return body


def figures_of_rollouts(arms: list[Arm]) -> str:
    """Rollouts have no curves, so their numbers stand in a table."""
    trials = [trial for arm in arms for trial in arm.trials]
    rows = [["", *(trial.name for trial in trials)]]
    for name in logged(arms)[1:]:
        values = (trial.lines[0].get(name) for trial in trials)
        rows.append([name.removeprefix("eval_"), *("" if x is None else f"{round(x, 3):g}" for x in values)])
    return html_table(rows)


def episode_table(episode: dict[str, Any], strongest: float) -> str:
    rows, last_picture = [], None
    for turn in episode["turns"]:
        picture = f'<img alt="what the agent saw" src="data:image/png;base64,{escape(turn["picture"] or "")}">'
        picture, last_picture = picture if turn["picture"] not in (None, last_picture) else "", turn["picture"]
        reply = ""
        for i, (token, kl) in enumerate(zip_longest(turn["tokens"], turn["token_kl"], fillvalue=0)):
            shade = f"rgba({'213,94,0' if kl > 0 else '0,114,178'},{0.7 * math.sqrt(abs(kl) / strongest):.2f})"
            kind = "thought" if turn["thought"][0] <= i < turn["thought"][1] else "rest"
            reply += f'<span class="{kind}" style="background:{shade}" title="{kl:.3g}">{escape(str(token))}</span>'
        action = "none" if turn["action"] is None else f"<code>{escape(str(turn['action']))}</code>"
        prompt = f"<code class=rest>{escape(turn.get('prompt', ''))}</code>"
        rows.append(f"<tr><td>{picture}<td>{prompt}<td><code>{reply}</code><td>{action}<td>{turn['reward']:g}")
    outcome = "success" if episode["success"] else "failure"
    return f"<table><tr><th>{outcome}<th>prompt<th>reply<th>action<th>reward{''.join(rows)}</table>"


def page(arms: list[Arm]) -> str:
    trials = [trial for arm in arms for trial in arm.trials]
    body = overview(arms)
    if any(trial.trained for trial in trials):
        body += all_curves(arms)
    else:
        body.append(figures_of_rollouts(arms))
    if any("by_turn" in line for trial in trials for line in trial.lines):
        body += curves_by_turn(arms)

    body.append("<h2>Sample episodes</h2><p>Orange tokens are likelier to the agent than to its teacher, and blue ones")
    body.append("less likely. What follows the thought is grey. Hover for a token's distance from the teacher.</p>")
    for trial in trials:
        for which, episodes in trial.samples.items():
            strongest = max([0.05] + [abs(kl) for e in episodes for turn in e["turns"] for kl in turn["token_kl"]])
            body.append("<details open>" if trial is trials[0] and which != "first iteration" else "<details>")
            body.append(f"<summary>{escape(trial.name)}: {which}</summary>")
            body += [*(episode_table(episode, strongest) for episode in episodes), "</details>"]
    return validation.text(HEAD + "\n".join(body) + "</html>")


# The command


def is_report(path: Path) -> bool:
    """Whether a file is one that this script wrote, and so may write again."""
    contents = path.read_bytes() if path.is_file() else b""
    return contents.startswith(",".join(KEYS).encode()) or any(mark in contents for mark in MARKS)


def write(arms: list[Arm], out: Path, shown: list[str]) -> None:
    kind = out.suffix.lower().removeprefix(".")
    if out.exists() and not is_report(out):
        raise UserError(f"--out {out} exists and is not a report, so it is not overwritten")
    if kind not in KINDS:
        raise UserError(f"the name of --out {out} must end in one of .{', .'.join(KINDS)}")
    if kind == "html":
        contents = page(arms).encode()
    elif kind == "csv":
        contents = numbers(arms).encode()
    elif missing := [name for name in shown if name not in logged(arms)]:
        raise UserError(f"no run has logged {missing[0]}; --metrics takes any of: {' '.join(logged(arms))}")
    else:
        contents = charts.rendered(charts.figure(arms, shown), kind)
    out.parent.mkdir(parents=True, exist_ok=True)
    folders.replace(out, contents)


def main() -> None:
    parser = cli.Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="folders of train.py or of rollout.py")
    parser.add_argument("--out", type=Path, help="the file to write (default: report.html in the first folder)")
    parser.add_argument("--metrics", nargs="+", default=["eval_success"], help="the numbers that a figure shows")
    args = parser.parse_args()
    out = args.out or args.runs[0] / "report.html"
    try:
        arms = arms_of([read(folder) for folder in args.runs])
        write(arms, out, args.metrics)
    except (UserError, OSError) as error:
        fail(f"error: {error}")
    say(markdown(table(arms)))
    differences = {arm.label: found and vars(found) for arm in arms[1:] for found in [difference(arm, arms[0])]}
    print(json.dumps({"out": str(out), "runs": len(args.runs), "differences": differences}))


if __name__ == "__main__":
    main()
