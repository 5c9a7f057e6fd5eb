"""Points24, by RL4VLM's rules: write a formula that makes 24 from four cards, a symbol a turn.

Unlike the original, formulas are exact fractions, with only binary + - * / and brackets.
"""

import ast
import functools
import hashlib
import itertools
import json
import operator
import random
import re
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from .common import cards
from .common.task import Observation, Options, Start, Step, Task, UserError, read_json

NUMBERS = [str(n) for n in range(1, 11)]
OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
SIGNS: dict[type, str] = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"}
PRECEDENCE = {"+": 1, "-": 1, "*": 2, "/": 2}
Formula = tuple[str, ...]


@functools.lru_cache(maxsize=2**14)  # every turn of an episode is judged on its plan
def evaluate(formula: Formula) -> Fraction | None:
    """The exact value of a sequence of symbols, or None if it is malformed or divides by zero."""

    def value(node: ast.expr) -> Fraction:
        match node:
            case ast.Constant(int(number)) if str(number) in NUMBERS:
                return Fraction(number)
            case ast.BinOp(left, sign, right):
                return OPERATORS[SIGNS[type(sign)]](value(left), value(right))
        raise ValueError(node)  # such as a sign with nothing before it

    try:
        return value(ast.parse(" ".join(formula), mode="eval").body)
    except (SyntaxError, ValueError, ZeroDivisionError, RecursionError, MemoryError):
        return None


@functools.cache
def formulas(
    values: tuple[int, ...], signs: str, target: int | None = None
) -> dict[Fraction, set[tuple[Formula, int]]]:
    """Every (formula, precedence) of all the sorted values, with no needless bracket, by result."""
    if len(values) == 1:
        return {Fraction(values[0]): {((str(values[0]),), 3)}}
    found: dict[Fraction, set[tuple[Formula, int]]] = {}
    splits = {
        (tuple(sorted(p[:n])), tuple(sorted(p[n:]))) for p in itertools.permutations(values) for n in range(1, len(p))
    }
    for left, right in splits:
        for (a, lefts), (b, rights), sign in itertools.product(
            formulas(left, signs).items(), formulas(right, signs).items(), signs
        ):
            if sign == "/" and b == 0:
                continue
            result, level = OPERATORS[sign](a, b), PRECEDENCE[sign]
            if target is None or result == target:
                for (x, x_level), (y, y_level) in itertools.product(lefts, rights):
                    x = ("(", *x, ")") if x_level < level else x
                    y = ("(", *y, ")") if y_level < level + (sign in "-/") else y
                    found.setdefault(result, set()).add(((*x, sign, *y), level))
    return found


@functools.cache
def solve(values: tuple[int, ...], target: int = 24, signs: str = "+-*/") -> list[Formula]:
    """A hand's solutions: the shortest first, and then those that start with larger numbers."""
    found = {formula for formula, _ in formulas(tuple(sorted(values)), signs, target).get(Fraction(target), ())}
    return sorted(found, key=lambda f: (len(f), [-int(s) for s in f if s in NUMBERS], f))


def written(formula: Sequence[str]) -> str:
    """Symbols as text. A space parts adjacent numbers, so that 2 then 4 does not read as 24."""
    return re.sub(r"(?<!\d) | (?!\d)", "", " ".join(formula))


@functools.cache
def places(size: int) -> dict[tuple[int, ...], float]:
    """Every hand, as sorted values, with its place from 0 to 1 in a fixed, random order."""
    hands = list(itertools.combinations_with_replacement(range(1, 11), size))
    hands.sort(key=lambda hand: hashlib.sha256(bytes(hand)).digest())
    return {hand: (i + 0.5) / len(hands) for i, hand in enumerate(hands)}


class Points24(Task):
    target, hand, signs, max_turns = 24, 4, "+-*/", 22
    luck = True  # some hands have no solution, and the agent must learn to say so
    split_options = ("taught", "held_out")
    action_names = [*NUMBERS, *"+-*/()="]
    tool = {
        "name": "solutions",
        "description": "List formulas that solve a hand. An empty list means that it has no solution.",
        "parameters": {
            "type": "object",
            "properties": {"ranks": {"type": "array", "items": {"type": "integer"}, "description": "1 (ace) to 13"}},
            "required": ["ranks"],
        },
    }
    recipe = {  # the paper's numbers, where they are not config.py's defaults
        "task_option": {"taught": "0.35", "held_out": "0.1"},  # ours, to leave RL some hands
        "sft_steps": 782,  # 50,000 rows
        "sft_batch": 64,
        "episodes": 152,  # about 1,024 turns
        "eval_every": 15,
        # These are ours, from docs/results.md.
        "ppo": {"placement": "loss", "loss": {"beta": 30.0}, "advantage": {"beta": 100.0}},
        "opd": {"episodes": 64},
    }
    nano_recipe = {
        "task_option": {"size": "112x28", "taught": "1", "held_out": "0"},  # one image token a card
        "sft_steps": 3500,
        "sft_batch": 32,
        "iterations": 24,
        "eval_every": 8,
        "episodes": 384,
        "whole_episodes": True,
        "max_new_tokens": 48,
        "ppo": {
            "temperature": 1.0, "epochs": 3, "minibatches": 3, "lr": 1.5e-4, "final_lr": 3e-5, "warm_up": 0.2,
            "placement": "loss", "loss": {"beta": 3.0}, "advantage": {"beta": 10.0},
            "weighting": "ema", "ema_alpha": 0.3,
        },
    }  # fmt: skip

    def __init__(
        self,
        train: bool = False,
        size: str = "300",  # of the picture
        ranks: int = 13,  # the highest rank in the deck
        text: bool = False,  # state the cards in words
        taught: float = 1.0,  # the fraction of hands that the warm start may demonstrate
        held_out: float = 0.0,  # the fraction that neither it nor training is ever dealt
    ) -> None:
        if not 1 <= ranks <= 13:
            raise UserError(f"the option ranks={ranks} must be from 1 to 13")
        if not (0 <= taught <= 1 and 0 <= held_out <= 1):
            raise UserError(f"the options taught={taught} and held_out={held_out} must each be from 0 to 1")
        self.taught, self.held_out = taught, held_out
        if train and all(self.kind_of(hand) == "held-out" for hand in places(self.hand) if hand[-1] <= ranks):
            raise UserError(f"the option held_out={held_out} leaves no hand to train on")
        self.train, self.picture_size, self.highest, self.text = train, cards.picture_size(str(size)), ranks, text
        self.rules = (
            f"Make {self.target} from the {self.hand} cards, using each of them exactly once. "
            "An ace counts 1; jack, queen and king count 10. You write the formula one symbol a turn, "
            f"and hand it in with =. The symbols are: {' '.join(self.action_names)}\n"
            'Reply with one JSON object that has these keys, in this order: "cards" (their values, ascending), '
            '"formula" (as written so far), "thoughts" (the whole formula that you plan) and "action" (one symbol).\n'
            "The formula so far: "
        )

    def kind_of(self, ranks: Sequence[int]) -> str:
        """Taught, untaught or held-out, by its values: a jack cannot stand in for a ten."""
        place = places(len(ranks))[tuple(sorted(map(cards.value, ranks)))]
        if place > 1 - self.held_out:
            return "held-out"
        return "taught" if place < self.taught else "untaught"

    def deal(self, rng: random.Random) -> list[int]:
        while True:
            ranks = [rng.randint(1, self.highest) for _ in range(self.hand)]
            if not (self.train and self.kind_of(ranks) == "held-out"):
                return ranks

    def reset(self, *, seed: int | None = None, options: Options = None) -> Start:
        rng = random.Random(seed)
        self.ranks = list((options or {}).get("ranks") or self.deal(rng))
        self.values = sorted(map(cards.value, self.ranks))
        self.formula: list[str] = []
        self.unused, self.turn = list(self.values), 0
        dealt = [(rank, rng.randrange(4)) for rank in self.ranks]
        width, height = self.picture_size
        rows = [dealt] if width >= 2 * height or self.hand == 2 else [dealt[:2], dealt[2:]]
        self.pictures = [] if self.text else [cards.table(rows, self.picture_size)]
        return self.observe(), {"kind": self.kind_of(self.ranks)}

    def observe(self) -> Observation:
        hand = f"The cards: {' '.join(cards.NAMES[rank] for rank in self.ranks)}\n" if self.text else ""
        return Observation(hand + self.rules + written(self.formula), self.pictures)

    def step(self, action: str | None) -> Step:
        self.turn += 1
        reward, terminated, truncated = 0.0, False, self.turn >= self.max_turns
        if truncated or action is None or action not in self.action_names:
            reward = -1.0
        elif action == "=":
            terminated = True
            reward = 10.0 if self.wins(self.formula) else -1.0
        elif action not in NUMBERS:
            self.formula.append(action)
        elif int(action) in self.unused:
            self.unused.remove(int(action))
            self.formula.append(action)
        else:
            reward = -1.0
        terminated |= self.train and reward < 0 and not truncated  # at the first mistake
        return self.observe(), reward, terminated, truncated, {"success": reward > 0, "kind": self.kind_of(self.ranks)}

    def wins(self, formula: Sequence[str]) -> bool:
        uses_the_hand = sorted(int(symbol) for symbol in formula if symbol in NUMBERS) == self.values
        return uses_the_hand and evaluate(tuple(formula)) == self.target

    def plan(self) -> Formula | None:
        """The solver's first solution that continues the formula so far."""
        solutions = solve(tuple(self.values), self.target, self.signs)
        return next((plan for plan in solutions if list(plan[: len(self.formula)]) == self.formula), None)

    def demonstrate(self) -> str:
        plan = self.plan()
        thoughts = f"I plan {written(plan)}" if plan else "There is no solution from here"
        action = (*plan, "=")[len(self.formula)] if plan else "="
        return json.dumps(
            {"cards": self.values, "formula": written(self.formula), "thoughts": thoughts, "action": action}
        )

    def is_taught(self) -> bool:
        return self.kind_of(self.ranks) == "taught"

    def judge(self, reply: str) -> dict[str, bool]:
        fields = read_json(reply)
        seen = fields.get("cards")
        stated = max(re.findall(r"[\d(][\d+\-*/() ]*", str(fields.get("thoughts"))), key=len, default="")
        plan = re.findall(r"\d+|\S", stated)
        extends = plan[: len(self.formula)] == self.formula
        checks = {
            "cards_read": isinstance(seen, list) and sorted(map(str, seen)) == sorted(map(str, self.values)),
            "plan_true": extends and self.wins(plan) if plan else bool(fields) and self.plan() is None,
        }
        if self.turn == 0 and self.plan():  # once a hand, so long episodes weigh no more
            checks["plan_valid"] = checks["plan_true"]
        return checks

    def use_tool(self, arguments: dict[str, Any]) -> list[str] | str:
        ranks = arguments.get("ranks")
        if not (isinstance(ranks, list) and len(ranks) == self.hand and all(r in range(1, 14) for r in ranks)):
            return f"ranks must be {self.hand} whole numbers from 1 to 13"
        values = tuple(sorted(cards.value(int(rank)) for rank in ranks))
        return [written(plan) for plan in solve(values, self.target, self.signs)[:30]]

    def phrases(self) -> list[str]:
        fixed = ['{"cards": [', '], "formula": "', '", "thoughts": "', "I plan ", "There is no solution from here"]
        return [self.rules, "The cards: ", *fixed, '", "action": "', '"}', "10", *(f"{n}, " for n in NUMBERS)]
