"""Any Gymnasium env with discrete actions and RGB rendering, as a task. It has no demonstrations."""

import json
from typing import Any

from PIL import Image

from .cards import picture_size
from .task import Observation, Span, Step, Task, UserError, require


class Gym(Task):
    nano_recipe = {"task_option": {"size": "112"}, "iterations": 10, "max_new_tokens": 16}

    def __init__(
        self, id: str = "FrozenLake-v1", kwargs: str = "{}", actions: str = "", goal: str = "", size: str = "300"
    ) -> None:
        """`kwargs` is JSON for gymnasium.make, `actions` names the actions with commas, and `goal` tells the rules."""
        gymnasium = require("gymnasium", "gym")
        try:
            self.env = gymnasium.make(id, render_mode="rgb_array", **json.loads(kwargs))
        except (gymnasium.error.Error, ValueError, TypeError) as error:
            raise UserError(f"Gymnasium cannot make {id} with kwargs={kwargs}: {error}") from None
        space = self.env.action_space
        if not isinstance(space, gymnasium.spaces.Discrete) or "rgb_array" not in self.env.metadata["render_modes"]:
            raise UserError(f"{id} needs discrete actions and the render mode rgb_array")
        names = [name.strip() for name in actions.split(",")] if actions else [str(i) for i in range(space.n)]
        if len(set(names)) != space.n:
            raise UserError(f"the option actions={actions} must give {space.n} different names")
        self.actions = {name: int(space.start) + i for i, name in enumerate(names)}
        self.picture_size, self.max_turns = picture_size(str(size)), self.env.spec.max_episode_steps or Task.max_turns
        self.rules = (
            f"You are playing {id}. {goal}\nReply with one JSON object that has the keys "
            f'"thoughts" and "action", which is one of: {", ".join(names)}'
        )

    def observe(self) -> Observation:
        return Observation(self.rules, [Image.fromarray(self.env.render()).resize(self.picture_size)])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Observation, dict]:
        self.env.reset(seed=seed, options=options or None)
        self.turn = 0
        return self.observe(), {}

    def step(self, action: str | None) -> Step:
        """Success is the env's `is_success` if it has one, and else ending on a positive reward."""
        self.turn += 1
        unplayed: tuple[Any, ...] = (None, -1.0, False, False, {})
        _, reward, terminated, truncated, info = (
            self.env.step(self.actions[action]) if action in self.actions else unplayed
        )
        success = bool(info.get("is_success", terminated and reward > 0))
        return self.observe(), float(reward), terminated, truncated or self.turn >= self.max_turns, {"success": success}

    def parse(self, reply: str) -> tuple[str | None, Span]:
        action, thought = super().parse(reply)
        return (action if action in self.actions else None), thought

    def phrases(self) -> list[str]:
        return [self.rules, '{"thoughts": "', '", "action": "', '"}', *self.actions]

    def close(self) -> None:
        self.env.close()
