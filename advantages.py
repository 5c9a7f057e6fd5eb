"""What each turn was worth: PPO's advantages by GAE, and GRPO's by comparison within a group."""

import numpy as np

from config import Config
from episodes import Episode, groups_of, mean, rows_of, turns_of


def gae(rewards: list[float], values: list[float], last: float, gamma: float, lam: float) -> list[float]:
    """A_t = d_t + gamma lambda A_(t+1), where d_t = r_t + gamma V_(t+1) - V_t, and `last` is V after the last turn."""
    advantages, running = [], 0.0
    for reward, value, following in reversed(list(zip(rewards, values, [*values[1:], last], strict=True))):
        running = reward + gamma * following - value + gamma * lam * running
        advantages.append(running)
    return advantages[::-1]


def ppo_advantages(episodes: list[Episode], cfg: Config) -> dict[str, float]:
    """Fill in each turn's value target and advantage.

    target    = V + GAE(r - beta K [reward placement]) + format reward
    advantage = standardise(target - V - beta K [advantage placement])
    """
    in_reward = cfg.beta if cfg.placement == "reward" else 0.0
    in_advantage = cfg.beta if cfg.placement == "advantage" else 0.0
    for episode in episodes:
        turns = episode.turns
        last = episode.last.turns[0].value if episode.last else 0.0  # the value of the future, if it was cut off
        rewards = [turn.reward - in_reward * turn.kl for turn in turns]
        gains = gae(rewards, [turn.value for turn in turns], last, cfg.gamma, cfg.gae_lambda)
        for turn, gain in zip(turns, gains, strict=True):
            format_reward = cfg.invalid_reward if turn.action is None else cfg.valid_reward
            turn.value_target = turn.value + gain + format_reward

    # Standardise over all turns of the iteration.
    turns = turns_of(rows_of(episodes))
    targets, values, kls = np.array([(turn.value_target, turn.value, turn.kl) for turn in turns]).T  # each [turns]
    raw = targets - values - in_advantage * kls
    for turn, advantage in zip(turns, (raw - raw.mean()) / (raw.std() + 1e-8), strict=True):
        turn.advantage = float(advantage)
    return {"explained_variance": float(1 - (targets - values).var() / (targets.var() + 1e-8))}


def group_returns(group: list[Episode]) -> list[float]:
    """Each episode's R. One that ran out of tokens gets 0, or the group's lowest if that is less, so it never gains."""
    lowest = min(episode.outcome for episode in group)
    return [lowest if episode.cut else episode.outcome for episode in group]


def grpo_advantages(episodes: list[Episode], cfg: Config) -> dict[str, float]:
    """Fill in each turn's advantage, by comparing its episode's return R with the others of its group.

    advantage = (R - the group's mean) / (the group's std + 1e-6) - beta K

    An episode that ran out of tokens has no weight in the loss, but counts in its group.
    """
    beta = 0.0 if cfg.placement == "loss" else cfg.beta
    spreads = []
    for group in groups_of(episodes):
        returns = np.array(group_returns(group))  # [group size]
        spreads.append(returns.std(ddof=1) if len(group) > 1 else 0.0)  # its env may have lost the others
        for episode, advantage in zip(group, (returns - returns.mean()) / (spreads[-1] + 1e-6), strict=True):
            for turn in episode.turns:
                turn.advantage = float(advantage) - beta * turn.kl
                turn.weight = 0.0 if episode.cut else 1.0
    return {"flat_groups": mean(float(spread < 1e-9) for spread in spreads), "masked": mean(e.cut for e in episodes)}
