"""What a run tells its user: a line an iteration, warnings, dashboards, and sample episodes for report.py."""

import datetime
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tensorboard.summary import Writer

import parallel
import report
from chat import Chat
from config import Config
from envs import UserError
from episodes import Episode, mean

Line = dict[str, Any]
SHOWN = {
    "success": ".1%",
    "return": ".2f",
    "format_rate": ".0%",
    "teacher_kl": ".4f",
    "logprob_gap": ".1e",
    "eval_success": ".1%",
    "teacher_success": ".1%",
}


def status(metrics: list[Line], cfg: Config) -> str:
    line, recent = metrics[-1], metrics[1:][-cfg.eval_every :]
    parts = [f"{name} {line[name]:{form}}" for name, form in SHOWN.items() if line.get(name) is not None]
    if recent:
        work = sum(seconds for stage, seconds in line["seconds"].items() if stage != "evaluate")
        left = mean(sum(m["seconds"].values()) for m in recent) * (cfg.iterations - line["iteration"])
        parts += [
            f"{line['episodes'] * line['turns'] / work:.1f} turns/s",
            f"{datetime.timedelta(seconds=round(left))} left",
        ]
    return " | ".join([f"iteration {line['iteration']}/{cfg.iterations}", *parts])


def warnings(metrics: list[Line], cfg: Config, gap_limit: float) -> Iterator[str]:
    """Each way in which the last iteration looks wrong."""
    line = metrics[-1]
    for ends in (line.get("eval_ends"), line["iteration"] and line.get("ends")):
        if ends and ends.get("error", 0) > sum(ends.values()) / 10:
            yield f"{ends['error']} of {sum(ends.values())} episodes could not be played, and are left out"
        if ends and ends.get("overflow", 0) > sum(ends.values()) / 10:
            yield f"{ends['overflow']} of {sum(ends.values())} episodes outgrew --context, and count as lost"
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
    if line.get("rounding_clip_fraction", 0) >= 0.1:
        advice = "use a finer --dtype (float16, then float32), or a higher --temperature"
        yield f"rounding alone puts {line['rounding_clip_fraction']:.0%} of the ratios outside the clip; {advice}"
    if line["skipped_steps"]:
        yield f"{line['skipped_steps']} optimiser steps were skipped, as their gradient was not finite"
    start = next(m for m in metrics[1:] if m.get("cap") == line.get("cap"))  # shallower episodes would not compare
    first, now = ({key: m[key] for key in ("distinct_thoughts", "format_rate")} | m["checks"] for m in (start, line))
    first = {key: share for key, share in first.items() if share >= 0.02}  # a lower one halves by chance
    fallen = [f"{key} {first[key]:.0%} -> {now[key]:.0%}" for key in first if now.get(key, 1) < first[key] / 2]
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
        self.board: Writer | None = None
        self.wandb: Any = None
        if cfg.wandb and parallel.RANK == 0:
            import wandb

            name = Path(cfg.out, ".wandb-id")  # kept, so that a resumed run goes on in the same chart
            known = (name.read_text() or None) if name.exists() else None
            name.touch()  # it also says that the folder wandb/ is ours
            try:
                self.wandb = wandb.init(project=cfg.wandb, dir=cfg.out, id=known, resume="allow", config=vars(cfg))
            except wandb.Error as error:
                raise UserError(f"Weights & Biases cannot start: {error}") from None
            name.write_text(self.wandb.id)

    def write(self, line: Line) -> None:
        if parallel.RANK == 0:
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


def samples(episodes: list[Episode], chat: Chat, count: int = 4) -> list[dict[str, Any]]:
    """A few episodes, as text and small pictures."""
    return [report.sample(episode, chat.decode) for episode in report.chosen(episodes, count)]
