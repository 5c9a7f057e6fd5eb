"""A number with its unit, as people write them. A sum that is left undone is no number."""

import re
from fractions import Fraction
from typing import NamedTuple

UNITS = [  # each unit, and then its other names
    "$ dollar usd", "€ euro eur", "£ gbp", "% percent", "° degree deg", "c celsius", "f fahrenheit",
    "mm millimeter millimetre", "cm centimeter centimetre", "m meter metre", "km kilometer kilometre",
    "in inch inches", "ft foot feet", "yd yard", "mi mile", "mg milligram", "g gram", "kg kilogram", "lb pound",
    "oz ounce", "ml milliliter millilitre", "l liter litre", "s sec second", "min minute", "h hr hour", "mi/h mph",
    "n newton", "j joule", "w watt", "v volt", "hz hertz", "pa pascal", "kj", "kw", "ms", "gb", "mb", "/ per",
    "day day", "week week", "month month", "year year", "cent cent",
]  # fmt: skip
SYMBOLS = {name + plural: names.split()[0] for names in UNITS for name in names.split()[1:] for plural in ("", "s")}
SYMBOLS |= {names.split()[0]: names.split()[0] for names in UNITS} | {"lbs": "lb"}
SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
COUNTS = "zero one two three four five six seven eight nine ten eleven twelve"
NO_UNITS = rf"""{COUNTS} {" ".join(SCALES)} \w+teen (?:twen|thir|for|fif|six|seven|eigh|nine)ty \w+illion lakh crore
half halve third quarter (?:four|fif|six|seven|eigh|nin|ten|\w+teen|hundred|thousand)th point negative below
plus minus times twice double triple divided over squared cubed factorial power sqrt root sin cos tan log
and or not no but if than more less fewer least most maybe something wrong incorrect""".split()
POWERS = {r"(?i)\b(?:square|sq) (\w+)": r"\1^2", r"(?i)\bcubic (\w+)": r"\1^3", "²": "^2", "³": "^3"}
POWERS |= {r" ?\^\{?([23])\}?": r"^\1"}
ASKS_PERCENT = r"(?i)(?<![\d\\])(?<!\d )(?:\\?%|percent)"  # "what percentage", but not "10% of"

NUMBER = re.compile(
    rf"""(?P<sign>[+-]?) \ ? (?P<currency>[$€£]?) \ ?
    (?P<written>
        (?:(?P<whole>\d{{1,9}})\ )? (?P<above>-?\d{{1,400}}) \ ?/\ ? (?P<below>[1-9]\d{{0,400}})  # 1/2 or 1 1/2
      | (?P<decimal>
            (?: [1-9]\d{{0,2}} (?:[, ]\d{{3}}){{1,99}} | \d{{1,400}} ) (?:\.\d{{1,400}})?  # 1,000.5
          | \.\d{{1,400}}
        )
        (?: (?: e | \ ?(?:\\times|\\cdot|x|\*)\ ?10\^\{{? ) (?P<power>[+-]?\d{{1,3}}) \}}? )?  # 1e3 or 1 x 10^3
    )
    (?:\ (?P<scale>{"|".join(SCALES)})\b)? (?P<rest>.*)""",
    re.VERBOSE | re.IGNORECASE,
)


class Quantity(NamedTuple):
    value: Fraction
    unit: list[str]  # its words, with one spelling for each unit that we know
    written: str  # the number as it stood
    is_measure: bool  # False for "12 Angry Men" and "5 May", whose words are part of a name


def unit_of(text: str) -> list[str] | None:
    """The words after a number, or None if they could change its value, as in "18 or more"."""
    for pattern, replacement in POWERS.items():
        text = re.sub(pattern, replacement, text)
    words = re.findall(r"[^\W\d]+|\^\d|\S", text.casefold())

    only_words = re.fullmatch(r"(?:[%°$€ ']|[^\W\d]+(?:\^[23])?/?)*+", text)
    is_variable = re.match(r"[a-zA-Z]\b| [cfjnvw]\b", text)
    opens_with_word = not words or words[0] in (*SYMBOLS, "is", "of") or re.match(r" [^\W\d]{3}", text)
    changes_value = any(re.fullmatch(f"(?:{'|'.join(NO_UNITS)})s?", word) for word in words)
    if is_variable or changes_value or not (only_words and opens_with_word):
        return None
    spelt = " ".join(SYMBOLS.get(word) or word.removesuffix("s") for word in words)
    return re.sub(r" ?([/^]) ?", r"\1", spelt).split()


def with_unit(formula: str) -> tuple[str, list[str]]:
    """A formula, and any unit that follows it."""
    found = re.fullmatch(r"(.*(?:[\d})]|\\pi))((?:°| [a-z]{2}| m\b).*)", formula)
    unit = found and unit_of(found[2])
    return (found[1], unit) if found and unit else (formula, [])


def slashed(text: str) -> str:
    r"""With 1/2 for \frac{1}{2}."""
    return re.sub(r" ?\\frac ?(?:\{(-?\d+)\}|(\d)) ?(?:\{(\d+)\}|(\d))", r" \1\2/\3\4", text)


def asked_units(question: str) -> set[str]:
    """The units that a question asks for in so many words, as "how many minutes" and "in cm" do."""
    sentences = re.split(r"(?<=[.?!])\s+", question.lower().strip())
    asking = next((sentence for sentence in reversed(sentences) if "?" in sentence), sentences[-1])
    words = re.findall(r"\b(?:how many|in) (?:more |total |square |cubic )?(\w\w+)", asking)
    plurals = [word for word in words if re.fullmatch(r".*s|.{2,3}|feet", word)]  # not "in week 2"
    return {part for word in plurals if word in SYMBOLS for part in SYMBOLS[word].split("/") if part}


def quantity(text: str) -> Quantity | None:
    """The one number that a text is: a decimal, a power of ten, a fraction or a short word."""
    first, space, others = text.partition(" ")
    if first.lower() in COUNTS.split():
        text = f"{COUNTS.split().index(first.lower())}{space}{others}"
    found = NUMBER.fullmatch(slashed(text).strip())
    if not found or (unit := unit_of(found["rest"])) is None:
        return None

    if found["decimal"]:
        value = Fraction(re.sub("[, ]", "", found["decimal"])) * Fraction(10) ** int(found["power"] or 0)
    else:
        value = Fraction(int(found["above"]), int(found["below"]))
        is_undone = value.denominator == 1 or value.denominator != int(found["below"])  # as 36/3 and 6/8 are
        if is_undone or (found["whole"] and not 0 < value < 1):
            return None
        value += int(found["whole"] or 0)
    value *= SCALES.get((found["scale"] or "").lower(), 1) * (-1 if found["sign"] == "-" else 1)
    is_name = re.search(r"[A-Z][a-z]{2}", found["rest"]) and unit[0] not in SYMBOLS
    return Quantity(value, [found["currency"], *unit] if found["currency"] else unit, found["written"], not is_name)


def same_quantity(given: Quantity, wanted: Quantity, question: str) -> bool:
    """Equal values, and equal units if both have one. Words may follow, as in "5 m long"."""
    if given.unit and wanted.unit and given.unit[: len(wanted.unit)] != wanted.unit:
        return False
    asked = asked_units(question) if given.unit and not wanted.unit else set()
    if asked and asked.isdisjoint(re.split("[ /^]", " ".join(given.unit))):
        return False
    if sorted([given.unit, wanted.unit]) == [[], ["%"]] and not re.search(ASKS_PERCENT, question):
        bare, percent = (wanted, given) if given.unit else (given, wanted)
        if abs(bare.value) < 1:  # a fraction, as 0.25 is for 25%
            return bare.value * 100 == percent.value
        return bare is given and bare.value == percent.value  # 25 is 25%, but 25% is not 25
    recurs = any(10**400 % number.value.denominator for number in (given, wanted))  # it has no exact decimal
    if recurs and "." in given.written + wanted.written:  # six digits will do, as in 0.333333
        return abs(given.value - wanted.value) <= abs(wanted.value) * Fraction(5, 10**6)
    return given.value == wanted.value
