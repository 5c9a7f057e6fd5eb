"""The default reward: what counts as the same answer."""

import itertools
import random
import re
import time
from pathlib import Path

import pytest

from envs import search
from envs.data.answers import final_answer, matches
from envs.data.choices import lettered, names_choice

pytestmark = pytest.mark.quick


def pairs(sign):
    for line in Path(__file__).with_name("pairs.txt").read_text(encoding="utf-8").splitlines():
        if line.startswith(sign):
            posed, replies = line[2:].split(" :: ")
            gold, _, question = posed.partition(" ?? ")
            for reply in replies.split(" | "):
                yield re.sub(r"\[\[(.*?)\]\](?!\])", r"\\boxed{\1}", reply), final_answer(gold)[0], question


def test_no_wrong_answer_is_paid():
    wrong = list(pairs("-"))
    assert len(wrong) >= 370 and [pair for pair in wrong if matches(*pair)] == []


def test_right_answers_that_are_marked_are_paid():
    right, doubtful = ([pair for pair in pairs(sign) if final_answer(pair[0])[1] < len(pair[0])] for sign in "+~")
    assert len(right) >= 150 and [pair for pair in right if not matches(*pair)] == []
    assert len(right) >= 0.97 * (len(right) + len(doubtful))


@pytest.mark.parametrize(
    ("reply", "right"),
    [("#### 42\nThat is 6 times 7.", 1), ("#### 42. It took 3 steps.", 1), ("#### 40\nAnother way gives 42.", 0)],
)
def test_gsm8ks_mark_holds_whatever_follows_it(reply, right):
    assert matches(reply, "42") == right


def test_a_letter_may_have_only_its_own_choices_text_after_it():
    choices = ["Vitamin C", "-5", "(1,2)", "Both A and B.", "$x^2$"]
    for (i, text), (j, letter) in itertools.product(enumerate(choices), enumerate("ABCDE")):
        assert matches(f"\\boxed{{{letter}. {text}}}", letter, "Which?" + lettered(choices)) == (i == j)


def test_no_reply_is_paid_for_two_answers():
    rng = random.Random(0)
    question = "Which?" + lettered(["5", "Vitamin C", "Paris"])
    golds = ["A", "B", "C", "5", "7", "-5", "0.05", "5, 7", "Paris", "Vitamin C", "Apollo 7"]
    pieces = [*golds, "b", "A.", "(B)", "C:", "5%", "five", "the answer is", "Answer:", "or", "=", "It is", ".", "\n"]
    paid = set()
    for _ in range(1500):
        reply = rng.choice(["%s", r"\boxed{%s}"]) % " ".join(rng.choices(pieces, k=rng.randint(1, 4)))
        found = [gold for gold in golds if matches(reply, gold, question)]
        assert len(found) <= 1, reply
        paid.update(found)
    assert paid == set(golds)


@pytest.mark.parametrize("knows_question", [True, False])
def test_no_copy_or_rearrangement_of_a_sum_is_paid_as_its_value(knows_question):
    rng = random.Random(0)
    joints = [" ", r"\,", r"\ ", "~", ", ", r"\quad ", ")(", "}{", " and ", "+", r"\,+\,", " - ", r"\times ", " plus "]
    forms = [
        r"\boxed{%s}",
        r"\boxed{(%s)}",
        r"\boxed{x = %s}",
        r"\boxed{\text{%s}}",
        "<answer>%s</answer>",
        "It is %s.",
    ]
    for _ in range(30):
        terms = [rng.randrange(1, 10 ** rng.randint(1, 3)) for _ in range(rng.randint(2, 3))]
        signs = [1, *(rng.choice([1, -1]) for _ in terms[1:])]
        value = sum(sign * term for sign, term in zip(signs, terms, strict=True))
        signed = [f"{'+' if sign > 0 else '-'} {term}" for sign, term in zip(signs, terms, strict=True)]
        question = f"What is {' '.join(signed)[2:]}?" if knows_question else ""
        copies = [" ".join(order).removeprefix("+ ") for order in itertools.permutations(signed)]
        copies += [joint.join(map(str, rng.sample(terms, len(terms)))) for joint in joints]
        for form in forms:
            assert matches(form % value, str(value), question) == (form != "It is %s.")
            assert [copy for copy in copies if matches(form % copy, str(value), question)] == []


@pytest.mark.parametrize("piece", ["9", "1 ", "1,", "1+", "a ", "(", "$", "**a", r"\boxed{", r"\text{", " ", "5 m "])
def test_a_reply_that_loops_is_judged_at_once(piece):
    started = time.process_time()
    for reply, gold in itertools.product([piece * 1000, f"\\boxed{{1 {piece * 1000}=?}}"], ["7", "B", "7, 8", "dog"]):
        assert not matches(reply, gold, "What is 3 + 4?")
    assert time.process_time() - started < 3


@pytest.mark.parametrize(
    ("said", "gold", "right"),
    [
        ("the Beatles.", "Beatles", True), ("1000", "1,000", True), ("US", "U.S.", True), ("a", "A", True),
        ("35", "3.5", False), ("5", "-5", False), ("12", "1/2", False), ("the", "A", False), ("?", "The The", False),
        ("vitamin", "Vitamin A", False), ("C", "C++", False), (".", "!!!", False),
    ],
)  # fmt: skip
def test_search_drops_only_the_punctuation_and_articles_that_mean_nothing(said, gold, right):
    assert (search.normalised(said) == search.normalised(gold)) == right


def test_an_option_is_named_in_any_dress():
    said = ["**B**", r"\text{B}", "(B) Blue.", "A, B", "B) red", "blue or red"]
    assert [names_choice(answer, ["red", "blue"], 1) for answer in said] == [True] * 3 + [False] * 3
