import json

import pytest
from helpers import data

import envs
from envs import UserError
from envs.common import validation
from envs.webshop import Goal, read_product, reward

TITLE = "Harbor Wool Cabin Socks Thick Warm Winter Hiking Boot Crew Gift"  # eleven nouns


def product(name, title, price="$15.00", query="other", category="Home", text="", **options):
    choices = {kind: [{"value": value} for value in values] for kind, values in options.items()}
    return {
        "asin": name, "name": title, "pricing": price, "query": query, "product_category": category,
        "full_description": text, "small_description": ["One", "Two"], "customization_options": choices or "",
    }  # fmt: skip


PRODUCTS = [
    product(
        "GOAL",
        TITLE,
        "$18.00",
        "socks",
        "Clothes \u203a Men \u203a Socks",
        Size=["Small", "Large"],
        Color=["Navy Blue", "Red"],
    ),
    product("DEAR", "Wool Cabin Socks", "$1,025.50", text="You can MACHINE WASH them.", Color=["Blue / Navy"]),
    product("TWO", "Wool Socks"),
    product("QUERY", "Wool Socks", query="Socks "),
    product("LEVELS", "Wool Socks", category="Clothes \u203a Men \u203a Feet"),
    product("ONE", "Wool for the Loom", query="socks"),
    product("NONE", "A Teapot", query="socks", text="wool"),
    *(product(f"MUG{i}", f"Mug {i}", price="") for i in range(60)),
]
LABELS = {name: {"attributes": ["washable", "merino wool"]} for name in ("TWO", "QUERY", "LEVELS", "ONE", "NONE")}
WISHES = ["machine wash", "wool merino"]
LABELS["GOAL"] = {"attributes": WISHES, "instruction": "Find me socks", "instruction_attributes": WISHES}


@pytest.fixture
def shop(tmp_path):
    (tmp_path / "items_shuffle.json").write_text(json.dumps(PRODUCTS))
    (tmp_path / "items_ins_v2.json").write_text(json.dumps(LABELS))
    env = envs.make("webshop", data=str(tmp_path), split="all")
    env.reset(seed=0)
    env.goal = Goal(env.goal.product, {"color": "navy blue", "size": "large"}, 20.0)
    return env


def click(env, *labels):
    return [env.step(f"click[{label}]") for label in labels][-1]


@pytest.mark.parametrize(
    ("labels", "reward"),
    [  # the goal has two attributes, two options and a price
        (["GOAL", "large", "NAVY BLUE"], 1),
        (["goal", "small", "navy blue", "Features", "< prev", "large"], 1),  # the last choice holds, over a detour
        (["GOAL", "large", "navy blue", "< Prev", "GOAL"], 3 / 5),  # leaving the item forgets its options
        (["GOAL", "large", "red"], 4 / 5),
        (["DEAR", "blue / navy"], 2 / 5),  # an attribute in its description, and the colour by token set
        (["TWO"], 0.5 * 2 / 5),  # 2 of 11 nouns; an attribute by token set, and the price
        (["QUERY"], 2 / 5),
        (["LEVELS"], 2 / 5),
        (["ONE"], 0.1 * 2 / 5),  # 1 of 11 nouns outweighs the equal query
        (["NONE"], 0),
    ],
)
def test_purchases_by_hand(shop, labels, reward):
    shop.step("search[wool]")
    _, paid, over, _, info = click(shop, *labels, "buy now")
    assert over and paid == pytest.approx(reward) and info["success"] == (reward == 1)


def test_the_pages_and_that_a_bad_action_changes_nothing(shop):
    assert "not possible" in click(shop, "Buy Now")[0].text
    first = shop.step("search[mug]")[0].text
    assert first.count("[MUG") == 10 and "$100.00" in first and "[< Prev]" not in first
    before = shop.page
    for action in ["click[MUG10]", "click[Buy Now]", "click[< Prev]", "search[wool]", "buy", None]:
        assert shop.step(action)[1:3] == (0, False) and shop.page == before
    last = click(shop, *["Next >"] * 4)[0].text
    assert "Page 5 of 50 results" in last and "[MUG49]" in last and "[Next >]" not in last
    assert click(shop, "MUG49", "Features")[0].text == "Features: One Two\n[Back to Search] [< Prev]"
    assert click(shop, "< Prev", "< Prev")[0].text == last
    assert click(shop, "Back to Search")[0].text == "This is the search page."


def test_goals_draw_their_options_and_price_limit_by_seed(shop):
    goals = [(shop.reset(seed=seed)[0].text, shop.goal) for seed in range(60)]
    assert {goal.limit for _, goal in goals} == {20, 30, 40, 50}
    assert len({tuple(goal.options.values()) for _, goal in goals}) == 4
    assert all(f"size: {goal.options['size']}, for at most {goal.limit:.2f}" in text for text, goal in goals)


def test_demonstrations_on_the_real_files_and_the_splits():
    env, rewards = envs.make("webshop", data=str(data("webshop")), split="all"), []
    for seed in range(5 * env.problems):
        options = {"problem": seed % env.problems}
        turns, _ = validation.expert_episode(env, seed, options)
        env.reset(seed=seed, options=options)
        rewards.append([env.step(env.parse(reply)[0])[1] for _, reply in turns][-1])
    print(f"{rewards.count(1)} of {len(rewards)}")
    assert rewards.count(1) >= 0.9 * len(rewards)
    train, test = (envs.make("webshop", data=str(data("webshop")), train=train) for train in (True, False))
    assert len({p.id for p in train.goals + test.goals}) == train.problems + test.problems == env.problems
    assert train.index is env.index


@pytest.mark.parametrize(
    ("products", "labels", "words"),
    [([{"asin": "A"}], {}, "item 1: it has no 'name'"), (PRODUCTS, {}, "no product"), (PRODUCTS, [], "must map")],
)
def test_bad_files_are_named(tmp_path, products, labels, words):
    with pytest.raises(UserError, match="one file named"):
        envs.make("webshop", data=str(tmp_path))
    (tmp_path / "items_shuffle.json").write_text(json.dumps(products))
    (tmp_path / "items_ins_v2.json").write_text(json.dumps(labels))
    with pytest.raises(UserError, match=words):
        envs.make("webshop", data=str(tmp_path))


@pytest.mark.parametrize(
    ("wanted", "chosen", "met"),
    [("small", "x-small", 0), ("x-large", "xx-large", 0), ("10 x 12", "12 x 10", 0), ("navy blue", "blue / navy", 1)],
)
def test_an_option_is_met_only_by_the_same_words(wanted, chosen, met):
    socks = read_product(product("A", TITLE), {})
    assert reward(Goal(socks, {"size": wanted}, 100), socks, [chosen]) == (met + 1) / 2


def test_a_text_stands_for_a_list_of_it_and_a_foreign_price_is_refused():
    socks = read_product(product("A", TITLE, "$1,850.00"), {"A": {"attributes": "wool"}})
    assert (socks.attributes, socks.price) == (["wool"], 1850)
    for price in ("18,50 €", "1.850,00 €", "1 850 kr"):
        with pytest.raises(ValueError, match=price):
            read_product(product("A", TITLE, price), {})
