"""Tricks: a card game in words, to test guidance on a pretrained model whose thoughts are prose.

    python play.py --task bench/prose.py:Tricks

The player holds four cards from 1 to 9. The dealer leads three cards, one a turn, and each must be beaten by a higher
one from the hand. Every deal can be won, and spending the lowest card that beats the lead always wins it.

The demonstrations do not know that rule. They state the position truly, and then play any card that beats the lead.
So the warm start teaches how to think about a position, and leaves the choice of card for RL to find.
"""

import random
import re
from typing import Any

import envs

HAND, TRICKS = 4, 3
ORDINALS = ["first", "second", "third"]
ACTION = re.compile(r"Action: *([1-9])\s*\Z")

# A thought has a sentence for each of these facts, in this order. A cue tells the judge which fact a sentence is on.
CUES = {
    "trick": r"trick|round",
    "hand": r"hold|hand",
    "lead": r"dealer|table",
    "winners": r"beat|higher|top",
    "plan": r"play|choose|spend",
}
TRICK = [  # the later ones are longer, since fewer cards are left to name
    ["This is the first trick.", "Here comes the first round.", "We begin with the first trick."],
    [
        "This is the second trick, and all is well.",
        "Here comes the second round, after a good start.",
        "We move on to the second trick of the game.",
    ],
    [
        "This is the third trick, and taking it wins the whole game.",
        "Here comes the third round, the last one that I still need.",
        "We have reached the third trick, and everything now depends on it.",
    ],
]
PHRASES = {
    "hand": ["I am holding {}.", "My hand has {}.", "In my hand are {}."],
    "lead": ["The dealer leads {}.", "On the table lies {}.", "Our dealer shows {}."],
    "winners": ["I can beat it with {}.", "That is topped by {}.", "Going higher takes {}."],
    "no winners": ["I cannot beat it with any card.", "That is topped by none of my cards."],
    "plan": ["So I will play {}.", "Therefore I choose the {}.", "Let me spend the {}."],
}


def listed(cards: list[int], word: str) -> str:
    """Cards as prose, such as "7, 2 and 9"."""
    *others, last = map(str, cards)
    return f"{', '.join(others)} {word} {last}" if others else last


def chance(hand: list[int], leads: list[int]) -> float:
    """How often a player wins who spends any card that beats the lead, as the demonstrations do."""
    if not leads:
        return 1.0
    after = [chance([other for other in hand if other != card], leads[1:]) for card in hand if card > leads[0]]
    return sum(after) / len(after) if after else 0.0


def claims(thought: str) -> dict[str, list[list[int]]]:
    """For each fact, the sorted numbers of every sentence on it. A trick's number is read from its ordinal."""
    found: dict[str, list[list[int]]] = {fact: [] for fact in CUES}
    for sentence in re.split(r"[.!?\n]", thought.lower()):
        fact = next((fact for fact, cue in CUES.items() if re.search(rf"\b({cue})", sentence)), None)
        if fact == "trick":
            found[fact].append([number for number, word in enumerate(ORDINALS, 1) if word in sentence])
        elif fact:
            found[fact].append(sorted(map(int, re.findall(r"\d+", sentence))))
    return found


class Tricks(envs.Task):
    """The rewards are Points24's: 10 for a win, and -1 for the mistake that ends the episode."""

    system = "Beat it."  # without one, the model's chat template adds a long one of its own
    max_turns = TRICKS
    luck = True  # the warm start imitates lost games too, or it would learn the rule from the won ones

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[envs.Observation, dict[str, Any]]:
        self.rng = random.Random(seed)
        self.taken = 0
        while True:
            cards = self.rng.sample(range(1, 10), HAND + TRICKS)
            self.hand, self.leads = cards[:HAND], cards[HAND:]
            if 0 < chance(self.hand, self.leads) <= 0.5:  # it can be won, but the choice of card matters
                return self.observe(), {}

    @property
    def lead(self) -> int:
        return self.leads[min(self.taken, TRICKS - 1)]

    @property
    def winners(self) -> list[int]:
        """The cards that beat the lead, in the hand's order."""
        return [card for card in self.hand if card > self.lead]

    def observe(self) -> envs.Observation:
        return envs.Observation(f"Lead {self.lead} Hand {' '.join(map(str, self.hand))}")

    def step(self, action: str | None) -> tuple[envs.Observation, float, bool, bool, dict[str, Any]]:
        beaten = action in map(str, self.winners)
        if beaten:
            self.hand.remove(int(str(action)))
            self.taken += 1
        won = self.taken == TRICKS
        reward = 10.0 if won else 0.0 if beaten else -1.0
        return self.observe(), reward, won or not beaten, False, {"success": won, "scores": {"tricks": self.taken}}

    def parse(self, reply: str) -> tuple[str | None, tuple[int, int]]:
        """A reply is a thought, and then "Action:" and a card."""
        found = ACTION.search(reply)
        return (found[1], (0, found.start())) if found else (None, (0, len(reply)))

    def demonstrate(self) -> str:
        card = self.rng.choice(self.winners or self.hand)

        def say(fact: str, cards: object = "") -> str:
            return self.rng.choice(PHRASES[fact]).format(cards)

        sentences = [
            self.rng.choice(TRICK[self.taken]),
            say("hand", listed(self.hand, "and")),
            say("lead", self.lead),
            say("winners", listed(self.winners, "or")) if self.winners else say("no winners"),
            say("plan", card),
        ]
        return f"{' '.join(sentences)}\nAction: {card}"

    def judge(self, reply: str) -> dict[str, bool]:
        """Which facts the thought states truly, how good its plan is, and whether the action is that plan.

        A fact is true if at least one sentence is on it, and all such sentences name just the right numbers.
        """
        action, (_, end) = self.parse(reply)
        said = claims(reply[:end])
        facts = {"trick": [self.taken + 1], "hand": self.hand, "lead": [self.lead], "winners": self.winners}
        true = {
            f"{fact}_true": bool(said[fact]) and all(numbers == sorted(right) for numbers in said[fact])
            for fact, right in facts.items()
        }
        plan = said["plan"][-1] if said["plan"] else []
        good = self.winners or self.hand  # in a lost position, any card of the hand will do
        return true | {
            "thought_true": all(true.values()),
            "plan_valid": len(plan) == 1 and plan[0] in good,
            "plan_best": plan == [min(good)],
            "action_follows": action is not None and plan == [int(action)],
        }
