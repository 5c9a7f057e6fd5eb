"""A conversation of your own: find a number by asking. Each observation tells only what is new.

python train.py --task examples/guess.py:Guess
"""

import json
import random
from typing import Any

from envs import Observation, Task

RULES = 'Find my number, from 1 to 7. Reply in JSON, with "thoughts" and then "action", which is your guess.'


class Guess(Task):
    conversation = True  # the model sees all its earlier turns
    max_turns = 3
    nano_recipe = {"sft_steps": 60, "iterations": 5, "episodes": 128, "max_new_tokens": 12, "eval_episodes": 200}

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Observation, dict]:
        self.number, self.low, self.high = random.Random(seed).randint(1, 7), 1, 7
        return Observation(RULES), {}

    def step(self, action: str | None) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        if action not in list("1234567"):
            return Observation("That is no guess."), 0.0, True, False, {"success": False}
        guess = int(action)
        if guess < self.number:
            self.low = max(self.low, guess + 1)
        if guess > self.number:
            self.high = min(self.high, guess - 1)
        found = guess == self.number
        return (
            Observation("Higher." if guess < self.number else "Lower."),
            float(found),
            found,
            False,
            {"success": found},
        )

    def demonstrate(self) -> str:
        return json.dumps({"thoughts": f"{self.low} to {self.high}", "action": (self.low + self.high) // 2})

    def phrases(self) -> list[str]:
        return [RULES, "Higher.", "Lower.", '{"thoughts": "', " to ", '", "action": ']
