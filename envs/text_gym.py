"""Text games by their ids: GEM's games and reasoning tasks, and TextArena's games for one player.

    python play.py --task text-gym --task-option id=game:GuessTheNumber-v0-easy     GEM's ids have a prefix
    python play.py --task text-gym --task-option id=TowerOfHanoi-v0

Each game states its own rules, and reads the whole reply. There are no demonstrations.
"""

import inspect
import json
import logging
import re
from typing import Any
from unittest import mock

from .common.generators import own_generators, seed_globally
from .common.task import Observation, Options, Span, Start, Step, Task, UserError, require

RUNS_CODE = re.compile(r"\b(eval|exec|parse_expr|sympify)\(")
UNSCORED = ["Set", "Bandit", "Countdown", "Slitherlink", "ThreeCardMonte"]  # TextArena pays points, regret, or a text


class Gem:
    conversation = True  # an observation tells only what is new

    def __init__(self, id: str, kwargs: dict[str, Any]) -> None:
        with mock.patch.object(logging, "basicConfig"):  # or importing it would make every library log to stderr
            self.library = require("gem", "text-gym")
        if not id.startswith(("game:", "rg:")):
            raise UserError(f"{id} is no game: or rg: id; for a fixed set of problems, use --task dataset")
        self.id, self.kwargs = id, kwargs
        self.env = self.library.make(id, **kwargs)
        if id.startswith("rg:"):
            self.reset(0)
        elif unknown := set(kwargs) - set(inspect.signature(type(self.env)).parameters):
            raise ValueError(f"it takes no {min(unknown)}")
        self.scorer = getattr(self.env, "ds", self.env)

    def reset(self, seed: int) -> str:
        if self.id.startswith("rg:"):  # GEM would draw both sides from the same 500 problems
            self.env = self.library.make(self.id)
            generate = require("reasoning_gym", "text-gym").create_dataset
            self.env.ds = generate(self.env.name, size=1, seed=seed, **self.kwargs)
            self.env.reward_fn = self.env.ds.score_answer  # some options change how it scores
        text, info = self.env.reset(seed=seed)
        return f"{text.rstrip()}\n{info.get('suffix', '')}".rstrip()

    def step(self, reply: str) -> tuple[str, float, bool, bool]:
        """Games pay for coming close too, so only their last words tell of a win."""
        text, reward, terminated, truncated, info = self.env.step(reply)
        won = reward >= 1 if self.id.startswith("rg:") else text.startswith("Congratulations")
        return f"{text.rstrip()}\n{info.get('suffix', '')}".rstrip(), reward, terminated or truncated, won

    @staticmethod
    def thought_ends(reply: str) -> int:
        """The last box is the move."""
        return reply.rfind("\\boxed") if "\\boxed" in reply else len(reply)


class TextArena:
    conversation = False  # an observation tells all that has happened

    def __init__(self, id: str, kwargs: dict[str, Any]) -> None:
        if id.partition("-")[0] in UNSCORED:
            raise UserError(f"the reward of {id} does not tell whether it was won")
        self.library, self.id, self.kwargs = require("textarena", "text-gym"), id, kwargs
        self.reset(0)
        self.scorer = self.env
        while hasattr(self.scorer, "env"):  # its wrappers
            self.scorer = self.scorer.env

    def reset(self, seed: int) -> str:
        self.env = self.library.make(self.id, **self.kwargs)  # its wrappers remember the last game
        self.env.reset(num_players=1, seed=seed)
        return self.seen()

    def seen(self) -> str:
        text = self.env.get_observation()[1]
        if not isinstance(text, str):
            raise UserError(f"{self.id} gives no texts; use the id without -raw")
        return text.strip()

    def step(self, reply: str) -> tuple[str, float, bool, bool]:
        over, _ = self.env.step(reply)
        reward = self.env.close()[0][0] if over else 0.0
        reward = 0.0 if isinstance(reward, str) else reward  # a forfeit may pay its message
        return self.seen(), reward, over, reward >= 1

    @staticmethod
    def thought_ends(reply: str) -> int:
        """The first brackets are a move, and a reply with none is put into them whole."""
        return max(0, reply.find("["))


class TextGym(Task):
    recipe = {
        "algo": "grpo", "sft_steps": 0, "iterations": 100, "episodes": 256, "max_new_tokens": 512, "lora_rank": 32,
        "eval_episodes": 200, "eval_every": 10,
    }  # fmt: skip
    nano_recipe = {"lora_rank": 0, "eval_episodes": 500}

    def __init__(self, id: str = "game:GuessTheNumber-v0-easy", kwargs: str = "{}", turns: int = 100) -> None:
        self.max_turns = turns  # most games end sooner, by a limit of their own
        try:
            with own_generators(self):  # both libraries draw from the global ones
                seed_globally(0)
                self.game = (Gem if ":" in id else TextArena)(id, json.loads(kwargs))
        except (ValueError, TypeError, AssertionError, ImportError, SyntaxError, LookupError) as error:
            raise UserError(f"cannot make {id} for one player, with kwargs={kwargs}: {error}") from None
        if found := RUNS_CODE.search(inspect.getsource(inspect.getmodule(self.game.scorer) or TextGym)):
            raise UserError(f"{id} calls {found[1]}, so a model's reply could run as code")
        self.conversation = self.game.conversation

    def reset(self, *, seed: int | None = None, options: Options = None) -> Start:
        self.turn = 0
        with own_generators(self.game):
            return Observation(self.game.reset(seed_globally(seed))), {}

    def step(self, action: str | None) -> Step:
        self.turn += 1
        with own_generators(self.game):
            text, reward, over, won = self.game.step(action or "")
        return Observation(text), float(reward), over, self.turn >= self.max_turns, {"success": won}

    def parse(self, reply: str) -> tuple[str | None, Span]:
        """The game reads the whole reply. The thought is all before its move."""
        return (reply if reply.strip() else None), (0, self.game.thought_ends(reply))
