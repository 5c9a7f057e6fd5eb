"""WebShop's text shop, in process: search, read, choose options and buy what an instruction asks for."""

import functools
import json
import random
from dataclasses import dataclass, replace

from .common.task import Observation, Options, Start, Step, Task, UserError
from .data import catalogue
from .data.catalogue import Goal, Product
from .data.retrieval import command

RESULTS, PER_PAGE = 50, 10
NEXT, PREVIOUS, HOME, BUY = "Next >", "< Prev", "Back to Search", "Buy Now"
SECTIONS = ["Description", "Features", "Reviews"]
THOUGHTS = ["I search for it", "It is not on this page", "This one fits", "I need this option", "All is as asked"]


@dataclass(frozen=True)
class Page:
    """Where the shopper is: the search page, results, an item with the options chosen, or a section of the item."""

    query: str = ""
    number: int = 0
    item: Product | None = None
    chosen: tuple[tuple[str, str], ...] = ()
    section: str = ""


@functools.cache
def goals(data: str, split: str) -> list[Product]:
    """The products that have an instruction. In a fixed shuffle, the first fifth are the test split, at most 500."""
    products = sorted((product for product in catalogue.load(data)[0] if product.instruction), key=lambda p: p.id)
    random.Random(0).shuffle(products)
    held_out = min(500, len(products) // 5)
    splits = {"train": products[held_out:], "test": products[:held_out], "all": products}
    if not splits.get(split):
        raise UserError(f"{data} has no goals in the split {split!r}; the splits are {', '.join(splits)}")
    return splits[split]


class WebShop(Task):
    system = (
        'You shop for a customer. Reply with one JSON object that has the keys "thoughts" and "action". The action is '
        "search[words] on the search page, and elsewhere click[label], with a label that the page shows in brackets."
    )
    conversation, max_turns = True, 15
    recipe = {"context": 8192, "sft_batch": 32, "thought_weight": 0.2, "valid_reward": 0.0, "invalid_reward": -0.2}
    recipe |= {"tcod_eta": 4, "eval_episodes": 500}
    nano_recipe = {"sft_steps": 40, "sft_batch": 2, "iterations": 2, "episodes": 8, "max_new_tokens": 64}
    nano_recipe |= {"context": 3072, "thought_weight": 1.0}

    def __init__(self, train: bool = False, data: str = "", split: str = "", text: bool = True) -> None:
        if not text:
            raise UserError("the task webshop is text only")
        self.products, self.index = catalogue.load(data)
        self.goals = goals(data, split or ("train" if train else "test"))
        self.problems = len(self.goals)

    def identities(self) -> list[str]:
        return [product.id for product in self.goals]

    def reset(self, *, seed: int | None = None, options: Options = None) -> Start:
        self.goal = Goal.of(self.goals[self.problem(seed, options)], random.Random(f"goal {seed}"))
        self.page, self.turn = Page(), 0
        return Observation(f"Instruction: {self.goal}\n{self.view(self.page)[0]}"), {}

    def search(self, query: str) -> list[Product]:
        return [self.products[i] for i in self.index.top(query, RESULTS)]

    def view(self, page: Page) -> tuple[str, dict[str, Page]]:
        """A page's text, and where each of its labels leads."""
        if not page.query:
            return "This is the search page.", {}
        links = {HOME: Page()}
        if page.item is None:
            found, first = self.search(page.query), page.number * PER_PAGE
            links |= {PREVIOUS: replace(page, number=page.number - 1)} if page.number else {}
            links |= {NEXT: replace(page, number=page.number + 1)} if found[first + PER_PAGE :] else {}
            shown = found[first : first + PER_PAGE]
            lines = [f"Page {page.number + 1} of {len(found)} results"]
            lines += [f"[{product.id}] {product.title} ${product.price:.2f}" for product in shown]
            inside = {product.id: replace(page, item=product) for product in shown}
        elif page.section:
            links[PREVIOUS], inside = replace(page, section=""), {}
            lines = [f"{page.section}: {getattr(page.item, page.section.lower())}"]
        else:
            links |= {PREVIOUS: Page(page.query, page.number), BUY: page}
            links |= {section: replace(page, section=section) for section in SECTIONS}
            lines, chosen, inside = [f"{page.item.title} ${page.item.price:.2f}"], dict(page.chosen), {}
            for name, values in page.item.options.items():
                lines.append(f"{name}: " + " ".join(f"[{v}]" + " (chosen)" * (chosen.get(name) == v) for v in values))
                inside |= {value: replace(page, chosen=tuple((chosen | {name: value}).items())) for value in values}
        return "\n".join([*lines, " ".join(f"[{label}]" for label in links)]), inside | links

    def accepts(self, action: str) -> bool:
        return bool(command(action, "search", "click")[0])

    def step(self, action: str | None) -> Step:
        self.turn += 1
        (verb, text), here = command(action, "search", "click"), self.page
        links = {label.lower(): page for label, page in self.view(here)[1].items()}
        clicked = links.get(text.lower()) if verb == "click" else None
        following = Page(text) if verb == "search" and not here.query else clicked
        bought = here.item if clicked and text.lower() == BUY.lower() else None
        reward = catalogue.reward(self.goal, bought, [value for _, value in here.chosen]) if bought else 0.0
        self.page = following or here
        seen = self.view(following)[0] if following else "That is not possible on this page."
        return Observation(seen), reward, bool(bought), self.turn >= self.max_turns, {"success": reward == 1}

    def demonstrate(self) -> str:
        """Search with the instruction's words, page on to the goal's product, and choose its options.

        The expert knows which product is meant. Where those words do not find it, it searches for the title.
        """
        page, wanted = self.page, self.goal.product
        found = self.search(page.query)
        missing = [value for value in self.goal.options.values() if value not in dict(page.chosen).values()]
        if not page.query:
            query = wanted.instruction.removeprefix("Find me ")
            thought, action = 0, f"search[{query if wanted in self.search(query) else wanted.title}]"
        elif wanted not in found:
            thought, action = 1, f"click[{HOME}]"
        elif page.section or page.item not in (None, wanted) or page.number > found.index(wanted) // PER_PAGE:
            thought, action = 1, f"click[{PREVIOUS}]"
        elif page.number < found.index(wanted) // PER_PAGE:
            thought, action = 1, f"click[{PREVIOUS if page.item else NEXT}]"
        elif page.item is None:
            thought, action = 2, f"click[{wanted.id}]"
        else:
            thought, action = (3, f"click[{missing[0]}]") if missing else (4, f"click[{BUY}]")
        return json.dumps({"thoughts": THOUGHTS[thought], "action": action}, ensure_ascii=False)

    def phrases(self) -> list[str]:
        fixed = [self.system, "Instruction: Find me ", "This is the search page.", "That is not possible on this page."]
        fixed += ['{"thoughts": "', '", "action": "', ']"}', "search[", "click[", NEXT, PREVIOUS, HOME, BUY]
        return [*fixed, *SECTIONS, *THOUGHTS]
