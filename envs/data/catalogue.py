"""WebShop's products and goals, from its own files, and its reward for a purchase."""

import functools
import random
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..common.files import listed, load_json
from ..common.task import UserError, require
from .retrieval import Index, words
from .tables import read_table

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


def text(value: Any) -> str:
    """A field that may be missing, a text or a list of texts, on one line."""
    return " ".join(map(text, value)) if isinstance(value, list) else " ".join(str(value or "").split())


def prices_in(pricing: str) -> list[float]:
    """The numbers in "$1,200.00 - $1,300.00". Any other use of commas and points is refused."""
    numbers = [number.rstrip(".,") for number in re.findall(r"\.?\d[\d.,]*(?: \d[\d.,]*)*", pricing)]
    if not all(re.fullmatch(r"(\d*|\d{1,3}(,\d{3})+)(\.\d\d?)?", number) for number in numbers):
        raise ValueError(f"the price {pricing!r} must be written like $1,234.50")
    return [float(number.replace(",", "")) for number in numbers]


def read_product(record: dict[str, Any], labels: dict[str, Any]) -> Product:
    """As in the original, a product with no price costs 100, and one with a range has a fixed price inside it."""
    name, pricing = text(record["asin"]), record.get("pricing")
    prices = [price for part in listed(pricing) for price in prices_in(text(part))][:2] or [100.0]
    price, label = round(random.Random(name).uniform(prices[0], prices[-1]), 2), labels.get(name) or {}
    choices = (record.get("customization_options") or {}).items()
    options = {kind.lower(): [text(o["value"]).lower() for o in listed(some) if o["value"]] for kind, some in choices}
    attributes, wanted = (
        [text(a).lower() for a in listed(label.get(k))] for k in ("attributes", "instruction_attributes")
    )
    description, features = text(record.get("full_description")), text(record.get("small_description"))
    return Product(
        id=name, title=text(record["name"]), description=description, features=features, price=price,
        reviews=f"Average rating: {record.get('average_rating') or 'none'}", query=text(record.get("query")).lower(),
        categories={level.strip() for level in text(record.get("product_category")).split("\u203a")} - {""},
        options={kind: values for kind, values in options.items() if values},
        attributes=attributes, instruction=text(label.get("instruction")), wanted=wanted,
    )  # fmt: skip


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
    labels = {text(name): label for name, label in labels.items()}
    for product in read_table(only(Path(data), "items_shuffle*.json")).each(lambda row: read_product(row, labels)):
        if product.id not in ("", "nan"):  # the full file has some
            by_id.setdefault(product.id, product)
    products = list(by_id.values())
    if not any(product.instruction for product in products):
        raise UserError(f"no product in {data} has an instruction in {labelled.name}")
    texts = [text([p.title, p.description, p.features, *p.options.values()]) for p in products]
    return products, Index(texts, "webshop")


def nouns(title: str) -> set[str]:
    """A stand-in for spaCy's tagger: all words of two or more letters, but for function words."""
    return {word for word in words(title) if word.isalpha() and len(word) > 1} - set(FUNCTION_WORDS.split())


def type_reward(bought: Product, wanted: Product) -> float:
    goal = nouns(wanted.title)
    share = len(goal & nouns(bought.title)) / len(goal) if goal else 0.2
    related = bought.query == wanted.query or len(bought.categories & wanted.categories) >= 2
    return 0.0 if share == 0 else 0.1 if share < 0.1 else 1.0 if share > 0.2 or related else 0.5


def alike(wanted: str, offered: list[str]) -> bool:
    """Whether any has a token-set ratio above 85. The original's library rounds the ratio."""
    rapidfuzz = require("rapidfuzz", "webshop")
    ratio = functools.partial(rapidfuzz.fuzz.token_set_ratio, processor=rapidfuzz.utils.default_process)
    return any(wanted == one or round(ratio(wanted, one)) > 85 for one in offered)


def same_option(a: str, b: str) -> bool:
    """Being alike is not enough: `small` is much like `x-small`. Words may come in any order, but numbers may not."""
    return a == b or (sorted(words(a)) == sorted(words(b)) != [] and not re.search(r"\d", a))


def reward(goal: Goal, bought: Product, chosen: list[str]) -> float:
    """type x (attributes met + options met + [price within the limit]) / (attributes + options + 1)."""
    page = [field.lower() for field in (bought.title, bought.features, bought.description)]
    met = [alike(wish, bought.attributes) or any(wish in field for field in page) for wish in goal.product.wanted]
    met += [any(same_option(value, one) for one in chosen) for value in goal.options.values()]
    met += [bought.price <= goal.limit]
    return type_reward(bought, goal.product) * sum(met) / len(met)
