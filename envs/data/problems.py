"""A table's rows, read as problems: a question with all its parts, and its right answers."""

import functools
import numbers
import re
from typing import Any, NamedTuple

import numpy as np

from ..common.files import listed, opened
from ..common.task import UserError
from . import identity
from .answers import final_answer
from .cells import Source, check_marks, is_blank, messages_of, sources, tidy
from .choices import LETTERS, LOOSE, READINGS, choices_in, letter_of, lettered, unlettered
from .schema import Schema
from .tables import Record, Table

ALTERNATIVES = {"golden_answers", "answers", "reward_model.ground_truth"}  # any of a list is right
DECIMAL_COMMA = re.compile(r"-?(\d+|\d{1,3}([.\s]\d{3})+),\d+")


class Problem(NamedTuple):
    system: str
    question: str  # after any context, and with a MARK where each picture goes
    choices: list[str]
    pictures: list[Source]
    answers: list[str]  # any of them is right. Where there are choices, these are letters
    prefill: str  # the start of the reply

    @property
    def prompt(self) -> str:
        return self.question + lettered(self.choices)


class Problems:
    """All rows are checked here, so that a bad one shows before any long work."""

    def __init__(self, table: Table, needs_answers: bool, answer_is: str, ignore: str, **named: str) -> None:
        if not len(table):
            raise UserError(f"{table.name} holds no problems")
        if answer_is not in ("", *READINGS):
            raise UserError(f"answer_is={answer_is} is unknown; choose letter, index, number or text")
        self.table, self.needs_answers = table, needs_answers
        self.schema = Schema(table, named, ignore)
        self.answer_column = "".join(self.schema.parts["answer"])
        kind = table.features.get(self.answer_column.partition(".")[0])
        self.class_names = getattr(kind, "names", [])  # a ClassLabel's
        self.is_float32 = "'float32'" in repr(kind)

        # One row cannot tell: among the choices 1, 2, 3 and 4, the answer 2 may be any of three.
        self.readings = [answer_is] if answer_is else ["index"] if self.class_names else READINGS
        self.with_choices = self.bare_letters = 0  # rows: the second have a letter and no choices
        self.identities = list(table.each(self.check))
        self.remark = f"the columns of {table.name} are {self.schema}"
        if self.with_choices and self.readings:
            self.remark += f"; each answer is read as a choice's {self.readings[0]}"
        if self.with_choices and len(exact := [r for r in self.readings if r != LOOSE]) > 1:
            advice = f"give --task-option answer_is={' or ='.join(exact)}, or write them as letters"
            raise UserError(f"the answers in {table.name} could name other choices; {advice}")
        if 2 * self.bare_letters > len(self) and self.schema.undecided and not named.get("choices"):
            raise UserError(
                f"the answers in {table.name} are letters, but its questions show no choices; name "
                f"theirs among {', '.join(self.schema.undecided)} with --task-option "
                "choices=COLUMN,COLUMN, or =none"
            )

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, i: int) -> Problem:
        problem = self.read(self.table[i])
        answers = problem.answers
        if problem.choices:
            answers = [letter_of(a, problem.choices, way) for way in self.readings[:1] for a in answers]
        return problem._replace(answers=list(filter(None, answers)))

    def check(self, row: Record) -> str:
        """Refuse a row that is broken, or that would lose a part. Returns its identity."""
        problem = self.read(row)
        for picture in problem.pictures:
            with opened(picture):  # this refuses what is no picture, by its header
                pass
        for answer in problem.answers if problem.choices else []:
            fitting = [way for way in self.readings if letter_of(answer, problem.choices, way)]
            if self.needs_answers and not fitting:
                raise UserError(
                    f"its answer {answer!r} is neither a choice, nor names one as the file's others "
                    "do; if the file has no choices, give --task-option choices=none"
                )
            self.readings, self.with_choices = fitting, self.with_choices + 1
        if not problem.choices and re.fullmatch(r"\(?[A-Ja-j][.)]?", "".join(problem.answers[:1])):
            self.bare_letters += not re.search(r"(?s)\bA\b.*\bB\b|\ba\).*\bb\)", problem.question)
        self.schema.check_unused(row, f"{problem.system} {problem.prompt}")
        return identity.of_row(row, self.schema, self.table.folder)

    def read(self, row: Record) -> Problem:
        """A row's problem, with its answers as the file gives them."""
        values = functools.partial(self.schema.values, row)
        asked, pictures = values("question") or [""], values("pictures")
        answers = [answer for some in values("answer") for answer in listed(some)]
        system, prefill = "".join(map(str, values("system"))), ""
        if "pictures" not in self.schema.named:  # two usual columns are a path and its picture
            pictures = pictures[:1]

        if isinstance(asked[0], list):
            own_system, (first, *replies), inside = messages_of(asked[0])
            if len(replies) > 1:
                raise UserError("its prompt must have one user message")
            system, asked, pictures = own_system or system, [first], pictures or inside
            if self.schema.parts["question"][0] in ("messages", "conversations"):  # an exchange
                answers = answers or list(replies)
            else:
                prefill = "".join(replies)
        paragraphs = [text_for("context", text) for text in values("context")]
        question = "\n\n".join(paragraphs + [text_for("question", text) for text in asked])
        pictures = sources(pictures, self.table.folder)
        check_marks(question, pictures)

        choices, labels = choices_in(values("choices"))
        choices = [tidy(choice) for choice in choices]
        answers = [LETTERS[labels.index(a)] if a in labels else a for a in answers]
        texts = [self.answer_of(answer, bool(choices)) for answer in answers]
        if self.needs_answers:
            self.check_answers(answers, texts, bool(choices))
        return Problem(system, unlettered(question, choices), choices, pictures, texts, prefill)

    def answer_of(self, given: Any, has_choices: bool) -> str:
        """An answer as a text, or an empty one."""
        if not isinstance(given, str | numbers.Number) or is_blank(given):
            return ""
        answer = final_answer(tidy(str(given)))[0]
        if has_choices:
            return answer
        if self.class_names and isinstance(given, int):
            return self.class_names[given] if given >= 0 else ""
        if self.is_float32 and isinstance(given, float):
            return str(np.float32(given))  # the digits that were written, as 0.1
        if self.table.delimiter not in (";", "\t") or not DECIMAL_COMMA.fullmatch(answer):
            return answer
        if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", answer):
            meanings = f"{answer.replace(',', '')} or {answer.replace(',', '.')}"
            raise UserError(f"its answer {answer} may be {meanings}; write the one that is meant")
        return re.sub(r"[.\s]", "", answer).replace(",", ".")

    def check_answers(self, given: list[Any], texts: list[str], has_choices: bool) -> None:
        """Refuse answers that are missing, or that may mean another thing than we would pay for."""
        column = self.answer_column
        if not (texts or column):
            raise UserError(self.schema.lacks("answer"))
        if not (texts and all(texts)):
            raise UserError(f"its answer must be a text, a number or a list, not {given or None!r:.60}")
        if "answer" in self.schema.named:
            return
        text, option = tidy(str(given[0])), f"--task-option answer={column or 'COLUMN'}"
        if len(given) > 1 and column not in ALTERNATIVES:
            advice = f"If any one is right, give {option}; if all are needed, write one text"
            raise UserError(f"its answer is the list {given!r:.60}. {advice}")
        is_prose = re.search(r"(?<![\\\w{])[^\W\d_]{2}", text) and re.search(r"\s|。", text)
        if column in ("solution", "") and not has_choices and texts[0] == text and is_prose:
            advice = f"put the answer in \\boxed{{}}, or give {option} to take a column as it stands"
            raise UserError(f"its solution {text!r:.60} marks no answer; {advice}")


problems_of = functools.cache(Problems)  # once a process, however many envs there are


def text_for(part: str, value: Any) -> str:
    if not isinstance(value, str):
        advice = f"see --task-option {part}=COLUMN" + ", or =none" * (part == "context")
        raise UserError(f"its {part} must be a text, not {value!r:.60}; {advice}")
    if part == "question" and not value.strip():
        raise UserError("its question is empty")
    return tidy(value)
