"""What a run tells its user: its metrics, warnings, dashboards and sample episodes."""

import datetime
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from operator import itemgetter
from pathlib import Path
from typing import Any

from envs import UserError
from gtr_turbo.cli import RANK
from gtr_turbo.config import Config
from gtr_turbo.records import Episode, Picture, Row, Turn, groups_of, mean, png_base64, rows_of, turns_of

Line = dict[str, Any]
Decode = Callable[[list[int]], str]
ENDS = {"done": "the task", "truncated": "the turn limit", "overflow": "--context", "error": "an error"}
ROUNDING_LIMIT = 0.1  # the fraction of ratios that may leave the clip by rounding alone
SHOWN = {  # in an iteration's line on the terminal
    "success": ".1%", "return": ".2f", "format_rate": ".0%", "tool_calls": ".2f",
    "tool_failures": ".2f", "teacher_kl": ".4f", "teacher_share": ".0%", "logprob_gap": ".1e",
    "eval_success": ".1%", "teacher_success": ".1%",
}  # fmt: skip

# The metrics of a rollout


def wilson(p: float, n: int, z: float = 1.96) -> tuple[float, float]:
    """Wilson's 95% interval for a fraction p of n trials."""
    centre = (p + z * z / (2 * n)) / (1 + z * z / n)
    half = z * math.sqrt(p * (1 - p) / n + z * z / (4 * n * n)) / (1 + z * z / n)
    return max(0.0, centre - half), min(1.0, centre + half)


def means(pairs: Iterable[tuple[Any, float | None]]) -> dict[Any, float]:
    """The mean value of each key. None means "does not apply", and is left out."""
    values = defaultdict(list)
    for key, value in pairs:
        if value is not None:
            values[key].append(value)
    return {key: mean(some) for key, some in values.items()}


def judged(episodes: list[Episode]) -> list[Episode]:
    """Those with a success to count. There are none if the task has no notion of success."""
    found = [episode for episode in episodes if episode.success is not None]
    played = [episode for episode in found if episode.end not in ("error", "overflow")]
    return found if played or len(found) == len(episodes) else []


def mean_scores(episodes: list[Episode]) -> dict[str, float]:
    """The task's own scores. An episode that was not played, or only called tools, scores 0."""
    infos = [e.info for e in episodes if e.rows]
    scores = [i.get("scores", {}) for i in infos if "scores" in i or "tool_calls" not in i]
    pairs = [pair for some in scores for pair in some.items()]
    zeros = [(name, 0.0) for name in means(pairs)]
    return means(pairs + zeros * (len(episodes) - len(scores)))


def kind_of(episode: Episode) -> str:
    return str(episode.info.get("kind", "unknown"))


def summarise(episodes: list[Episode]) -> Line:
    """The metrics of a rollout. An episode that could not be played counts as a failure."""
    turns = turns_of(rows_of(episodes))
    parsed = [(row, t) for row in rows_of(episodes) for t in row.turns if t.action is not None]
    thoughts = {tuple(row.ids[t.start : t.end][slice(*t.thought)]) for row, t in parsed}
    kinds = sorted(set(map(kind_of, episodes))) if any("kind" in e.info for e in episodes) else []
    successes = [(kind_of(e), e.success or 0.0) for e in judged(episodes)]
    rewarded = [e for e in episodes if not e.info.get("unscored")]
    return {
        "episodes": len(episodes),
        "success": mean(success for _, success in successes) if successes else None,
        "return": mean(sum(turn.reward for turn in e.turns) for e in rewarded),
        "turns": len(turns) / len(episodes),
        "reply_tokens": mean(turn.tokens for turn in turns),
        "thought_tokens": mean(turn.thought[1] - turn.thought[0] for turn in turns),
        "format_rate": len(parsed) / len(turns),
        "distinct_thoughts": len(thoughts) / len(turns),
        "checks": means(check for turn in turns for check in turn.checks.items()),
        "scores": mean_scores(episodes),
        "by_kind": means(sorted(successes)) if kinds else {},
        "scores_by_kind": {k: mean_scores([e for e in episodes if kind_of(e) == k]) for k in kinds},
        "ends": dict(sorted(Counter(e.end for e in episodes).items())),
        **means((name, e.info.get(name)) for name in ("tool_calls", "tool_failures") for e in episodes),
    }


def outcomes(episodes: list[Episode]) -> dict[str, float]:
    """The success on each problem, by its number or else its seed, for report.py to pair."""
    return means((str(e.options.get("problem", e.seed)), e.success) for e in judged(episodes))


def passed(episodes: list[Episode]) -> list[float]:
    """For each problem, its best success in any try. With k tries each, their mean is pass@k."""
    return [max(e.success or 0.0 for e in group) for group in groups_of(judged(episodes))]


def verdicts(episodes: list[Episode]) -> list[str]:
    """Success and any pass@k, in words. Tries are not independent, so intervals count problems."""
    summary, best = summarise(episodes), passed(episodes)
    if not best:
        return [f"return {summary['return']:.3g} over {len(episodes)} episodes"]
    k = max(map(len, groups_of(episodes)))
    figures = {"success": summary["success"]} | ({f"pass@{k}": mean(best)} if k > 1 else {})
    over = f"over {len(best)} {'problems' if k > 1 else 'episodes'}"
    interval = "(95% interval {:.1%} to {:.1%})".format
    return [f"{name} {p:.1%} {interval(*wilson(p, len(best)))} {over}" for name, p in figures.items()]


# The lines of metrics.jsonl


def status(metrics: list[Line], cfg: Config) -> str:
    line, recent = metrics[-1], metrics[1:][-cfg.eval_every :]
    parts = [f"{name} {line[name]:{SHOWN[name]}}" for name in SHOWN if line.get(name) is not None]
    if recent:
        work = sum(seconds for stage, seconds in line["seconds"].items() if stage != "evaluate")
        left = mean(sum(m["seconds"].values()) for m in recent) * (cfg.iterations - line["iteration"])
        parts.append(f"{line['episodes'] * line['turns'] / work:.1f} turns/s")
        parts.append(f"{datetime.timedelta(seconds=round(left))} left")
    return " | ".join([f"iteration {line['iteration']}/{cfg.iterations}", *parts])


def warnings(metrics: list[Line], cfg: Config, gap_limit: float) -> Iterator[str]:
    """Each way in which the last iteration looks wrong."""
    line = metrics[-1]
    for ends in filter(None, [line.get("eval_ends"), line["iteration"] and line.get("ends")]):
        for end, what in (("error", "could not be played"), ("overflow", "outgrew --context")):
            if ends.get(end, 0) > sum(ends.values()) / 10:
                yield f"{ends[end]} of {sum(ends.values())} episodes {what}, and count as failures"
    if line["iteration"] == 0:
        if line["success"] is not None and line["success"] < 0.05 and not cfg.distils:
            advice = "raise --sft-steps, or give --demos or a better --model"
            if not cfg.sft_steps:
                advice = "read its replies with rollout.py and report.py, and try easier problems or a better --model"
            yield f"at the start the agent succeeds on less than 5% of episodes, and the method may fail; {advice}"
        return
    if line["logprob_gap"] > gap_limit:
        yield f"sampler and trainer have drifted apart, by {line['logprob_gap']:.3g} on a token's log-prob"
    if line.get("corrector_skipped", 0) > line["episodes"] * line["turns"] / 10:
        yield f"the corrector gave no usable answer for {line['corrector_skipped']} turns"
    if line.get("masked", 0) > 0.5:
        yield f"{line['masked']:.0%} of episodes ran out of tokens, and teach nothing; see --max-new-tokens"
    if line.get("flat_groups") == 1:
        advice = "all were right" if line["success"] == 1 else "try other problems, or a higher --temperature"
        yield f"within each group all episodes earned the same, so the reward taught nothing; {advice}"
    if line.get("thought_tokens") == 0 and cfg.guidance != "none" and cfg.scope == "thought":
        yield "every thought was empty: the agent acts at once, so there is no thought of its own to guide"
    if line.get("rounding_clip_fraction", 0) >= ROUNDING_LIMIT:
        advice = "use a finer --dtype (float16, then float32), or a higher --temperature"
        yield f"rounding alone puts {line['rounding_clip_fraction']:.0%} of the ratios outside the clip; {advice}"
    recent = [earlier.get("teacher_share", 1) for earlier in metrics[2:][-3:]]  # the first teacher is the agent
    if len(recent) == 3 and max(recent) < 0.01:
        yield "for three iterations the teacher has given under 1% of the learning signal; raise --beta, or it is idle"
    if line["skipped_steps"]:
        yield f"{line['skipped_steps']} optimiser steps were skipped, as their gradient was not finite"

    # Collapse. Shallower episodes would not compare, and a fraction under 2% halves by chance.
    start = next(m for m in metrics[1:] if m.get("cap") == line.get("cap"))
    before, now = start | start["checks"], line | line["checks"]
    watched = ["distinct_thoughts", "format_rate", *start["checks"]]
    halved = [key for key in watched if before[key] >= 0.02 and now.get(key, 1) < before[key] / 2]
    fallen = [f"{key} {before[key]:.0%} -> {now[key]:.0%}" for key in halved]
    if fallen:
        yield f"thoughts may be collapsing; since iteration {start['iteration']}: {', '.join(fallen)}"


def scalars(line: Line, prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in line.items():
        if isinstance(value, dict):
            yield from scalars(value, f"{prefix}{name}/")
        elif isinstance(value, int | float):
            yield prefix + name, value


class Dashboards:
    """TensorBoard, and Weights & Biases if asked for. Both get every number of metrics.jsonl."""

    def __init__(self, cfg: Config) -> None:
        self.cfg = cfg
        self.board: Any = None
        self.wandb: Any = None
        if cfg.wandb and RANK == 0:
            import wandb

            name = Path(cfg.out, ".wandb-id")  # kept, so that a resumed run keeps its chart
            known = (name.read_text() or None) if name.exists() else None
            try:
                self.wandb = wandb.init(project=cfg.wandb, dir=cfg.out, id=known, resume="allow", config=vars(cfg))
            except wandb.Error as error:
                raise UserError(f"Weights & Biases cannot start: {error}") from None
            name.write_text(self.wandb.id)

    def write(self, line: Line) -> None:
        if RANK == 0:
            from tensorboard.summary import Writer

            self.board = self.board or Writer(str(Path(self.cfg.out, "tensorboard")))
            for name, value in scalars(line):
                self.board.add_scalar(name, value, line["iteration"])
            self.board.flush()
        if self.wandb:
            self.wandb.log(dict(scalars(line)), step=line["iteration"], commit=True)

    def close(self) -> None:
        """If an exception is on its way out, Weights & Biases shows the run as failed."""
        if self.board:
            self.board.close()
        if self.wandb:
            self.wandb.finish(exit_code=int(sys.exception() is not None))


# Sample episodes, for report.py


def diagnosis(episode: Episode) -> str:
    """How an episode ended, and what went wrong in any of its turns."""
    turns = episode.turns
    found = [f"ended by {ENDS[episode.end]}"]
    if any(turn.cut for turn in turns):
        found.append("a reply ran out of tokens")
    if any(turn.action is None for turn in turns):
        found.append("a reply did not parse")
    failed = {name for turn in turns for name, passed in turn.checks.items() if passed == 0}
    return "; ".join(found + [f"{name} failed" for name in sorted(failed)])


def samples(episodes: list[Episode], decode: Decode | None = None, count: int = 4) -> list[Line]:
    """Some episodes to show: failures first, and a quarter successes if there are both.

    Each diagnosis gets its turn, the commonest first, and shows a problem only once.
    """
    alike = defaultdict(list)
    for episode in episodes:
        alike[episode.success == 1, diagnosis(episode)].append(episode)

    ranked: dict[bool, list[tuple[int, Episode, str]]] = {False: [], True: []}
    for (success, said), some in sorted(alike.items(), key=lambda item: -len(item[1])):
        said += f" (as in {len(some)} of {len(episodes)} episodes)"
        ranked[success] += [(rank, group[0], said) for rank, group in enumerate(groups_of(some))]
    failures, successes = (sorted(some, key=itemgetter(0)) for some in ranked.values())
    successes = successes[: max(count // 4, count - len(failures))]

    shown = []
    for _, episode, said in failures[: count - len(successes)] + successes:
        rows = [*episode.rows, episode.last] if episode.last else episode.rows
        picture = thumbnail([picture for row in rows for picture in row.pictures])
        turns = [sample_turn(row, turn, decode) for row in episode.rows for turn in row.turns]
        about = {"success": episode.success, "diagnosis": said, "info": episode.info}
        shown.append(about | {"picture": picture, "turns": turns})
    return shown


def thumbnail(pictures: list[Picture]) -> str | None:
    """The last of some pictures, as a small PNG in base64."""
    if not pictures:
        return None
    image = pictures[-1].image.copy()
    image.thumbnail((300, 300))
    return png_base64(image)


def sample_turn(row: Row, turn: Turn, decode: Decode | None) -> Line:
    """A turn as text and a small picture. Without `decode`, its reply is in one piece."""
    shown = {name: getattr(turn, name) for name in ("prompt", "action", "reward", "checks")}
    shown["picture"] = thumbnail(row.pictures[: turn.pictures])
    if not decode:
        return shown | {"tokens": [turn.text], "thought": (0, 1), "token_kl": []}
    reply = row.ids[turn.start : turn.end]
    tokens = [decode([token]) for token in reply]
    if "\ufffd" in "".join(tokens):  # a character of several tokens goes with the last of them
        texts = [decode(reply[:end]).rstrip("\ufffd") for end in range(len(reply) + 1)]
        tokens = [after[len(before) :] for before, after in pairwise(texts)]
    return shown | {"tokens": tokens, "thought": turn.thought, "token_kl": turn.token_kl}
