"""Rows, read as problems: a question with all its parts, and its right answers."""

import contextlib
import hashlib
import io
import math
import numbers
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ..common import validation
from ..common.files import listed, opened
from ..common.task import MARK, Task, UserError
from .answers import final_answer
from .cells import Source, is_picture, messages_of, sources, texts_in, tidy, unshown, words
from .choices import LETTERS, Reading, choices_in, lettered, unlettered
from .tables import Record, Table, uncased

PICTURES = ["images", "image", "picture", "pictures", "image_path", "image_paths", "img", "file_name", "file_names"]
COLUMNS = {  # as EasyR1, verl, TRL, GSM8K, MMLU, FlashRAG and others name them
    "question": ["problem", "prompt", "question", "messages", "conversations", "instruction"],
    "context": ["context", "passage", "article", "paragraph", "story", "table", "input"],
    "choices": ["choices", "options"],
    "pictures": PICTURES,
    "answer": ["answer", "golden_answers", "reward_model.ground_truth", "solution", "answers", "answerkey"],
}
WHOLE = {"prompt", "messages", "conversations"}
ALTERNATIVES = {"golden_answers", "answers", "reward_model.ground_truth"}  # of a list under these, any one is right
EMPTY: tuple[Any, ...] = (None, "", [])
CHOICE_COLUMNS = re.compile(r"(?:option|choice)?[_ ]?[a-j]|(?:option|choice)[_ ]?\d+")  # one column a choice
DECIMAL_COMMA = re.compile(r"-?(\d+|\d{1,3}([.\s]\d{3})+),\d+")


class Problem(NamedTuple):
    system: str
    question: str  # after any context, and with a MARK where each picture goes
    choices: list[str]
    pictures: list[Source]
    answers: list[str]  # any of them is right. Where there are choices, these are letters

    @property
    def prompt(self) -> str:
        return self.question + lettered(self.choices)


class Problems:
    """A table, read as problems. All its rows are checked here, so that a bad one shows before any long work."""

    def __init__(self, table: Table, named: dict[str, str], needs_answers: bool = True, answer_is: str = "") -> None:
        """`named` has the columns that the user chose for a part, with commas between them, or `none`."""
        self.table, self.needs_answers = table, needs_answers
        self.named = {part: [name.strip() for name in given.split(",")] for part, given in named.items() if given}
        self.plans: dict[tuple[str, ...], dict[str, list[str]]] = {}
        self.unused: dict[str, None] = {}  # the columns that are no part of a problem, in their order
        self.bare_letters = 0  # how many rows have a letter as their answer, and show no choices
        typed = table.class_labels & {name.lower() for name in self.named.get("answer", ["answer"])}
        self.reading = Reading(answer_is or ("index" if typed else ""))

        self.identities = list(table.each(self.check))
        if not self.identities:
            raise UserError(f"{table.name} holds no problems")
        if 2 * self.bare_letters > len(self) and self.unused and "choices" not in self.named:
            advice = f"name theirs among {', '.join(self.unused)} with --task-option choices=COLUMN,COLUMN, or =none"
            raise UserError(f"the answers in {table.name} are letters, but its questions show no choices; {advice}")
        self.reading.settle(table.name)

    def __len__(self) -> int:
        return len(self.identities)

    def __getitem__(self, i: int) -> Problem:
        problem, given = self.read(uncased(self.table[i]))
        return problem._replace(answers=self.reading.letters(given, problem.choices)) if problem.choices else problem

    def check(self, row: Record) -> str:
        """Refuse a row that is broken, or that would lose a part. Returns its identity."""
        problem, given = self.read(row := uncased(row))
        for picture in problem.pictures:
            with opened(picture):  # this refuses what is no picture, by its header
                pass
        if problem.choices:
            self.reading.narrow(given, problem.choices, self.needs_answers)
        elif given and re.fullmatch(r"\(?[A-Ja-j][.)]?", given[0]):
            self.bare_letters += not re.search(r"\bA\b.*\bB\b|\ba\).*\bb\)", problem.question, re.DOTALL)

        for column in self.plan(row)["unused"]:
            if row[column] not in EMPTY:
                if column not in self.unused and is_picture(row[column]) and not problem.pictures:
                    self.refuse_unused(column, "pictures")
                for part in ("question", "context"):
                    if column in COLUMNS[part] and unshown(row[column], f"{problem.system} {problem.prompt}"):
                        self.refuse_unused(column, part)
                self.unused[column] = None
        return self.identity(row)

    def refuse_unused(self, column: str, part: str) -> None:
        """The user may leave a part out, by naming the columns that are meant."""
        if part not in self.named:
            what = "a picture" if part == "pictures" else f"a {part}"
            advice = f"name all that it should see with --task-option {part}=COLUMN,COLUMN"
            advice += ", or =none" * (part != "question")
            raise UserError(f"its column {column!r} holds {what} that the model would not be shown; {advice}")

    def identity(self, row: Record) -> str:
        """A row is the same problem whichever of its context, choices and pictures the options show."""
        plan, pictures = self.plan(row), list[Source]()
        asked = [field(row, column) for column in plan["question"]]
        text = "\n".join(texts_in(asked))
        if context := [row[name] for name in plan["usual context"]]:
            text = "\n".join([*unshown(context, text), text])
        if given := [row[name] for name in plan["usual choices"] if row[name] not in EMPTY]:
            with contextlib.suppress(UserError):  # what is not shown need not be sound
                choices = choices_in(given)[0]
                text = unlettered(text, choices) + lettered(choices)

        found = [row[name] for name in plan["usual pictures"] if row[name]][:1]
        found = found or (messages_of(asked[0])[2] if isinstance(asked[0], list) else [])
        if found := found or [row[name] for name in plan["others"] if row[name] and is_picture(row[name])]:
            with contextlib.suppress(UserError, ValueError):
                pictures = sources(found, self.table.folder)
        return identity(text, pictures)

    def plan(self, row: Record) -> dict[str, list[str]]:
        """Which of a row's columns hold each part."""
        if (key := tuple(row)) not in self.plans:
            plan = {part: self.columns(row, part) for part in COLUMNS}
            if "context" not in self.named:  # a prompt is whole, and what another part uses is no context
                whole = not WHOLE.isdisjoint(plan["question"])
                taken = plan["question"] + plan["answer"]
                plan["context"] = [column for column in plan["context"] if not (whole or column in taken)]
            used = {column.partition(".")[0] for columns in plan.values() for column in columns} | {"system"}
            plan["unused"] = [name for name in row if name not in used]
            plan["others"] = [name for name in row if name not in plan["question"] + plan["answer"]]
            self.plans[key] = plan | {f"usual {part}": usual_columns(row, part) for part in COLUMNS}
        return self.plans[key]

    def columns(self, row: Record, part: str) -> list[str]:
        if self.named.get(part) == ["none"]:
            return []
        if part in self.named:
            return [name if name in row else name.lower() for name in self.named[part]]
        return usual_columns(row, part)

    def values(self, row: Record, part: str) -> list[Any]:
        """What a row has under a part's columns, but for what is empty."""
        try:
            values = [field(row, column) for column in self.plan(row)[part]]
        except LookupError:
            raise self.lacks(row, part) from None
        while values and values[-1] in EMPTY:
            values.pop()
        return [value for value in values if value not in EMPTY or part == "choices"]  # a gap would shift the letters

    def lacks(self, row: Record, part: str) -> UserError:
        columns = " or ".join(self.plan(row)[part] or COLUMNS[part])
        advice = f"Its columns are: {', '.join(map(repr, row))}. Name one with --task-option {part}=COLUMN"
        return UserError(f"it has no {part} under {columns}. {advice}")

    def read(self, row: Record) -> tuple[Problem, list[str]]:
        """A row's problem, and its answers as the file gives them, with any empty ones."""
        if not self.plan(row)["question"]:
            raise self.lacks(row, "question")
        asked = self.values(row, "question") or [""]
        given = [answer for some in self.values(row, "answer") for answer in listed(some)]
        system, pictures = str(row.get("system") or ""), self.values(row, "pictures")
        if "pictures" not in self.named:  # two such columns are more often a path and the picture itself
            pictures = pictures[:1]

        if isinstance(asked[0], list):
            own_system, texts, inside = messages_of(asked[0])
            if len(texts) > 2:
                raise UserError("its prompt must be one user message, between any system message and any answer")
            system, asked, given, pictures = own_system or system, texts[:1], given or texts[1:], pictures or inside
        paragraphs = [text_for("context", text) for text in self.values(row, "context")]
        question = "\n\n".join(paragraphs + [text_for("question", text) for text in asked])

        pictures = sources(pictures, self.table.folder)
        if question.count(MARK) not in (0, len(pictures)):
            raise UserError(f"it has {question.count(MARK)} {MARK}, but {len(pictures)} pictures")

        choices, labels = choices_in(self.values(row, "choices"))
        choices = [tidy(choice) for choice in choices]
        given = [LETTERS[labels.index(answer)] if answer in labels else answer for answer in given]
        answers = [self.answer_of(answer, as_written=bool(choices)) for answer in given]
        if self.needs_answers and not (answers and all(answers)):
            if not self.plan(row)["answer"]:
                raise self.lacks(row, "answer")
            raise UserError(f"its answer must be a text, a number or a list of those, not {given or None!r:.60}")
        if self.needs_answers and "answer" not in self.named:
            check_gold("".join(self.plan(row)["answer"]), given, bool(choices))
        return Problem(system, unlettered(question, choices), choices, pictures, list(filter(None, answers))), answers

    def answer_of(self, given: Any, as_written: bool = False) -> str:
        """An answer as a text, or an empty one. A spreadsheet that saves with semicolons has decimal commas."""
        if not isinstance(given, str | numbers.Number) or (isinstance(given, float) and math.isnan(given)):
            return ""
        answer = final_answer(tidy(str(given)))[0]
        if self.table.delimiter == ";" and not as_written and DECIMAL_COMMA.fullmatch(answer):
            if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", answer):
                whole, fraction = answer.replace(",", ""), answer.replace(",", ".")
                raise UserError(f"its answer {answer} may be {whole} or {fraction}; write the one that is meant")
            return re.sub(r"[.\s]", "", answer).replace(",", ".")
        return answer


def usual_columns(row: Record, part: str) -> list[str]:
    """Those that hold a part if no option names any."""
    found = [name for name in COLUMNS[part] if name.partition(".")[0] in row]
    if part == "choices" and not found:  # a and b alone are more often a sum's terms
        spread = [name for name in row if CHOICE_COLUMNS.fullmatch(name)]
        if {"a", "b", "c", "d"} <= set(spread) or sum(len(name) > 2 for name in spread) > 1:
            return sorted(spread, key=lambda name: (len(name), name))
    return found if part in ("context", "pictures") else found[:1]


def check_gold(column: str, given: list[Any], has_choices: bool) -> None:
    """Refuse an answer that may mean something else than we would pay for. With no column, it is a message's."""
    text, option = str(given[0]).strip(), f"--task-option answer={column or 'COLUMN'}"
    if len(given) > 1 and column not in ALTERNATIVES:
        advice = f"If any one is right, call the column answers, or give {option}; if all are needed, write one text"
        raise UserError(f"its answer is the list {given!r:.60}. {advice}")
    if column in ("solution", "") and not has_choices and final_answer(text)[1] == len(text) and is_prose(text):
        advice = f"put the answer in \\boxed{{}}, or give {option} to take a column as it stands"
        raise UserError(f"its solution {text!r:.60} marks no answer; {advice}")


def is_prose(text: str) -> bool:
    """Whether it has a word outside TeX's commands, and a sentence's length or its end."""
    has_word = re.search(r"(?<![\\\w{])[^\W\d_]{2}", text)
    return bool(has_word and (len(text.split()) > 3 or re.search(r"\s.*\.$|。$", text)))


def field(row: Record, column: str) -> Any:
    """A dot leads into a nested object."""
    outer, _, inner = column.partition(".")
    if column in row or not isinstance(row[outer], dict):
        return row[column]
    return field(uncased(row[outer]), inner)


def text_for(part: str, value: Any) -> str:
    if not isinstance(value, str):
        advice = f"name another column with --task-option {part}=COLUMN" + ", or =none" * (part == "context")
        raise UserError(f"its {part} must be a text, not {value!r:.60}; {advice}")
    if part == "question" and not value.strip():
        raise UserError("its question is empty")
    return tidy(value)


def identity(prompt: str, pictures: Iterable[Source] = ()) -> str:
    """What makes a problem the one that it is: its words and its pictures.

    Spacing, case and the order of choices do not count. A picture counts by its size and its first bytes.
    """
    stem, *choices = re.split(r"\n\(?[A-Z][.)] ", tidy(prompt.replace(MARK, " ")))
    digest = hashlib.sha256(words(" ".join([stem, *sorted(choices)])).encode(errors="replace"))
    for picture in pictures:
        try:
            with open(picture, "rb") if isinstance(picture, Path) else io.BytesIO(picture.getvalue()) as file:
                digest.update(file.read(2**16) + b"%d" % file.seek(0, io.SEEK_END))
        except (OSError, ValueError):  # it may be missing if it is not shown
            digest.update(Path(str(picture)).name.encode(errors="replace"))
    return digest.hexdigest()[:16]


def first_shown(env: Task, problem: int) -> str:
    """The identity of a problem in any task: that of its first observation."""
    first = validation.start(env, 0, {"problem": problem})
    pixels = "".join(hashlib.sha256(picture.tobytes()).hexdigest() for picture in first.pictures)
    return identity(first.written()) + pixels
