"""Rows, read as problems: a question with all its parts, and its right answers."""

import base64
import hashlib
import io
import math
import numbers
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from . import edge
from .answers import final_answer
from .choices import LETTERS, Reading, choices_in, lettered, unlettered
from .files import listed, opened
from .tables import Record, Table, uncased
from .task import MARK, Task, UserError

Source = Path | io.BytesIO  # of a picture

PICTURES = ["images", "image", "picture", "pictures", "image_path", "image_paths", "img", "file_name", "file_names"]
COLUMNS = {  # as EasyR1, verl, TRL, GSM8K, MMLU, FlashRAG and others name them
    "question": ["problem", "prompt", "question", "messages", "conversations", "instruction"],
    "context": ["context", "passage", "article", "paragraph", "story", "table", "input"],
    "choices": ["choices", "options"],
    "pictures": PICTURES,
    "answer": ["answer", "golden_answers", "reward_model.ground_truth", "solution", "answers", "answerkey"],
}
WHOLE = {"prompt", "messages", "conversations"}
EMPTY: tuple[Any, ...] = (None, "", [])
CHOICE_COLUMNS = re.compile(r"(?:option|choice)?[_ ]?[a-j]|(?:option|choice)[_ ]?\d+")  # one column a choice
IN_BASE64 = re.compile(r"data:image/[^,]*,|(?=iVBORw0|/9j/|R0lGOD|UklGR)")  # or how PNG, JPEG, GIF and WebP begin
DECIMAL_COMMA = re.compile(r"-?(\d+|\d{1,3}([.\s]\d{3})+),\d+")
ROLES = {"human": "user", "gpt": "assistant"}  # LLaVA's names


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

    def __init__(self, table: Table, named: dict[str, str], needs_answers: bool = True) -> None:
        """`named` has the columns that the user chose for a part, with commas between them, or `none`."""
        self.table, self.needs_answers = table, needs_answers
        self.named = {part: [name.strip() for name in given.split(",")] for part, given in named.items() if given}
        self.plans: dict[tuple[str, ...], dict[str, list[str]]] = {}
        self.unused: dict[str, Any] = {}  # each column that is no part of a problem, with a value from it
        self.reading = Reading()  # of the answers to choices

        self.identities = list(table.each(self.check))
        if not self.identities:
            raise UserError(f"{table.name} holds no problems")
        if needs_answers:
            self.reading.settle(table.name)

    def __len__(self) -> int:
        return len(self.identities)

    def __getitem__(self, i: int) -> Problem:
        problem, given = self.read(uncased(self.table[i]))
        return problem._replace(answers=self.reading.letters(given, problem.choices)) if problem.choices else problem

    def check(self, row: Record) -> str:
        """Refuse a row that is broken, or that would lose a part. Returns its identity."""
        problem, given = self.read(row := uncased(row))
        if problem.choices:
            self.reading.narrow(given, problem.choices, self.needs_answers)
        for column in self.plan(row)["unused"]:
            if row[column] not in EMPTY and column not in self.unused:
                self.unused[column] = row[column]
                if is_picture(row[column]) and not problem.pictures and "pictures" not in self.named:
                    advice = f"give --task-option pictures={column}, or =none"
                    raise UserError(f"its column {column!r} holds a picture; {advice}")
        return identity(problem.prompt, problem.pictures)

    def plan(self, row: Record) -> dict[str, list[str]]:
        """Which of a row's columns hold each part."""
        if (key := tuple(row)) not in self.plans:
            plan = {part: self.columns(row, part) for part in COLUMNS}
            if "context" not in self.named:  # a prompt is whole, and what another part uses is no context
                whole = not WHOLE.isdisjoint(plan["question"])
                taken = plan["question"] + plan["answer"]
                plan["context"] = [column for column in plan["context"] if not (whole or column in taken)]
            used = {column.partition(".")[0] for columns in plan.values() for column in columns} | {"system"}
            self.plans[key] = plan | {"unused": [name for name in row if name not in used]}
        return self.plans[key]

    def columns(self, row: Record, part: str) -> list[str]:
        if self.named.get(part) == ["none"]:
            return []
        if part in self.named:
            return [name if name in row else name.lower() for name in self.named[part]]
        found = [name for name in COLUMNS[part] if name.partition(".")[0] in row]
        if part == "choices" and not found:  # a and b alone are more often a sum's terms
            spread = [name for name in row if CHOICE_COLUMNS.fullmatch(name)]
            if {"a", "b", "c", "d"} <= set(spread) or sum(len(name) > 2 for name in spread) > 1:
                return sorted(spread, key=lambda name: (len(name), name))
        return found if part in ("context", "pictures") else found[:1]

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

    def read(self, row: Record) -> tuple[Problem, list[Any]]:
        """A row's problem, and its answers as the file gives them."""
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
        problem = Problem(system, unlettered(question, choices), choices, pictures, list(filter(None, answers)))
        return problem, [number if type(number) is int else text for number, text in zip(given, answers, strict=True)]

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


def tidy(text: str) -> str:
    """As it would be typed: with plain spaces, none at its ends, and each accent joined to its letter."""
    return unicodedata.normalize("NFC", text.replace("\N{NO-BREAK SPACE}", " ").strip())


def identity(prompt: str, pictures: Iterable[Source] = ()) -> str:
    """What makes a problem the one that it is: its words and its pictures.

    Spacing, case and the order of choices do not count. A picture counts by its size and its first bytes.
    """
    stem, *choices = re.split(r"\n\(?[A-Z][.)] ", tidy(prompt.replace(MARK, " ")))
    digest = hashlib.sha256(" ".join(" ".join([stem, *sorted(choices)]).casefold().split()).encode(errors="replace"))
    for picture in pictures:
        with opened(picture):  # this refuses what is no picture, by its header
            pass
        with open(picture, "rb") if isinstance(picture, Path) else io.BytesIO(picture.getvalue()) as file:
            digest.update(file.read(2**16) + b"%d" % file.seek(0, io.SEEK_END))
    return digest.hexdigest()[:16]


def first_shown(env: Task, problem: int) -> str:
    """The identity of a problem in any task: that of its first observation."""
    first = edge.start(env, 0, {"problem": problem})
    pixels = "".join(hashlib.sha256(picture.tobytes()).hexdigest() for picture in first.pictures)
    return identity(first.written()) + pixels


# Pictures


def sources(given: Any, folder: Path) -> list[Source]:
    """Where some pictures are: at a path, relative to the folder, or embedded as bytes or in base64."""
    match given:
        case None | "":
            return []
        case list():
            return [source for one in given for source in sources(one, folder)]
        case bytes():
            return [io.BytesIO(given)]
        case str() if start := IN_BASE64.match(given):
            return [io.BytesIO(base64.b64decode(given[start.end() :]))]
        case str():
            return [folder / given]
        case {"bytes": str(encoded)} if encoded:
            return [io.BytesIO(base64.b64decode(encoded))]
        case dict() if where := given.get("bytes") or given.get("path") or given.get("url"):
            return sources(where, folder)
    raise UserError(f"{given!r:.60} is neither a picture's path nor its bytes")


def is_picture(value: Any) -> bool:
    first = listed(value)[0]
    if isinstance(first, str):
        return bool(IN_BASE64.match(first) or re.fullmatch(r".+\.(png|jpe?g|webp|gif|bmp|tiff?)", first.lower()))
    return isinstance(first, bytes) or (isinstance(first, dict) and "bytes" in first)


# Messages


def messages_of(messages: Any) -> tuple[str, list[str], list[Any]]:
    """A conversation's system text, the texts of user and assistant by turns, and any pictures that it holds itself.

    The texts have a MARK for each picture.
    """
    if not (isinstance(messages, list) and all(isinstance(message, dict) for message in messages)):
        raise UserError("its messages must be a list of objects")
    for key in ("tool_calls", "function_call", "reasoning_content", "thinking"):
        if any(message.get(key) for message in messages):
            raise UserError(f'a message has "{key}", which would be lost; write it into the message\'s content')

    pictures: list[Any] = []
    roles = [str(message.get("role", message.get("from"))) for message in messages]
    texts = [text_of(message.get("content", message.get("value")), pictures) for message in messages]
    system = texts.pop(0) if roles[:1] == ["system"] else ""
    speakers = [ROLES.get(role, role) for role in roles[len(roles) - len(texts) :]]
    if not texts or speakers != (["user", "assistant"] * len(texts))[: len(texts)]:
        raise UserError(f"its messages must go user (or human), assistant (or gpt) and so on by turns, not {roles}")
    return system, texts, pictures


def text_of(content: Any, pictures: list[Any]) -> str:
    """A message's content: a text, or a list of parts. A picture that a part holds is added to `pictures`."""
    match content:
        case str():
            return content
        case list():
            return "".join(text_of(part, pictures) for part in content)
        case {"type": "image" | "image_url"}:
            pictures += [content[key] for key in ("image", "image_url", "url", "path") if content.get(key)][:1]
            return MARK
        case {"type": "text", "text": str(text)}:
            return text
    raise UserError(f'each message must have a text as its "content" or "value", not {content!r:.60}')
