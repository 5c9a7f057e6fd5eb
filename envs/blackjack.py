"""Blackjack, by Gymnasium's rules: an infinite deck, and a dealer who stands on every 17."""

import functools
import json
import random
from typing import Any

from .common import cards
from .common.task import Observation, Options, Start, Step, Task, read_json

RULES = (
    "Play blackjack: get closer to 21 than the dealer, without going over. An ace counts 1 or 11, and a face card 10. "
    "The dealer draws up to 17. In a picture, the dealer's cards are above yours. Reply with one JSON object that has "
    'the keys "dealer" (the open card\'s value), "cards" (the values of yours), "thoughts" and "action", which is hit '
    "or stand."
)
DRAWS = [cards.value(rank) for rank in range(1, 14)]


def total(hard: int, ace: bool) -> int:
    """A hand's worth, from its sum with aces as 1."""
    return hard + 10 if ace and hard <= 11 else hard


def held(hand: list[cards.Card]) -> tuple[int, bool]:
    return sum(cards.value(rank) for rank, _ in hand), any(rank == 1 for rank, _ in hand)


@functools.cache
def standing(mine: int, hard: int, ace: bool) -> float:
    """The expected reward of standing on a total, against a dealer who holds this much so far."""
    theirs = total(hard, ace)
    if theirs < 17:
        return sum(standing(mine, hard + draw, ace or draw == 1) for draw in DRAWS) / 13
    return 1.0 if theirs > 21 else float((mine > theirs) - (mine < theirs))


@functools.cache
def best(hard: int, ace: bool, dealer: int) -> tuple[float, str]:
    """The expected reward under the best policy, and its action."""
    if hard > 21:
        return -1.0, "stand"
    hit = sum(best(hard + draw, ace or draw == 1, dealer)[0] for draw in DRAWS) / 13
    return max((standing(total(hard, ace), dealer, dealer == 1), "stand"), (hit, "hit"))


class Blackjack(Task):
    max_turns, luck, action_names = 21, True, ("hit", "stand")
    nano_recipe = {
        "task_option": {"size": "112x56"},
        "processor_option": cards.CENTRED,
        "nano_spread": 0.1,
        "sft_steps": 600,
        "iterations": 8,
        "lr": 3e-5,
        "warm_up": 0.25,
        "episodes": 1024,
        "max_new_tokens": 32,
        "eval_episodes": 2000,
    }

    def __init__(self, size: str = "300", text: bool = False) -> None:
        self.picture_size, self.text = cards.picture_size(str(size)), text

    def draw(self) -> cards.Card:
        return self.rng.randint(1, 13), self.rng.randrange(4)

    def reset(self, *, seed: int | None = None, options: Options = None) -> Start:
        self.rng, self.turn = random.Random(seed), 0
        self.dealer, self.player = [self.draw(), self.draw()], [self.draw(), self.draw()]
        return self.observe(), {}

    def observe(self) -> Observation:
        if self.text:
            mine = " ".join(cards.NAMES[rank] for rank, _ in self.player)
            return Observation(f"{RULES}\nThe dealer shows: {cards.NAMES[self.dealer[0][0]]}\nYou hold: {mine}")
        return Observation(RULES, [cards.table([[self.dealer[0], (0, 0)], self.player], self.picture_size, columns=4)])

    def step(self, action: str | None) -> Step:
        self.turn += 1
        reward, terminated = -1.0, False
        if action == "hit":
            self.player.append(self.draw())
            terminated = held(self.player)[0] > 21
            reward = -1.0 if terminated else 0.0
        elif action == "stand":
            while total(*held(self.dealer)) < 17:
                self.dealer.append(self.draw())
            reward, terminated = standing(total(*held(self.player)), *held(self.dealer)), True
        return self.observe(), reward, terminated, self.turn >= self.max_turns, {"success": reward > 0}

    def seen(self) -> dict[str, Any]:
        return {"dealer": cards.value(self.dealer[0][0]), "cards": [cards.value(rank) for rank, _ in self.player]}

    def demonstrate(self) -> str:
        hard, ace = held(self.player)
        thoughts = f"I have a {'soft' if total(hard, ace) > hard else 'hard'} {total(hard, ace)}"
        return json.dumps({**self.seen(), "thoughts": thoughts, "action": best(hard, ace, self.seen()["dealer"])[1]})

    def judge(self, reply: str) -> dict[str, bool]:
        fields = read_json(reply)
        return {"cards_read": all(fields.get(key) == value for key, value in self.seen().items())}

    def phrases(self) -> list[str]:
        reply = ['{"dealer": ', ', "cards": [', '], "thoughts": "', "I have a soft ", "I have a hard "]
        reply += ['", "action": "', '"}', "hit", "stand", ", "]
        return [RULES, *reply, "\nThe dealer shows: ", "\nYou hold: ", *map(str, range(10, 22))]
