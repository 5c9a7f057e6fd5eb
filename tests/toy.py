"""Tiny tasks for the tests."""

import dataclasses
import json
import os
import random
import signal

from PIL import Image

from envs import Observation, Task
from envs.data import tools


class Lever(Task):
    """Pull `a` or `b`, once or twice; `a` pays. The demonstrations choose at random, and think one of `words`."""

    max_turns, luck = 2, True
    nano_recipe = {
        "sft_steps": 50, "sft_batch": 8, "sft_lr": 3e-3, "iterations": 2, "episodes": 12, "minibatches": 2, "lr": 1e-3,
        "temperature": 1.0, "max_new_tokens": 8, "eval_episodes": 0, "sampler": "transformers", "beta": 1.0,
        "epochs": 1, "final_lr": 1e-5, "placement": "reward", "thought_weight": 0.5,
    }  # fmt: skip

    def __init__(self, train=False, words="xy"):
        self.words = words

    def reset(self, *, seed=None, options=None):
        self.rng = random.Random(seed)
        self.left = self.rng.choice([1, 2])
        return self.observe(), {}

    def observe(self):
        size = self.rng.choice([(28, 28), (56, 28), (56, 56), None])  # rows differ in length, and some have no picture
        pictures = [Image.new("RGB", size, self.rng.choice(["red", "green", "blue"]))] if size else []
        return Observation("Pull." + "!" * self.rng.randrange(3), pictures)

    def step(self, action):
        self.left -= 1
        return self.observe(), float(action == "a"), not self.left, False, {"success": action == "a"}

    def demonstrate(self):
        return json.dumps({"thoughts": self.rng.choice(self.words), "action": self.rng.choice("ab")})

    def phrases(self):
        return ["Pull.", '{"thoughts": "', '", "action": "', '"}']


class Describe(Task):
    """For pretrained models: any reply parses, its last word is the action, and rewards differ at random."""

    max_turns, luck = 1, True
    recipe = {
        "sft_steps": 1, "sft_batch": 1, "iterations": 2, "episodes": 2, "epochs": 1, "minibatches": 1, "lr": 1e-3,
        "temperature": 1.0, "max_new_tokens": 6, "eval_episodes": 0, "context": 512, "estimator": "abs",
    }  # fmt: skip

    def reset(self, *, seed=None, options=None):
        self.rng = random.Random(seed)
        return Observation("What colour is this?", [Image.new("RGB", (64, 64), "red")]), {}

    def step(self, action):
        return Observation(""), self.rng.random(), True, False, {"success": False}

    def parse(self, reply):
        return reply.rpartition(" ")[2], (0, max(reply.rfind(" "), len(reply) // 2))

    def demonstrate(self):
        return "It is red."


class Glance(Describe):
    """The same for random models, with prompts of several lengths, and with or without pictures."""

    recipe = Describe.recipe | {"lr": 0.02, "sampler": "transformers", "dtype": "float32"}

    def __init__(self, pictures=False):
        self.pictures = pictures

    def reset(self, *, seed=None, options=None):
        self.rng = rng = random.Random(seed)
        noise = Image.frombytes("RGB", size := rng.choice([(56, 28), (56, 84)]), rng.randbytes(3 * size[0] * size[1]))
        return Observation("What is it" + "?" * rng.randrange(9), [noise] if self.pictures else []), {}


class Talk(Lever):
    """Four pulls in one growing conversation."""

    conversation, max_turns = True, 4

    def reset(self, *, seed=None, options=None):
        first = super().reset(seed=seed)
        self.left = 4
        return first


class Quiz(Lever):
    """Five problems, with a recipe for GRPO."""

    problems = 5
    recipe = {"algo": "grpo", "group_size": 4}


class Chatter(Glance):
    """Three turns of one conversation, for random models."""

    conversation, max_turns = True, 3

    def step(self, action):
        return self.reset(seed=self.rng.random())[0], self.rng.random(), False, False, {"success": False}


class Caller(Chatter):
    """The same with a tool, whose results come whatever is said."""

    def reset(self, **options):
        first, info = super().reset(**options)
        return dataclasses.replace(first, tools=[{"type": "function", "function": {"name": "add"}}]), info

    def step(self, action):
        return tools.answered([Observation("5"), Observation("7")]), *super().step(action)[1:]


class Mortal(Lever):
    def step(self, action):
        if os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)


def call(env, function, argument):
    return function(argument)
