"""A task of your own: say which of two bars is taller.

python train.py --task examples/taller.py:Taller
"""

import json
import random
from typing import Any

from PIL import Image

from envs import Observation, Task

QUESTION = 'Which bar is taller? Reply in JSON, with "thoughts" and then "action", which is left or right.'


class Taller(Task):
    max_turns = 1
    nano_recipe = {"sft_steps": 60, "iterations": 5, "episodes": 128, "max_new_tokens": 12, "eval_episodes": 200}

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Observation, dict]:
        left, right = random.Random(seed).sample(range(4, 28, 4), 2)
        self.answer = "left" if left > right else "right"
        picture = Image.new("RGB", (28, 28), "white")
        picture.paste("red", (2, 28 - left, 12, 28))
        picture.paste("blue", (16, 28 - right, 26, 28))
        return Observation(QUESTION, [picture]), {}

    def step(self, action: str | None) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        """The default parser reads the action from JSON, and gives None for a reply that has none."""
        right = action == self.answer
        return Observation(""), float(right), True, False, {"success": right}

    def demonstrate(self) -> str:
        """Optional: an expert's reply, for the warm start."""
        return json.dumps({"thoughts": f"The {self.answer} one is taller", "action": self.answer})

    def phrases(self) -> list[str]:
        """Optional: fixed text that nano reads and writes as one token."""
        return [QUESTION, '{"thoughts": "The ', ' one is taller", "action": "', '"}', "left", "right"]
