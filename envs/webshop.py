"""WebShop's text shop: search, read, choose options and buy what an instruction asks for."""

import functools
import json
import random
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .common.files import listed, load_json
from .common.task import Observation, Options, Start, Step, Task, UserError, require
from .data.retrieval import Index, command, words
from .data.tables import read_table

RESULTS, PER_PAGE = 50, 10
NEXT, PREVIOUS, HOME, BUY = "Next >", "< Prev", "Back to Search", "Buy Now"
SECTIONS = ["Description", "Features", "Reviews"]
THOUGHTS = ["I search for it", "It is not on this page", "This one fits", "I need this option", "All is as asked"]
FUNCTION_WORDS = "a an and as at by for from in into is it of on or our that the this to up with without you your"


@dataclass
class Product:
    id: str
    title: str
    description: str
    features: str
    reviews: str
    price: float
    query: str
    categories: set[str]
    options: dict[str, list[str]]  # values by name, in lower case
    attributes: list[str]  # hidden from the shopper
    instruction: str  # empty unless the product is a goal
    wanted: list[str]  # the attributes that the instruction asks for


@dataclass
class Goal:
    product: Product
    options: dict[str, str]
    limit: float

    @staticmethod
    def of(product: Product, rng: random.Random) -> "Goal":
        options = {name: rng.choice(values) for name, values in sorted(product.options.items())}
        return Goal(product, options, 10 * (product.price // 10 + rng.randint(1, 4)))

    def __str__(self) -> str:
        options = "".join(f", with {name}: {value}" for name, value in self.options.items())
        return f"{self.product.instruction}{options}, for at most {self.limit:.2f} dollars"


def line_of(value: Any) -> str:
    """A field that may be missing, a text or a list of texts, on one line."""
    return " ".join(map(line_of, value)) if isinstance(value, list) else " ".join(str(value or "").split())


def prices_in(pricing: str) -> list[float]:
    """The numbers in "$1,200.00 - $1,300.00". Any other use of commas and points is refused."""
    numbers = [number.rstrip(".,") for number in re.findall(r"\.?\d[\d.,]*(?: \d[\d.,]*)*", pricing)]
    if not all(re.fullmatch(r"(\d*|\d{1,3}(,\d{3})+)(\.\d\d?)?", number) for number in numbers):
        raise ValueError(f"the price {pricing!r} must be written like $1,234.50")
    return [float(number.replace(",", "")) for number in numbers]


def lowered(values: Any) -> list[str]:
    return [line_of(value).lower() for value in listed(values)]


def read_product(record: dict[str, Any], labels: dict[str, Any]) -> Product:
    """As in the original, no price means 100, and a range means a fixed price inside it."""
    name = line_of(record["asin"])
    prices = [x for part in listed(record.get("pricing")) for x in prices_in(line_of(part))][:2]
    prices, label = prices or [100.0], labels.get(name) or {}
    offered = (record.get("customization_options") or {}).items()
    options = {k.lower(): [o["value"] for o in listed(some) if o["value"]] for k, some in offered}
    levels = line_of(record.get("product_category")).split("\u203a")
    return Product(
        id=name,
        title=line_of(record["name"]),
        description=line_of(record.get("full_description")),
        features=line_of(record.get("small_description")),
        reviews=f"Average rating: {record.get('average_rating') or 'none'}",
        price=round(random.Random(name).uniform(prices[0], prices[-1]), 2),
        query=line_of(record.get("query")).lower(),
        categories={level.strip() for level in levels} - {""},
        options={kind: lowered(values) for kind, values in options.items() if values},
        attributes=lowered(label.get("attributes")),
        instruction=line_of(label.get("instruction")),
        wanted=lowered(label.get("instruction_attributes")),
    )


def only(folder: Path, pattern: str) -> Path:
    if len(found := sorted(folder.glob(pattern))) != 1:
        raise UserError(f"--data {folder} must be a folder with one file named {pattern}; it has {len(found)}")
    return found[0]


@functools.cache
def load(data: str) -> tuple[list[Product], Index]:
    if not data:
        raise UserError("the task webshop needs --data: a folder with items_shuffle*.json and items_ins_v2*.json")
    labels, by_id = load_json(labelled := only(Path(data), "items_ins*.json")), dict[str, Product]()
    if not (isinstance(labels, dict) and all(isinstance(label, dict) for label in labels.values())):
        raise UserError(f"{labelled} must map product ids to their attributes and instruction")
    labels = {line_of(name): label for name, label in labels.items()}
    for product in read_table(only(Path(data), "items_shuffle*.json")).each(lambda row: read_product(row, labels)):
        if product.id not in ("", "nan"):  # the full file has some
            by_id.setdefault(product.id, product)
    products = list(by_id.values())
    if not any(product.instruction for product in products):
        raise UserError(f"no product in {data} has an instruction in {labelled.name}")
    texts = [line_of([p.title, p.description, p.features, *p.options.values()]) for p in products]
    return products, Index(texts, "webshop")


def nouns(title: str) -> set[str]:
    """A stand-in for spaCy's tagger: all words of two or more letters, but for function words."""
    return {word for word in words(title) if word.isalpha() and len(word) > 1} - set(FUNCTION_WORDS.split())


def type_reward(bought: Product, wanted: Product) -> float:
    goal = nouns(wanted.title)
    recall = len(goal & nouns(bought.title)) / len(goal) if goal else 0.2
    related = bought.query == wanted.query or len(bought.categories & wanted.categories) >= 2
    return 0.0 if recall == 0 else 0.1 if recall < 0.1 else 1.0 if recall > 0.2 or related else 0.5


def alike(wanted: str, offered: list[str]) -> bool:
    """Whether any has a token-set ratio above 85. The original's library rounds the ratio."""
    rapidfuzz = require("rapidfuzz", "webshop")
    ratio = functools.partial(rapidfuzz.fuzz.token_set_ratio, processor=rapidfuzz.utils.default_process)
    return any(wanted == one or round(ratio(wanted, one)) > 85 for one in offered)


def same_option(a: str, b: str) -> bool:
    """The same words, since `small` is much like `x-small`. Only numbers must keep their order."""
    return a == b or (sorted(words(a)) == sorted(words(b)) != [] and not re.search(r"\d", a))


def reward(goal: Goal, bought: Product, chosen: list[str]) -> float:
    """type x (attributes met + options met + [price within limit]) / (attributes + options + 1)."""
    page = [field.lower() for field in (bought.title, bought.features, bought.description)]
    met = [alike(wish, bought.attributes) or any(wish in field for field in page) for wish in goal.product.wanted]
    met += [any(same_option(value, one) for one in chosen) for value in goal.options.values()]
    met += [bought.price <= goal.limit]
    return type_reward(bought, goal.product) * sum(met) / len(met)


@dataclass(frozen=True)
class Page:
    """The search page, results, an item with the options chosen, or a section of the item."""

    query: str = ""
    number: int = 0
    item: Product | None = None
    chosen: tuple[tuple[str, str], ...] = ()
    section: str = ""


@functools.cache
def goals(data: str, split: str) -> list[Product]:
    """The products with an instruction. A fixed fifth of them, at most 500, is the test split."""
    products = sorted((product for product in load(data)[0] if product.instruction), key=lambda p: p.id)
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
        self.products, self.index = load(data)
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
        paid = reward(self.goal, bought, [value for _, value in here.chosen]) if bought else 0.0
        self.page = following or here
        seen = self.view(following)[0] if following else "That is not possible on this page."
        return Observation(seen), paid, bool(bought), self.turn >= self.max_turns, {"success": paid == 1}

    def demonstrate(self) -> str:
        """Search with the instruction's words, page on to the product, and choose its options.

        The expert knows the product. Where those words do not find it, it searches for the title.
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
