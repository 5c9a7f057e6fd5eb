"""Any Gymnasium env with discrete actions and RGB rendering, as a task."""

import json
import math

from PIL import Image

from .common.cards import picture_size
from .common.task import Observation, Options, Start, Step, Task, UserError, require

END_AT_GOAL = {"Taxi", "CliffWalking", "CliffWalkingSlippery", "MountainCar", "Acrobot"}  # and in no other way


class Gym(Task):
    nano_recipe = {"task_option": {"size": "112"}, "iterations": 10, "max_new_tokens": 16}

    def __init__(
        self,
        id: str = "FrozenLake-v1",
        kwargs: str = "{}",  # JSON for gymnasium.make
        actions: str = "",  # their names, with commas between them
        goal: str = "",  # the rules, in words
        solved: float = math.nan,  # the return that is a success, if not the env's threshold
        size: str = "300",
    ) -> None:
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
        self.action_names = names
        self.actions = {name: int(space.start) + i for i, name in enumerate(names)}
        self.picture_size, self.max_turns = picture_size(str(size)), self.env.spec.max_episode_steps or Task.max_turns
        self.solved = self.env.spec.reward_threshold if math.isnan(solved) else solved
        self.ends_at_goal = math.isnan(solved) and self.env.spec.name in END_AT_GOAL
        self.guessing = math.isnan(solved) and self.env.spec.name != "LunarLander"  # whose threshold is an episode's
        self.rules = (
            f"You are playing {id}. {goal}\nReply with one JSON object that has the keys "
            f'"thoughts" and "action", which is one of: {", ".join(names)}'
        )

    def observe(self) -> Observation:
        return Observation(self.rules, [Image.fromarray(self.env.render()).resize(self.picture_size)])

    def reset(self, *, seed: int | None = None, options: Options = None) -> Start:
        self.env.reset(seed=seed, options=options or None)
        self.turn, self.earned, self.charged = 0, 0.0, False
        return self.observe(), {}

    def step(self, action: str | None) -> Step:
        self.turn += 1
        out_of_turns = self.turn >= self.max_turns
        if action not in self.actions:
            return self.observe(), -1.0, False, out_of_turns, {"success": False}
        _, reward, terminated, truncated, info = self.env.step(self.actions[action])
        self.earned += reward
        finished = terminated or truncated  # by the env: idling until our limit solves nothing
        self.charged |= reward < 0 and not finished
        success = finished and bool(info["is_success"] if "is_success" in info else self.succeeded(terminated))
        truncated |= out_of_turns
        return self.observe(), float(reward), terminated, truncated, {"success": success}

    def succeeded(self, terminated: bool) -> bool:
        """For an env that does not say. Where steps cost, a return cannot tell."""
        if self.ends_at_goal:
            return terminated
        if self.guessing and self.charged:
            raise UserError(f"{self.env.spec.id} charges for steps; name a good return with --task-option solved=X")
        return self.earned > 0 if self.solved is None else self.earned >= self.solved

    def phrases(self) -> list[str]:
        return [self.rules, '{"thoughts": "', '", "action": "', '"}', *self.actions]

    def close(self) -> None:
        self.env.close()
