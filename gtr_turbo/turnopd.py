"""TurnOPD's two controllers: how deep training episodes go, and how much each turn weighs in the loss.

Both read whole batches, which every rank holds. Turns are counted from 0, and iterations from 1.
"""

import math
from dataclasses import dataclass
from typing import Any

from gtr_turbo.config import Config
from gtr_turbo.records import Episode, by_depth, mean

FIRST_PROBES, PROBE_EVERY = 3, 8  # a probe is an iteration that plays to the full depth, to measure the right one
COVERED, LEAST_SUCCESSES, MEMORY = 0.8, 8, 0.7


def nearest(x: float) -> int:
    return math.floor(x + 0.5 + 1e-6)  # halves round up, also those that an epsilon has left just short


def effective_depth(kl: list[float], survivors: list[int]) -> int:
    """H_eff = round(sum(t m_t) / (sum(m_t) + 1e-8)), where m_t = max(K_t, 0) n_t / n_0."""
    mass = [max(k, 0) * n / survivors[0] for k, n in zip(kl, survivors, strict=True)]
    return nearest(sum(t * m for t, m in enumerate(mass)) / (sum(mass) + 1e-8))


def coverage_depth(ends: list[int], before: int) -> int:
    """H_cov: the least turn by which 80% of the successful episodes have ended. With under 8, it stays as it was."""
    return before if len(ends) < LEAST_SUCCESSES else sorted(ends)[math.ceil(COVERED * len(ends) - 1e-9) - 1]


@dataclass(frozen=True)
class Depth:
    """The depth controller's state. Each line of metrics.jsonl holds it, and a resumed run reads it from there."""

    average: float | None = None  # Hbar
    coverage: int = 0  # H_cov

    @staticmethod
    def restored(metrics: list[dict[str, Any]]) -> "Depth":
        return Depth(**metrics[-1].get("depth", {})) if metrics else Depth()

    def probed(self, kl: list[float], survivors: list[int], successes_end: list[int]) -> "Depth":
        """Hbar = 0.7 Hbar + 0.3 max(H_eff, H_cov). The first probe sets it."""
        coverage = coverage_depth(successes_end, self.coverage)
        now = max(effective_depth(kl, survivors), coverage)
        return Depth(now if self.average is None else MEMORY * self.average + (1 - MEMORY) * now, coverage)

    def after(self, episodes: list[Episode], cfg: Config, iteration: int) -> "Depth":
        """The state after an iteration's episodes. Only a probe changes it."""
        profile = by_turn(episodes)
        if not (controlled(cfg) and is_probe(iteration) and math.isfinite(sum(profile["kl"]))):
            return self
        return self.probed(profile["kl"], profile["survivors"], [len(e.turns) - 1 for e in episodes if e.success])

    def cap(self, cfg: Config, iteration: int, limit: int) -> int:
        """The most turns of a training episode: clip(round(Hbar) + 1, 2, limit), or TCOD's 1 + floor(step / eta)."""
        if cfg.schedule == "tcod":
            return min(1 + iteration // cfg.tcod_eta, limit)
        if not controlled(cfg) or is_probe(iteration) or self.average is None:
            return limit
        return min(max(nearest(self.average) + 1, 2), limit)


def controlled(cfg: Config) -> bool:
    return cfg.schedule == "turnopd" and cfg.depth_control


def is_probe(iteration: int) -> bool:
    return iteration <= FIRST_PROBES or iteration % PROBE_EVERY == 0


def blend(cfg: Config, iteration: int) -> float:
    """a, which rises from 0 at the first iteration to 1 at the last."""
    return (iteration - 1) / max(1, cfg.iterations - 1) if cfg.schedule == "turnopd" and cfg.turn_weights else 0.0


def weigh_turns(episodes: list[Episode], a: float) -> None:
    """A token of turn t weighs (1 - a) / N + a / (T N_t), with N_t tokens in turn t, N in all and T turns."""
    depths = by_depth(episodes)
    tokens = [sum(turn.tokens for turn in turns) for turns in depths]
    for turns, count in zip(depths, tokens, strict=True):
        for turn in turns:
            turn.weight = (1 - a) / sum(tokens) + a / (len(depths) * count)


def by_turn(episodes: list[Episode]) -> dict[str, list]:
    """For each turn: mean token KL, the episodes that reach it, its fraction of the loss, repeats.

    A repeat is a reply that its episode has given before. It is easy to predict, so its KL is low for a bad reason.
    """
    depths, replies = by_depth(episodes), [episode.replies for episode in episodes]
    losses = [sum(turn.weight * turn.tokens * abs(turn.kl) for turn in turns) for turns in depths]
    return {
        "kl": [sum(t.kl * t.tokens for t in turns) / sum(t.tokens for t in turns) for turns in depths],
        "survivors": [len(turns) for turns in depths],
        "loss_share": [loss / (sum(losses) or 1) for loss in losses],
        "repeats": [mean(said[t] in said[:t] for said in replies if t < len(said)) for t in range(len(depths))],
    }


def summarise(episodes: list[Episode], depth: Depth) -> dict[str, Any]:
    """Distillation's metrics. `late_repeats`: the fraction of repeats in episodes' later halves."""
    replies = [episode.replies for episode in episodes]
    late = [said[t] in said[:t] for said in replies for t in range((len(said) + 1) // 2, len(said))]
    kl = mean(term for episode in episodes for turn in episode.turns for term in turn.token_kl)
    return {"teacher_kl": kl, "late_repeats": mean(late), "by_turn": by_turn(episodes), "depth": vars(depth)}
