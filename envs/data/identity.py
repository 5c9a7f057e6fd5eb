"""What makes a problem the one that it is: its words and its pictures.

Spacing, case and the order of choices do not count. Runs store hashes of these identities, so what
goes into one must never change.
"""

import contextlib
import hashlib
import itertools
import re
from collections.abc import Iterable
from pathlib import Path

from ..common import validation
from ..common.task import MARK, Task, UserError
from .cells import Source, is_picture, messages_of, sources, texts_in, tidy, unshown, words
from .choices import choices_in, lettered, unlettered
from .schema import Schema, cell
from .tables import Record

HEAD = 2**16  # bytes of a picture
REFINED = "\0+"  # parts an identity from the hash of its pictures' bytes past their heads, if any
SENTENCE_START = re.compile(r"(?<=[.?!:\u3002\n])\s*(?=\S)(?<!\d\.)|\s(?=[A-Z][a-z])")
ADDED = 8  # the most sentences that a prompt may have on each side of a problem


def identities(prompts: Iterable[str], pictures: Iterable[Source] = ()) -> list[str]:
    """Of each prompt, with the same pictures."""
    heads, tails = b"", b""
    for picture in pictures:
        try:
            content = picture.read_bytes() if isinstance(picture, Path) else picture.getvalue()
            heads += content[:HEAD] + b"%d" % len(content)
            tails += content[HEAD:]
        except (OSError, ValueError):  # it may be missing if it is not shown
            heads += Path(str(picture)).name.encode(errors="replace")
    refinement = REFINED + hashlib.sha256(tails).hexdigest()[:16] if tails else ""

    found = []
    for prompt in prompts:
        stem, *choices = re.split(r"\n\(?[A-Z][.)] ", tidy(prompt.replace(MARK, " ")))
        text = words(" ".join([stem, *sorted(choices)])).encode(errors="replace")
        found.append(hashlib.sha256(text + heads).hexdigest()[:16] + refinement)
    return found


def of_row(row: Record, schema: Schema, folder: Path) -> str:
    """A row is the same problem whichever of its context, choices and pictures the options show."""
    asked = [cell(row, column) for column in schema.parts["question"]]
    text = "\n".join(texts_in(asked))
    if context := [row.get(name) for name in schema.usual["context"]]:
        text = "\n".join([*unshown(context, text), text])
    if given := [row[name] for name in schema.usual["choices"] if row.get(name) not in (None, "", [])]:
        with contextlib.suppress(UserError):  # what is not shown need not be sound
            choices = choices_in(given)[0]
            text = unlettered(text, choices) + lettered(choices)

    found = [row[name] for name in schema.usual["pictures"] if row.get(name)][:1]
    found = found or (messages_of(asked[0])[2] if isinstance(asked[0], list) else [])
    found = found or [row[name] for name in schema.others if is_picture(row.get(name))]
    try:
        return identities([text], sources(found, folder))[0]
    except (UserError, ValueError):
        return identities([text])[0]


def within(prompt: str, pictures: list[Source]) -> list[str]:
    """The identity of a prompt, then of each problem that it could hold among added sentences."""
    cuts = [start.start() for start in SENTENCE_START.finditer(prompt)]
    spans = itertools.product([0, *cuts[:ADDED]], [len(prompt), *cuts[-ADDED:]])
    return identities([prompt[start:end] for start, end in spans if start < end] or [prompt], pictures)


def first_shown(env: Task, problem: int) -> str:
    """The identity of a problem in any task: that of its first observation."""
    first = validation.start(env, 0, {"problem": problem})
    pixels = "".join(hashlib.sha256(picture.tobytes()).hexdigest() for picture in first.pictures)
    return identities([first.written()])[0] + pixels
