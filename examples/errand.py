"""A long-horizon task that nano can learn: fetch the key, and carry it to the door.

    python sft.py   --task examples/errand.py:Errand --model nano --sft-steps 500 --out runs/strong
    python train.py --task examples/errand.py:Errand --model nano --algo opd --teacher runs/strong

Like ALFWorld's, its good episodes take about a quarter of the limit, and a lost agent wanders until the end.
"""

import json
import random
from typing import Any

from envs import Observation, Task

SIDE = 8
MOVES = {"east": (1, 0), "west": (-1, 0), "north": (0, 1), "south": (0, -1)}


class Errand(Task):
    max_turns = 40
    nano_recipe = {
        "nano_spread": 0.08, "sft_steps": 30, "max_new_tokens": 8, "eval_episodes": 200, "iterations": 32,
        "episodes": 32, "minibatches": 2, "lr": 1e-3, "warm_up": 0.08,
    }  # fmt: skip

    def __init__(self, deadline: int = 40) -> None:
        """After `deadline` turns the door is locked. The agent is not told, and wanders on to the limit."""
        self.deadline = deadline

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Observation, dict]:
        places = random.Random(seed).sample([(x, y) for x in range(SIDE) for y in range(SIDE)], 3)
        (self.me, self.key, self.door), self.holding, self.turn = places, False, 0
        return self.observe(), {}

    def observe(self) -> Observation:
        places, (my_x, my_y) = {"key": self.key, "door": self.door}, self.me
        where = "".join(f"{name} {x - my_x} east\n{name} {y - my_y} north\n" for name, (x, y) in places.items())
        return Observation(where + ("You hold the key." if self.holding else "You need the key."))

    def step(self, action: str | None) -> tuple[Observation, float, bool, bool, dict]:
        (x, y), (dx, dy) = self.me, MOVES.get(action or "", (0, 0))
        self.me, self.turn = (min(max(x + dx, 0), SIDE - 1), min(max(y + dy, 0), SIDE - 1)), self.turn + 1
        self.holding |= self.me == self.key
        won = self.holding and self.me == self.door and self.turn <= self.deadline
        return self.observe(), float(won), won, self.turn >= self.max_turns, {"success": won}

    def demonstrate(self) -> str:
        (x, y), (to_x, to_y) = self.me, self.door if self.holding else self.key
        action = "east" if x < to_x else "west" if x > to_x else "north" if y < to_y else "south"
        return json.dumps({"action": action})

    def phrases(self) -> list[str]:
        places = [f"{a} {n} {b}\n" for a in ("key", "door") for b in ("east", "north") for n in range(1 - SIDE, SIDE)]
        return [*places, "You hold the key.", "You need the key.", '{"action": "', '"}', *MOVES]
