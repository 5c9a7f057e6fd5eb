"""Tricks: a card game in words, whose thoughts are prose. It is the smallest task here on which thoughts collapse.

The player holds some cards. The dealer leads one card a turn, and each must be beaten by a higher one from the hand.
Every deal can be won, and spending the lowest card that beats the lead always wins it.

The demonstrations do not know that rule. They state the position truly, and then play any card that beats the lead.
So the warm start teaches how to think about a position, and leaves the choice of card for RL to find.
"""

import random
import re
from typing import Any

from .common import cards as art
from .common.task import Observation, Span, Step, Task, UserError

LEVELS = {"easy": (9, 4, 3), "hard": (40, 5, 3)}  # the highest card, the cards in a hand, the tricks
ORDINALS = ["first", "second", "third"]
ACTION = re.compile(r"Action: *([1-9][0-9]?)\s*\Z")

# A thought has a sentence on each of these facts, in this order. A cue tells the judge which fact a sentence is on.
CUES = {
    "trick": r"trick|round",
    "hand": r"hold|hand",
    "lead": r"dealer|table",
    "winners": r"beat|higher|top",
    "plan": r"play|choose|spend",
}
OPENINGS = [  # by trick. The later ones are longer, since fewer cards are left to name
    ["This is the first trick", "Here comes the first round", "We begin with the first trick"],
    [
        "This is the second trick, and all is well",
        "Here comes the second round, after a good start",
        "We move on to the second trick of the game",
    ],
    [
        "This is the third trick, and taking it wins the whole game",
        "Here comes the third round, the last one that I still need",
        "We have reached the third trick, and everything now depends on it",
    ],
]
SENTENCES = {  # each is followed by its cards
    "hand": ["I am holding", "My hand has", "In my hand are"],
    "lead": ["The dealer leads", "On the table lies", "Our dealer shows"],
    "winners": ["I can beat it with", "That is topped by", "Going higher takes"],
    "no winners": ["I cannot beat it with any card", "That is topped by none of my cards"],
    "plan": ["So I will play", "Therefore I choose the", "Let me spend the"],
}


def listed(cards: list[int], word: str) -> str:
    """Cards as prose, such as "7, 2 and 9"."""
    *others, last = map(str, cards)
    return f"{', '.join(others)} {word} {last}" if others else last


def chance(hand: list[int], leads: list[int]) -> float:
    """How often a player wins who spends any card that beats the lead, as the demonstrations do."""
    if not leads:
        return 1.0
    winners = [card for card in hand if card > leads[0]]
    after = [chance([other for other in hand if other != card], leads[1:]) for card in winners]
    return sum(after) / len(after) if after else 0.0


def claims(thought: str) -> dict[str, list[list[str]]]:
    """For each fact, the sorted numbers of every sentence on it. A trick's number is its ordinal."""
    found: dict[str, list[list[str]]] = {fact: [] for fact in CUES}
    for sentence in re.split(r"[.!?\n]", thought.lower()):
        fact = next((fact for fact, cue in CUES.items() if re.search(rf"\b({cue})", sentence)), None)
        if fact == "trick":
            found[fact].append([word for word in ORDINALS if word in sentence])
        elif fact:
            found[fact].append(sorted(re.findall(r"\d+", sentence)))
    return found


class Tricks(Task):
    """The rewards are Points24's: 10 for a win, and -1 for the mistake that ends the episode."""

    system = "Beat it."  # without one, a model's chat template may add a long one of its own
    luck = True  # the warm start imitates lost games too, or it would learn the rule from the won ones
    recipe = {
        "sft_steps": 100,
        "max_new_tokens": 80,
        "ppo": {"placement": "loss", "loss": {"beta": 30.0}, "advantage": {"beta": 100.0}},
    }
    nano_recipe = {
        "sft_steps": 400, "max_new_tokens": 32, "iterations": 30, "episodes": 32,
        "eval_episodes": 200, "eval_every": 6, "processor_option": art.CENTRED,
        "ppo": {
            "lr": 4e-4, "final_lr": 1.0, "warm_up": 0.1,  # constant, and PPO alone collapses at it
            "temperature": 0.2, "epochs": 4, "minibatches": 4, "clip": 0.1,  # the paper's, as are these:
            "thought_weight": 0.5, "gamma": 0.9, "gae_lambda": 0.95,
            "loss": {"beta": 10.0}, "reward": {"beta": 100.0},
        },
    }  # fmt: skip

    def __init__(self, level: str = "easy", pixels: bool = False) -> None:
        if level not in LEVELS:
            raise UserError(f"the option level={level} must be {' or '.join(LEVELS)}")
        if pixels and level == "hard":
            raise UserError("the option pixels=true needs level=easy, since no card face is above 13")
        self.pixels = pixels
        highest, self.hand_size, self.max_turns = LEVELS[level]
        self.deck = range(1, highest + 1)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Observation, dict]:
        self.rng = random.Random(seed)
        self.taken = 0
        while True:
            cards = self.rng.sample(self.deck, self.hand_size + self.max_turns)
            self.hand, self.leads = cards[: self.hand_size], cards[self.hand_size :]
            if 0 < chance(self.hand, self.leads) <= 0.5:  # it can be won, but the choice of card matters
                return self.observe(), {}

    @property
    def lead(self) -> int:
        return self.leads[min(self.taken, self.max_turns - 1)]

    @property
    def winners(self) -> list[int]:
        """The cards that beat the lead, in the hand's order."""
        return [card for card in self.hand if card > self.lead]

    def observe(self) -> Observation:
        if self.pixels:  # the lead and then the hand, as spades, in one image token each
            row = [(card, 2) for card in [self.lead, *self.hand]]
            return Observation("", [art.table([row], (140, 28), columns=5)])
        return Observation(f"Lead {self.lead} Hand {' '.join(map(str, self.hand))}")

    def step(self, action: str | None) -> Step:
        beaten = action in [str(card) for card in self.winners]
        if beaten:
            self.hand.remove(int(str(action)))
            self.taken += 1
        won = self.taken == self.max_turns
        reward = 10.0 if won else 0.0 if beaten else -1.0
        return self.observe(), reward, won or not beaten, False, {"success": won}

    def parse(self, reply: str) -> tuple[str | None, Span]:
        """A reply is a thought, and then "Action:" and a card."""
        found = ACTION.search(reply)
        return (found[1], (0, found.start())) if found else (None, (0, len(reply)))

    def demonstrate(self) -> str:
        card = self.rng.choice(self.winners or self.hand)

        def say(fact: str, cards: object = "") -> str:
            return f"{self.rng.choice(SENTENCES[fact])} {cards}".strip()

        sentences = [
            self.rng.choice(OPENINGS[self.taken]),
            say("hand", listed(self.hand, "and")),
            say("lead", self.lead),
            say("winners", listed(self.winners, "or")) if self.winners else say("no winners"),
            say("plan", card),
        ]
        return f"{'. '.join(sentences)}.\nAction: {card}"

    def judge(self, reply: str) -> dict[str, bool]:
        """Whether the thought states the whole position truly: the trick, the hand, the lead, and what beats it.

        A fact is true if at least one sentence is on it, and all such sentences name just the right numbers.
        """
        _, (_, end) = self.parse(reply)
        said = claims(reply[:end])
        trick = ORDINALS[min(self.taken, self.max_turns - 1)]
        facts: dict[str, Any] = {"trick": [trick], "hand": self.hand, "lead": [self.lead], "winners": self.winners}
        checks = {}
        for fact, truth in facts.items():
            right = sorted(map(str, truth))
            checks[f"{fact}_true"] = bool(said[fact]) and all(named == right for named in said[fact])
        return checks | {"thought_true": all(checks.values())}

    def phrases(self) -> list[str]:
        openings = [opening for of_a_trick in OPENINGS for opening in of_a_trick]
        sentences = [f". {sentence}" for of_a_fact in SENTENCES.values() for sentence in of_a_fact]
        cards = [f" {card}" for card in self.deck]
        return [self.system, "Lead", " Hand", " and", " or", ".\nAction:", *cards, *openings, *sentences]
