"""A stand-in for AI2-THOR, which cannot start without a display. alfworld's own AlfredThorEnv runs on top of it, so its
threads, its BGR frames and its step limit are the real ones. The one task: take the mug, and put it on the shelf."""

import sys
from types import SimpleNamespace

import numpy as np


class ThorEnv:
    save_frames_to_disk = False

    def __init__(self, player_screen_height, player_screen_width, **_):
        assert min(player_screen_height, player_screen_width) >= 300
        self.last_event = SimpleNamespace(frame=np.full((300, 300, 3), (200, 100, 0), dtype=np.uint8))

    def reset(self, scene):
        self.progress = 0

    def get_goal_satisfied(self):
        return self.progress == 2

    def get_goal_conditions_met(self):
        return self.progress, 2

    restore_scene = step = set_task = stop = lambda *_, **__: None


class OracleAgent:
    feedback = "You see a shelf 1 with a SECRET.\n\nYour task is to: put a mug in shelf."

    def __init__(self, env, *_, **__):
        self.env = env

    def get_admissible_commands(self):
        return [
            "look",
            "go to cabinet 1",
            "crash",
            ["take mug 1 from desk 1", "move mug 1 to shelf 1", "look"][self.env.progress],
        ]

    def step(self, command):
        if command == "crash":
            raise RuntimeError("the simulator fell over")
        self.env.progress += command in ("take mug 1 from desk 1", "put mug 1 in/on shelf 1")
        return "You see a SECRET."


class Expert:
    __init__ = reset = observe = lambda *_, **__: None

    def act(self, state, *_):
        """Like the real one, it says `move` only when it is offered `put`."""
        offered = state["admissible_commands"]
        return "look" if "move" in offered[3] and "put mug 1 in/on shelf 1" not in offered else offered[3]


def install(monkeypatch):
    controllers = dict.fromkeys(["OracleAgent", "OracleAStarAgent", "MaskRCNNAgent", "MaskRCNNAStarAgent"], OracleAgent)
    modules = {"env.thor_env": {"ThorEnv": ThorEnv}, "agents.detector.mrcnn": {"load_pretrained_model": None}}
    for name, content in (modules | {"agents.controller": controllers}).items():
        monkeypatch.setitem(sys.modules, f"alfworld.{name}", SimpleNamespace(**content))
    monkeypatch.setattr("alfworld.agents.environment.alfred_thor_env.HandCodedThorAgent", Expert)
