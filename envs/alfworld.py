"""ALFWorld's household tasks: as text on TextWorld, and in pictures on AI2-THOR.

The AI2-THOR path is written against alfworld 0.4.2's source, and has never met the simulator.
"""

import fcntl
import functools
import json
import os
import random
import re
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue
from typing import Any
from unittest import mock

from PIL import Image

from .common.task import Observation, Options, Start, Step, Task, UserError, require

KINDS = [
    "pick_and_place_simple", "look_at_obj_in_light", "pick_clean_then_place_in_recep",
    "pick_heat_then_place_in_recep", "pick_cool_then_place_in_recep", "pick_two_obj_and_place",
]  # fmt: skip
REASONS = {
    "go": "I should be somewhere else", "open": "It is closed, so I look inside", "take": "This is what I need",
    "clean": "It must be clean", "heat": "It must be hot", "cool": "It must be cold", "use": "I need the light",
    "put": "It belongs here", "move": "It belongs here",
}  # fmt: skip
WORDS = """You The you the see are arrive open close closed pick put move from with take examine inventory look Nothing
happens Commands nothing and loc task your Your cabinet drawer shelf countertop sinkbasin stoveburner microwave fridge
garbagecan coffeemachine toaster diningtable sidetable coffeetable dresser desk desklamp bed sofa armchair toilet
toiletpaperhanger towelholder handtowelholder bathtubbasin ottoman safe clean heat cool use go to in/on a"""


@functools.cache
def games(data: str, split: str, kinds: str, train: bool) -> list[Path]:
    """The folders of a split's solvable games."""
    if not data:
        raise UserError("ALFWorld needs its games: give --data or set ALFWORLD_DATA; `alfworld-download` fetches them")
    root = Path(data) / "json_2.1.1" if Path(data, "json_2.1.1").is_dir() else Path(data)
    folder = root / ("valid_train" if train and split == "train" and not (root / split).is_dir() else split)
    wanted = [kind.strip() for kind in kinds.split(",")] if kinds else KINDS
    if unknown := set(wanted) - set(KINDS):
        raise UserError(f"unknown task type {unknown.pop()!r}; choose from {', '.join(KINDS)}")
    files = [path for path in sorted(folder.glob("*/*/game.tw-pddl")) if kind_of(path.parent) in wanted]
    try:
        found = [f.parent for f in files if "Sliced" not in f.parts[-3] and json.loads(f.read_bytes()).get("solvable")]
    except ValueError as error:
        raise UserError(f"a game.tw-pddl under {folder} is damaged: {error}") from None
    if not found:
        raise UserError(f"{folder} holds no solvable ALFWorld game of the types asked for; check --data and --split")
    return found


def as_put(command: str) -> str:
    """AI2-THOR's controller offers `move X to Y`, but understands only `put X in/on Y`."""
    return re.sub(r"^move (.+) to (.+)$", r"put \1 in/on \2", command)


def mend_object_names() -> None:
    """alfworld drops every "a " from a list, and so offers `go to sof1` for "a sofa 1"."""
    misc = require("alfworld.agents.utils.misc", "alfworld-thor")
    original = getattr(misc.parse_objects, "__wrapped__", misc.parse_objects)

    @functools.wraps(original)
    def parse_objects(description: str) -> list[str]:
        hidden = re.sub(r"(?<=\wa) (?=\d)", "\0", description)  # after a name that ends in a
        return [name.replace("\0", " ") for name in original(hidden)]

    misc.parse_objects = parse_objects


def started(start: Callable[[], Any]) -> Any:
    """Start a simulator, one at a time, since the first downloads Unity's build for all.

    If Unity fails, AI2-THOR raises that in a thread of its own, and then waits for ever. Here it is raised at once.
    """
    outcomes = SimpleQueue[Any]()  # the first counts: `start` may still return after a failure
    (folder := Path.home() / ".ai2thor").mkdir(exist_ok=True)
    with open(folder / "start.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with mock.patch.object(threading, "excepthook", outcomes.put):
            threading.Thread(target=lambda: outcomes.put(start()), daemon=True).start()
            outcome = outcomes.get()
    if isinstance(outcome, threading.ExceptHookArgs):
        need = "it needs an X server with OpenGL on display 0"
        raise RuntimeError(f"Unity cannot start; {need}: {outcome.exc_value}")
    return outcome


def kind_of(game: Path) -> str:
    return game.parent.name.split("-")[0]


class Household(Task):
    """What the two forms share: the games, the reply format and the matching of commands."""

    system = (
        "You are a robot in a house, and have a task to do. Each turn lists the commands that you can use. Reply with "
        'one JSON object that has the keys "thoughts" and "action", which is one of those commands.'
    )
    max_turns = 50
    commands: list[str]

    def __init__(self, train: bool = False, data: str = "", split: str = "", types: str = "") -> None:
        """`types` keeps some of the six task types, with commas between them."""
        split = split or ("train" if train else "valid_seen")
        self.train, self.games = train, games(data or os.environ.get("ALFWORLD_DATA", ""), split, types, train)
        self.problems, self.remark = len(self.games), f"the games are those in {self.games[0].parent.parent}"
        self.simulator: Any = None

    def identities(self) -> list[str]:
        return [f"{game.parent.name}/{game.name}" for game in self.games]

    def choose(self, seed: int | None, options: Options) -> Path:
        self.turn, self.game = 0, self.games[self.problem(seed, options)]
        return self.game

    def admissible(self, action: str | None) -> str | None:
        """The whole command that an action names: `go to cabinet 10` is not `go to cabinet 1`."""
        command = " ".join((action or "").lower().split())
        return command if command in self.commands else None

    def reply(self, command: str) -> str:
        return json.dumps({"thoughts": REASONS.get(command.split()[0], "This comes next"), "action": command})

    def phrases(self) -> list[str]:
        fixed = [self.system, '{"thoughts": "', '", "action": "', '"}', "; go to", "; examine", "; take"]
        return [*fixed, *REASONS.values(), *WORDS.split(), *(f" {word}" for word in WORDS.split())]


class AlfworldText(Household):
    conversation = True
    recipe = {
        "iterations": 20, "thought_weight": 0.2, "valid_reward": 5.0, "invalid_reward": -5.0, "context": 32768,
        "sft_batch": 32, "sft_steps": 110, "eval_episodes": 4000,  # an epoch of the training games; all of any split
        "env_workers": 8, "live_episodes": 32,  # each env holds 32 MB of temporary disk for good
        "opd": {"iterations": 100},
    }  # fmt: skip
    nano_recipe = {
        "sft_steps": 200, "sft_batch": 4, "iterations": 3, "episodes": 12, "max_new_tokens": 32, "context": 1536,
        "env_workers": 2, "eval_episodes": 500, "thought_weight": 1.0, "valid_reward": 0.0,
    }  # fmt: skip

    def __init__(
        self, train: bool = False, data: str = "", split: str = "", types: str = "", text: bool = True
    ) -> None:
        if not text:
            raise UserError("alfworld-text is text only; the task alfworld has pictures")
        super().__init__(train, data, split, types)
        self.loaded: Path | None = None

    def reset(self, *, seed: int | None = None, options: Options = None) -> Start:
        textworld = require("textworld", "alfworld")
        demangler = require("alfworld.agents.environment.alfred_tw_env", "alfworld").AlfredDemangler
        file, argv = self.choose(seed, options) / "game.tw-pddl", sys.argv
        try:
            if self.simulator is None:
                infos = textworld.EnvInfos(won=True, admissible_commands=True)
                self.simulator = textworld.start(str(file), infos, wrappers=[demangler])
            elif self.loaded != file:
                self.simulator.load(str(file))
            self.loaded, state = file, self.simulator.reset()
        finally:
            sys.argv = argv  # loading a game overwrites it
        self.commands, self.plan = state["admissible_commands"], list[str]()
        return self.observe(state.feedback.split("=-")[-1]), {"kind": kind_of(self.game)}

    def observe(self, feedback: str) -> Observation:
        return Observation(f"{feedback.strip()}\nCommands: {'; '.join(self.commands)}")

    def step(self, action: str | None) -> Step:
        self.turn += 1
        feedback, won = "Nothing happens.", False
        if command := self.admissible(action):
            state = self.simulator.step(command)[0]
            feedback, won, self.commands = state.feedback, bool(state["won"]), state["admissible_commands"]
            self.plan = self.plan[1:] if self.plan[:1] == [command] else []
        info = {"success": won, "kind": kind_of(self.game)}
        return self.observe(feedback), float(won), won, self.turn >= self.max_turns, info

    def demonstrate(self) -> str:
        """TextWorld's planner. It knows where things are hidden, so it teaches no search."""
        game = self.simulator.unwrapped
        self.plan = self.plan or game._pddl_state.replan(game._entity_infos)
        return self.reply(self.plan[0] if self.plan else "look")


class Alfworld(Household):
    recipe = {
        "iterations": 20, "thought_weight": 0.2, "valid_reward": 5.0, "invalid_reward": -5.0, "eval_episodes": 4000,
        "episodes": 32, "env_workers": 2, "live_episodes": 2, "env_timeout": 900.0,  # a simulator for each worker
        "opd": {"iterations": 100, "episodes": 64},
    }  # fmt: skip
    nano_recipe = {"sft_steps": 200, "iterations": 3, "episodes": 8, "max_new_tokens": 32}
    nano_recipe |= {"eval_episodes": 500, "thought_weight": 1.0, "valid_reward": 0.0}

    def reset(self, *, seed: int | None = None, options: Options = None) -> Start:
        game = self.choose(seed, options)
        if self.simulator is None:
            thor = {"screen_width": 300, "screen_height": 300, "smooth_nav": False, "save_frames_to_disk": False}
            config = {
                "dataset": {"data_path": str(game), "num_train_games": -1},
                "env": {
                    "task_types": [1, 2, 3, 4, 5, 6],
                    "goal_desc_human_anns_prob": 0.0,
                    "thor": thor | {"save_frames_path": ""},
                },
                "controller": {"type": "oracle", "load_receps": True, "debug": False},
                "general": {"training_method": "dagger"},
                "dagger": {"training": {"max_nb_steps_per_episode": 10**6}},  # its own limit fires two steps late
            }
            module = require("alfworld.agents.environment.alfred_thor_env", "alfworld-thor")
            mend_object_names()
            self.simulator = started(lambda: module.AlfredThorEnv(config, "train").init_env(1))  # `train` has an expert
            self.commands, expert = [], self.simulator.envs[0].expert
            expert.act = functools.partial(self.act_on_both_wordings, expert.act)
        self.simulator.json_file_list = [str(game / "traj_data.json")]  # its seed() does nothing
        random.seed(seed)  # the wording of the goal, and the expert, draw from here
        texts, infos = self.simulator.reset()
        self.read(infos)
        self.goal, self.history = texts[0].rpartition("Your task is to: ")[2].strip(), list[str]()
        self.actions: list[str | None] = []
        return self.observe(), {"kind": kind_of(self.game)}

    @staticmethod
    def act_on_both_wordings(act: Callable[..., str], state: dict[str, Any], *rest: Any) -> str:
        commands = state["admissible_commands"]
        return act(state | {"admissible_commands": list(dict.fromkeys([*commands, *map(as_put, commands)]))}, *rest)

    def read(self, infos: dict[str, list]) -> None:
        if infos["admissible_commands"][0] is self.commands:  # after an exception, it gives the last results again
            raise RuntimeError("the simulator's thread has died")
        self.commands, self.won = infos["admissible_commands"][0], bool(infos["won"][0])
        self.progress, self.expert = float(infos["goal_condition_success_rate"][0]), infos["extra.expert_plan"][0][0]

    def observe(self) -> Observation:
        frame = Image.fromarray(self.simulator.get_frames()[0][:, :, ::-1])  # it gives BGR
        past = "; ".join(self.history) or "none"
        return Observation(
            f"Your task is to: {self.goal}\nYour actions so far: {past}\nCommands: {'; '.join(self.commands)}", [frame]
        )

    def step(self, action: str | None) -> Step:
        self.turn += 1
        command = self.admissible(action)
        if command and not self.won:  # a game that is won at reset takes no step
            self.read(self.simulator.step([as_put(command)])[3])
        self.history.append(command or "(not a command)")
        self.actions.append(command or action)
        reward = 50.0 * self.won + self.progress - (command is None)
        terminated, truncated = self.won, self.turn >= self.max_turns
        if self.train and not self.won and (self.turn > 40 or self.actions[-5:] == self.actions[-1:] * 5):
            reward, terminated, truncated = -3.0, self.turn <= 40, self.turn > 40
        return self.observe(), reward, terminated, truncated, {"success": self.won, "kind": kind_of(self.game)}

    def demonstrate(self) -> str:
        return self.reply(self.expert)

    def close(self) -> None:
        self.simulator.close()
