"""EZPoints: make 12 from two cards, with + and * only. The rules are RL4VLM's."""

import random

from .common import cards
from .points24 import NUMBERS, Points24


class EZPoints(Points24):
    target, hand, signs, max_turns = 12, 2, "+*", 7
    action_names = [*NUMBERS, *"+*="]
    recipe = {}  # Points24's is for its own experiment
    nano_recipe = {
        "task_option": {"size": "112x56"},
        "processor_option": cards.CENTRED,
        "nano_spread": 0.1,
        "sft_steps": 45,
        "iterations": 20,
        "episodes": 256,
        "minibatches": 4,
        "lr": 5e-5,
        "final_lr": 5e-5,
        "warm_up": 0.15,
        "freeze_vision": False,
        "max_new_tokens": 24,
    }

    def __init__(self, train: bool = False, size: str = "300", text: bool = False) -> None:
        super().__init__(train, size, text=text)

    def deal(self, rng: random.Random) -> list[int]:
        first = rng.randint(2, 13)
        value = cards.value(first)
        return [first, 12 // value if 12 % value == 0 and rng.random() < 0.5 else 12 - value]
