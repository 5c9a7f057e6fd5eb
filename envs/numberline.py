"""NumberLine: walk from one number to another, between 0 and 5. The rules are RL4VLM's."""

import functools
import json
import random

from PIL import Image, ImageDraw, ImageFont

from .common.cards import picture_size
from .common.task import Observation, Options, Start, Step, Task, read_json

HIGHEST = 5
RULES = (
    f"You stand on a number from 0 to {HIGHEST}, and must reach the target. In a picture, your position is on the "
    'left and the target on the right. Reply with one JSON object that has the keys "position", "target", "thoughts" '
    'and "action", which is + to go up or - to go down.'
)
THOUGHTS = {"+": "The target is higher", "-": "The target is lower"}


@functools.cache
def draw(position: int, target: int, size: tuple[int, int]) -> Image.Image:
    image = Image.new("RGB", size, "gray")
    font = ImageFont.load_default(min(size[0] // 2, size[1]) * 0.9)
    for i, (number, ink) in enumerate([(position, "white"), (target, "yellow")]):
        centre = (size[0] * (0.25 + i / 2), size[1] / 2)
        ImageDraw.Draw(image).text(centre, str(number), ink, font, anchor="mm", stroke_width=1)
    return image


class NumberLine(Task):
    max_turns, action_names = 10, ("+", "-")
    nano_recipe = {
        "task_option": {"size": "56x28"},
        "nano_spread": 0.08,
        "sft_steps": 16,
        "iterations": 50,
        "episodes": 128,
        "minibatches": 6,
        "lr": 2e-4,
        "warm_up": 0.06,
        "freeze_vision": False,
        "temperature": 0.8,
        "ppo": {"gamma": 0.3},
        "eval_every": 10,
        "max_new_tokens": 16,
    }

    def __init__(self, size: str = "300", text: bool = False) -> None:
        self.picture_size, self.text = picture_size(str(size)), text

    def reset(self, *, seed: int | None = None, options: Options = None) -> Start:
        self.position, self.target = random.Random(seed).sample(range(HIGHEST + 1), 2)
        self.turn = 0
        return self.observe(), {}

    def observe(self) -> Observation:
        if self.text:
            return Observation(f"{RULES}\nPosition: {self.position}\nTarget: {self.target}")
        return Observation(RULES, [draw(self.position, self.target, self.picture_size)])

    def step(self, action: str | None) -> Step:
        before = abs(self.target - self.position)
        self.position = min(max(self.position + (action == "+") - (action == "-"), 0), HIGHEST)
        self.turn += 1
        distance = abs(self.target - self.position)
        reward = 1.0 if distance == 0 else 0.0 if distance < before else -1.0
        return self.observe(), reward, distance == 0, self.turn >= self.max_turns, {"success": distance == 0}

    def demonstrate(self) -> str:
        action = "+" if self.target > self.position else "-"
        return json.dumps(
            {"position": self.position, "target": self.target, "thoughts": THOUGHTS[action], "action": action}
        )

    def judge(self, reply: str) -> dict[str, bool]:
        fields = read_json(reply)
        return {"numbers_read": (fields.get("position"), fields.get("target")) == (self.position, self.target)}

    def phrases(self) -> list[str]:
        keys = ['{"position": ', ', "target": ', ', "thoughts": "', '", "action": "', '"}']
        return [RULES, *THOUGHTS.values(), *keys, "\nPosition: ", "\nTarget: "]
