"""Multiple-choice questions about pictures: V*Bench in both its forms, and the user's JSON Lines."""

import functools
import re
import string
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .answers import folded
from .files import load_json, load_records, opened
from .task import UserError

LETTERS = string.ascii_uppercase
OFFICIAL = ["direct_attributes", "relative_position"]  # V*Bench's 191 items; its download has two more folders
SUFFIXES = (".jpg", ".jpeg", ".png", ".webp")


@dataclass
class Question:
    text: str
    options: list[str]
    answer: int  # an index into the options
    kind: str = ""
    picture: Path = Path()


def names_option(answer: str, options: list[str], index: int) -> bool:
    """The letter-aware match: an option's letter, its whole text, or both. A part of the text never counts."""
    said, letter, text = folded(answer), LETTERS[index].lower(), re.escape(folded(options[index]))
    if said in list(LETTERS[: len(options)].lower()):  # a letter, even if it is also an option's text
        return said == letter
    return bool(re.fullmatch(rf"{text}|\(?{letter}[).: ]{text}|\(?{letter}[).:]", said))


def option_texts(given: Any) -> list[str]:
    """The options, without any letters of their own, which a shuffle would put out of order."""
    if not (isinstance(given, list) and 2 <= len(given) <= len(LETTERS)):
        raise UserError(f"it must have a list of 2 to {len(LETTERS)} options")
    if not all(isinstance(option, str | int | float) and str(option).strip() for option in given):
        raise UserError("one of its options is empty, or not a text")
    options = [str(option).strip() for option in given]
    lettered = [re.fullmatch(rf"\(?{LETTERS[i]}[.)] +(.+)", option) for i, option in enumerate(options)]
    return [match[1] for match in lettered if match] if all(lettered) else options


def answer_index(answer: str, options: list[str]) -> int:
    if answer.strip() in options:
        return options.index(answer.strip())
    for index in range(len(options)):
        if names_option(answer, options, index):
            return index
    raise UserError(f"its answer {answer!r} is neither an option nor an option's letter")


def from_record(record: dict[str, Any], folder: Path) -> Question:
    """A line of picture, question, options and answer or, as on Hugging Face, of image, text and label."""
    if "question" not in record and {"image", "text", "label"} <= record.keys():
        lettered = re.findall(r"^\(([A-Z])\) *(.+)", str(record["text"]), flags=re.MULTILINE)
        question, options = str(record["text"]).partition("\n(A)")[0], [option for _, option in lettered]
        answer = dict(lettered).get(str(record["label"]).strip(), record["label"])
        record = record | {"picture": record["image"], "question": question, "options": options, "answer": answer}
    if missing := [key for key in ("picture", "question", "options", "answer") if record.get(key) in (None, "")]:
        raise UserError(f'it has no "{missing[0]}"; it needs "picture", "question", "options" and "answer"')
    options = option_texts(record["options"])
    answer, distinct = options[answer_index(str(record["answer"]), options)], list(dict.fromkeys(options))
    kind, picture = str(record.get("category") or "").strip(), folder / str(record["picture"])
    with opened(picture):  # so that a missing picture shows now, and not hours into a run
        return Question(str(record["question"]).strip(), distinct, distinct.index(answer), kind, picture)


def from_folders(root: Path) -> dict[str, dict[str, Any]]:
    """Each JSON file and the picture beside it. Unless it names an answer, its first option is the right one."""
    folders = [root / name for name in OFFICIAL] if all((root / name).is_dir() for name in OFFICIAL) else [root]
    files = sorted(path for folder in folders for path in folder.rglob("[!.]*"))
    pictures, records = {path.with_suffix(""): path for path in files if path.suffix.lower() in SUFFIXES}, {}
    for path in files:
        if path.suffix.lower() == ".json" and not any(part[0] == "." for part in path.relative_to(root).parts):
            record, picture = load_json(path), pictures.get(path.with_suffix(""))
            if not (isinstance(record, dict) and isinstance(record.get("options"), list) and record["options"]):
                raise UserError(f'{path}: it must be an object with a "question" and a list of "options"')
            if not picture:
                raise UserError(f"{path} has no picture of the same name beside it")
            place = {"picture": picture.relative_to(root), "category": path.resolve().parent.name}
            records[str(path)] = {"answer": record["options"][0]} | record | place
    return records


@functools.cache
def open_ended(data: str) -> bool:
    """Whether the data is a table of problems with free answers, as ViGoRL's RL files are, and not multiple choice."""
    path = Path(data)
    if path.is_dir():
        return any(path.glob("state.json")) or any(path.glob("dataset_dict.json")) or any(path.rglob("*.parquet"))
    if not path.suffix or path.suffix.lower() == ".parquet":
        return not path.is_file() or bool(path.suffix)
    first = next(iter(load_records(path).values()), None)
    return isinstance(first, dict) and "problem" in first and "options" not in first


@functools.cache
def load(data: str) -> list[Question]:
    path, questions = Path(data), []
    folder, records = (path, from_folders(path)) if path.is_dir() else (path.parent, load_records(path))
    for place, record in records.items():
        try:
            if not isinstance(record, dict):
                raise UserError("it is not a JSON object")
            questions.append(from_record(record, folder))
        except UserError as error:
            raise UserError(f"{place}: {error}") from None
    if not questions:
        raise UserError(f"{path} holds no questions; give JSON Lines, or a folder of pictures with a JSON file each")
    return questions
