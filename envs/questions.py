"""Multiple-choice questions about pictures: V*Bench in both its forms, and the user's JSON Lines."""

import functools
import re
import string
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .files import load_json, load_lines, opened
from .task import UserError

LETTERS = string.ascii_uppercase
SUFFIXES = (".jpg", ".jpeg", ".png", ".webp")


@dataclass
class Question:
    text: str
    options: list[str]
    answer: int  # an index into the options
    kind: str = ""
    picture: Path = Path()


def from_record(record: dict[str, Any], folder: Path) -> Question:
    """A line of picture, question, options and answer or, as on Hugging Face, of image, text and label."""
    if "question" not in record and {"image", "text", "label"} <= record.keys():
        lettered = re.findall(r"^\(([A-Z])\) *(.+)", str(record["text"]), flags=re.MULTILINE)
        question, options = str(record["text"]).partition("\n(A)")[0], [option for _, option in lettered]
        answer = dict(lettered).get(str(record["label"]).strip(), record["label"])
        record = record | {"picture": record["image"], "question": question, "options": options, "answer": answer}
    if missing := [key for key in ("picture", "question", "options", "answer") if record.get(key) in (None, "")]:
        raise UserError(f'it has no "{missing[0]}"')
    if not (isinstance(record["options"], list) and 2 <= len(record["options"]) <= len(LETTERS)):
        raise UserError(f"it must have a list of 2 to {len(LETTERS)} options")
    options, answer = [str(option).strip() for option in record["options"]], str(record["answer"]).strip()
    names = options if answer in options else list(LETTERS[: len(options)])
    if answer not in names:
        raise UserError(f"its answer {answer!r} is neither an option nor an option's letter")
    kind, picture = str(record.get("category") or "").strip(), folder / str(record["picture"])
    with opened(picture):  # so that a missing picture shows now, and not hours into a run
        return Question(str(record["question"]).strip(), options, names.index(answer), kind, picture)


def from_folders(root: Path) -> dict[str, dict[str, Any]]:
    """Each picture that has a JSON file beside it. The first option is the right one, and the folder the category."""
    records = {}
    for picture in sorted(root.rglob("[!.]*")):
        if picture.suffix.lower() in SUFFIXES and (path := picture.with_suffix(".json")).is_file():
            record = load_json(path)
            if not (isinstance(record, dict) and isinstance(record.get("options"), list) and record["options"]):
                raise UserError(f'{path}: it must be an object with a "question" and a list of "options"')
            place = {"picture": picture.relative_to(root), "category": picture.resolve().parent.name}
            records[str(path)] = record | place | {"answer": record["options"][0]}
    return records


@functools.cache
def load(data: str) -> list[Question]:
    path, questions = Path(data), []
    folder, records = (path, from_folders(path)) if path.is_dir() else (path.parent, load_lines(path))
    for place, record in records.items():
        try:
            questions.append(from_record(record, folder))
        except UserError as error:
            raise UserError(f"{place}: {error}") from None
    if not questions:
        raise UserError(f"{path} holds no questions; give JSON Lines, or a folder of pictures with a JSON file each")
    return questions
