"""The metrics of play, from episodes. This file needs no torch."""

import math
from collections import Counter, defaultdict
from typing import Any

from episodes import Episode, groups_of, mean, rows_of, turns_of


def wilson(share: float, n: int, z: float = 1.96) -> tuple[float, float]:
    """Wilson's 95% interval for a share of n trials."""
    centre, half = share + z * z / (2 * n), z * math.sqrt(share * (1 - share) / n + z * z / (4 * n * n))
    return max(0.0, (centre - half) / (1 + z * z / n)), min(1.0, (centre + half) / (1 + z * z / n))


def means(records: list[dict[str, Any]]) -> dict[str, float]:
    names = dict.fromkeys(name for record in records for name in record)
    return {name: mean(float(record[name]) for record in records if name in record) for name in names}


def summarise(episodes: list[Episode]) -> dict[str, Any]:
    """The metrics of play, over the episodes that their env did not lose. A return holds only the task's rewards."""
    ends = Counter(episode.end for episode in episodes)
    episodes = [episode for episode in episodes if episode.end != "error"]
    rows = rows_of(episodes)
    turns = turns_of(rows)
    parsed = [(row, turn) for row in rows for turn in row.turns if turn.action is not None]
    thoughts = {tuple(row.ids[turn.start + turn.thought[0] : turn.start + turn.thought[1]]) for row, turn in parsed}
    by_kind = defaultdict(list)
    if any("kind" in episode.info for episode in episodes):
        for episode in episodes:
            by_kind[str(episode.info.get("kind", "unknown"))].append(episode)
    kinds = sorted(by_kind.items())
    return {
        "episodes": len(episodes),
        "success": mean(episode.success for episode in episodes),
        "return": sum(turn.reward for turn in turns) / len(episodes),
        "turns": len(turns) / len(episodes),
        "reply_tokens": mean(turn.tokens for turn in turns),
        "format_rate": len(parsed) / len(turns),
        "distinct_thoughts": len(thoughts) / len(turns),
        "checks": means([turn.checks for turn in turns]),
        "scores": means([episode.info.get("scores", {}) for episode in episodes]),
        "by_kind": {kind: mean(e.success for e in some) for kind, some in kinds},
        "scores_by_kind": {kind: means([e.info.get("scores", {}) for e in some]) for kind, some in kinds},
        "ends": dict(sorted(ends.items())),
    }


def passed(episodes: list[Episode]) -> list[float]:
    """For each problem, its best success in any try. With k tries each, the mean of these is pass@k."""
    return [max(e.success for e in group) for group in groups_of([e for e in episodes if e.end != "error"])]


def verdicts(episodes: list[Episode]) -> list[str]:
    """Success, and any pass@k, in words. Tries at one problem are not independent, so the intervals count problems."""
    best, k = passed(episodes), max(map(len, groups_of(episodes)))
    shares = {"success": mean(e.success for e in episodes if e.end != "error")}
    if k > 1:
        shares[f"pass@{k}"] = mean(best)
    lines = []
    for name, share in shares.items():
        (low, high), over = wilson(share, len(best)), "problems" if k > 1 else "episodes"
        lines.append(f"{name} {share:.1%} (95% interval {low:.1%} to {high:.1%}) over {len(best)} {over}")
    return lines
