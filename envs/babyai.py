"""BabyAI, on minigrid's levels: carry out a mission, from a picture of the tiles ahead.

Each turn stands alone, so levels of many rooms ask for a memory that the agent lacks.
"""

import contextlib
import functools
import io
import json
import random
import zlib
from typing import Any

from PIL import Image

from .common.task import Observation, Options, Start, Step, Task, UserError, read_json, require

MOVES = ["left", "right", "forward"]
ACTIONS = [*MOVES, "pickup", "drop", "toggle"]
RULES = (
    "You are the red triangle, and face up the picture. To go to a thing, stand before it and face it. "
    'Reply with one JSON object that has the keys "front", "target" and "action". "front" is what is just before you. '
    '"target" is where the nearest thing lies that the mission names, as in "2 ahead, 1 left", or "out of view". '
    f'"action" is one of: {", ".join(ACTIONS)}. The first two turn you.\nMission: '
)
DIRECTIONS = [(1, 0), (0, 1), (-1, 0), (0, -1)]  # in minigrid's order
UNSEEN = "out of view"
HELD_OUT = 8  # one layout in so many is evaluation's
WORDS = "go to |pick up |put |open | next to |the |a |red |green |blue |purple |yellow |grey |ball|box|key|door|wall"


def named(instruction: Any) -> list[Any]:
    """The things that a mission names."""
    if hasattr(instruction, "instr_a"):
        return named(instruction.instr_a) + named(instruction.instr_b)
    descriptions = [value for name, value in vars(instruction).items() if name.startswith("desc")]
    return [thing for description in descriptions for thing in description.obj_set]


def place(ahead: int, right: int) -> str:
    return f"{ahead} ahead, {abs(right)} {'left' if right < 0 else 'right'}"


def draw(level: Any, rng: random.Random, train: bool) -> None:
    """Reset a level until its layout is this side's. Only its walls and things decide."""
    for _ in range(1000):
        with contextlib.redirect_stdout(io.StringIO()):  # it prints each layout that it rejects
            level.reset(seed=rng.getrandbits(63))
        if (zlib.crc32(level.grid.encode().tobytes().hex().encode()) % HELD_OUT != 0) == train:
            return
    raise UserError(f"{level.spec.id} has too few layouts to keep some for evaluation")


@functools.cache
def check_sides(id: str) -> None:
    for train in (True, False):
        draw(require("gymnasium", "babyai").make(id).unwrapped, random.Random(0), train)


class BabyAI(Task):
    action_names = ACTIONS
    recipe = {"sft_steps": 100, "max_new_tokens": 64}
    nano_recipe = {  # the warm start teaches it to see, and leaves where to go for RL to find
        "task_option": {"tile": "8", "turns": "16", "progress": "1", "wander": "true"},
        "nano_spread": 0.08, "sft_steps": 500, "iterations": 24, "episodes": 64, "eval_every": 12, "max_new_tokens": 16,
        "ppo": {
            "temperature": 1.0, "epochs": 1, "minibatches": 8, "lr": 8e-4, "final_lr": 2e-4, "warm_up": 0.1,
            "gamma": 0.3, "freeze_vision": True, "placement": "loss", "loss": {"beta": 1.0},
        },
    }  # fmt: skip

    def __init__(
        self,
        train: bool = False,
        id: str = "BabyAI-GoToRedBallGrey-v0",
        tile: int = 28,  # its side, in pixels
        turns: int = 64,
        progress: float = 0.0,  # in training, the reward for a move towards the mission's thing
        wander: bool = False,  # demonstrations say truly what they see, but move at random
    ) -> None:
        gymnasium, self.bots = require("gymnasium", "babyai"), require("minigrid.utils.baby_ai_bot", "babyai")
        known = [name for name in gymnasium.registry if name.startswith("BabyAI-")]
        if not (names := [name for name in known if id in (name, name.split("-")[1])]):
            raise UserError(f"there is no BabyAI level {id}; choose one of {', '.join(n.split('-')[1] for n in known)}")
        if tile < 4:
            raise UserError(f"the option tile={tile} must be at least 4 pixels")
        check_sides(names[-1])
        self.level = gymnasium.make(names[-1]).unwrapped
        self.train, self.tile, self.max_turns = train, tile, turns
        self.wander = self.luck = wander
        self.progress = progress if train else 0.0

    def reset(self, *, seed: int | None = None, options: Options = None) -> Start:
        self.rng = random.Random(seed)
        draw(self.level, self.rng, self.train)
        self.turn, self.advised = 0, dict[int, str]()  # the bot's action, by turn
        self.bot: Any = None
        self.moves = self.distance() if self.progress else 0
        return self.observe(), {}

    def observe(self) -> Observation:
        view = self.level.get_frame(tile_size=self.tile, agent_pov=True)  # 7 tiles by 7
        return Observation(RULES + self.level.mission, [Image.fromarray(view)])

    def step(self, action: str | None) -> Step:
        """The level pays for a success: 1, less 0.9 times the fraction of its steps taken."""
        self.turn += 1
        if action != self.advised.get(self.turn - 1):
            self.bot = None  # its plan no longer holds
        move = self.level.actions[action if action in ACTIONS else "done"]  # "done" does nothing
        _, reward, terminated, truncated, _ = self.level.step(move)
        info, truncated = {"success": reward > 0}, truncated or self.turn >= self.max_turns
        if self.progress:
            before, self.moves = self.moves, self.distance()
            reward += self.progress * (before - self.moves) if action in MOVES else 0  # others change what is nearest
        return self.observe(), float(reward), terminated, truncated, info

    def distance(self) -> int:
        """The fewest moves until the agent faces a thing of the mission, or 0 if there is no way."""
        grid, things = self.level.grid, named(self.level.instrs)
        x, y = map(int, self.level.agent_pos)
        front = {(x, y, int(self.level.agent_dir))}  # the agent's states after `moves`
        reached, moves = set(front), 0
        while front:
            following = set()
            for x, y, direction in front:
                dx, dy = DIRECTIONS[direction]
                ahead = grid.get(x + dx, y + dy)
                if any(ahead is thing for thing in things):
                    return moves
                following |= {(x, y, (direction + 1) % 4), (x, y, (direction - 1) % 4)}
                if ahead is None or ahead.type == "door":
                    following.add((x + dx, y + dy, direction))
            front = following - reached
            reached |= front
            moves += 1
        return 0

    # What can be seen, and so be checked in a thought

    def front(self) -> str:
        thing = self.level.grid.get(*self.level.front_pos)
        return "nothing" if thing is None else "wall" if thing.type == "wall" else f"{thing.color} {thing.type}"

    def targets(self) -> list[str]:
        """Where the nearest of the mission's things in view lie. Several may be equally near."""
        view, visible = self.level.gen_obs_grid()
        things, size = named(self.level.instrs), view.width
        seen = [(x, y) for x, y in zip(*visible.nonzero(), strict=True) if any(view.get(x, y) is t for t in things)]
        offsets = {(size - 1 - y, x - size // 2) for x, y in seen} - {(0, 0)}  # what it carries is drawn on itself
        nearest = min((ahead + abs(right) for ahead, right in offsets), default=0)
        return [place(ahead, right) for ahead, right in sorted(offsets) if ahead + abs(right) == nearest] or [UNSEEN]

    def judge(self, reply: str) -> dict[str, bool]:
        said = read_json(reply)
        return {"front_seen": said.get("front") == self.front(), "target_seen": said.get("target") in self.targets()}

    def demonstrate(self) -> str | None:
        """minigrid's bot, which remembers what it has seen for as long as it is followed."""
        if self.turn not in self.advised:
            self.bot = self.bot or self.bots.BabyAIBot(self.level)
            try:
                self.advised[self.turn] = self.bot.replan().name
            except (AssertionError, self.bots.DisappearedBoxError):  # it cannot solve a few levels
                self.advised[self.turn] = "done"
        if (action := self.advised[self.turn]) not in ACTIONS:
            return None
        if self.wander and action in MOVES:
            action = self.rng.choice(MOVES)
        return json.dumps({"front": self.front(), "target": self.targets()[0], "action": action})

    def phrases(self) -> list[str]:
        places = [f"{n} ahead, " for n in range(7)] + [f"{n} {side}" for n in range(4) for side in ("left", "right")]
        fixed = ['{"front": "', '", "target": "', '", "action": "', '"}', "nothing", UNSEEN]
        return [RULES, *fixed, *places, *ACTIONS, *WORDS.split("|")]
