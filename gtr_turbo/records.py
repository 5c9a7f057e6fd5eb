"""The records that the stages pass on, and their files.

A row is one token sequence with its pictures (images). A turn is a reply's span in a row. An
episode has a row for each turn or, if its task grows a conversation, as a rule one row in all.
Files hold every field but those with `repr=False`.
"""

import base64
import hashlib
import io
import itertools
import json
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from envs import UserError
from envs.common import validation
from envs.common.files import flattened, load_json, load_lines, load_picture

FORMAT = 3  # a turn gained `prompt` and `text` in 2, and `observation` in 3


class Picture:
    """An RGB picture, stored once however many rows show it: equal pixels give the same object."""

    alive: "weakref.WeakValueDictionary[str, Picture]" = weakref.WeakValueDictionary()
    key: str
    image: Image.Image

    def __new__(cls, image: Image.Image) -> "Picture":
        image = flattened(image)  # a copy, so a task may go on drawing on its own
        key = hashlib.sha256(repr(image.size).encode() + image.tobytes()).hexdigest()[:24]
        self = cls.alive.setdefault(key, super().__new__(cls))
        self.key, self.image = key, image
        return self

    def __reduce__(self) -> tuple:
        return Picture, (self.image,)


def png_base64(image: Image.Image) -> str:
    image.save(png := io.BytesIO(), "PNG")
    return base64.b64encode(png.getvalue()).decode()


@dataclass
class Turn:
    """One reply of the agent. Each stage fills in its own fields."""

    start: int  # the reply is row.ids[start:end]
    end: int
    thought: tuple[int, int] = (0, 0)  # its thought is reply[thought[0]:thought[1]]
    pictures: int = 0  # how many of the row's pictures precede it
    # from the rollout
    observation: str = ""  # a digest, equal for turns that answer the same text and pictures
    action: str | None = None
    reward: float = 0.0
    cut: bool = False  # truncated by --max-new-tokens
    checks: dict[str, bool] = field(default_factory=dict)  # the task's verdicts on the thought
    sampled: list[float] = field(default_factory=list)  # the sampler's log-probs, which only measure the gap
    # from the trainer's pass before the update
    logprobs: list[float] = field(default_factory=list)  # [tokens]: PPO's "old" log-probs
    entropy: float = 0.0
    value: float = 0.0
    # from guidance
    kl: float = 0.0  # K, its distance from the teacher
    token_kl: list[float] = field(default_factory=list)  # [tokens]: each one's distance, and 0 if it is not guided
    teacher_states: Any = field(default=None, repr=False, compare=False)  # [guided tokens, width]
    # from the advantage estimator
    advantage: float = 0.0
    weight: float = 1.0  # in the loss, of each of its ratios
    value_target: float = 0.0
    # from the rollout, for people to read
    prompt: str = ""  # the observation that it answers, with <image> for each picture
    text: str = ""  # the reply

    @property
    def tokens(self) -> int:
        return self.end - self.start


class Message(NamedTuple):
    role: str
    parts: tuple[str | None, ...]  # texts, and None for each picture


@dataclass
class Row:
    """One sequence as the model reads it: a prompt and a reply, or a whole conversation."""

    ids: list[int]
    pictures: list[Picture] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    # What its last prompt was made from, so that the conversation can continue.
    messages: tuple[Message, ...] = field(default=(), repr=False, compare=False)
    prefill: str = field(default="", repr=False, compare=False)

    def prompt(self, turn: Turn) -> "Row":
        """What the model saw before a turn."""
        return Row(self.ids[: turn.start], self.pictures[: turn.pictures])

    def reply(self, ids: list[int], **values: Any) -> Turn:
        """Append a reply's ids, exactly as they were sampled."""
        turn = Turn(len(self.ids), len(self.ids) + len(ids), pictures=len(self.pictures), **values)
        self.ids = self.ids + ids
        self.turns.append(turn)
        return turn


@dataclass
class Episode:
    """One game, from the env's reset to its end."""

    index: int
    group: int  # episodes of a group share a problem
    seed: int  # the env's
    version: int = 0  # of the weights that sampled it
    rows: list[Row] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)  # of the env's reset
    end: str = ""  # done, truncated (by a turn limit), overflow (of the context) or error
    success: Any = 0.0  # from 0 to 1, or None if the task does not say what success is
    info: dict[str, Any] = field(default_factory=dict)  # the env's last
    last: Row | None = None  # after truncation: the unanswered observation, whose value stands for the future

    def note(self, info: dict[str, Any]) -> None:
        """Take the env's latest info. A kind that it has named before stays."""
        kind = {"kind": self.info["kind"]} if "kind" in self.info else {}
        success = info.get("success", 0)
        self.info, self.success = kind | info, None if success is None else float(success)

    @property
    def turns(self) -> list[Turn]:
        return turns_of(self.rows)

    @property
    def replies(self) -> list[list[int]]:
        return [row.ids[turn.start : turn.end] for row in self.rows for turn in row.turns]

    @property
    def out_of_tokens(self) -> bool:
        """Whether it ran out of tokens: in a reply, or in the context."""
        return self.end == "overflow" or any(turn.cut for turn in self.turns)

    @property
    def outcome(self) -> float:
        """What GRPO compares: the sum of its rewards, but at most 0 if it ran out of tokens."""
        earned = sum(turn.reward for turn in self.turns)
        return min(earned, 0.0) if self.out_of_tokens else earned


def joined(rows: list[Row], row: Row) -> list[Row]:
    """An episode's rows after a turn. A row that holds earlier turns too has grown from the last one."""
    return [*rows[:-1], row] if len(row.turns) > 1 else [*rows, row]


def groups_of(episodes: list[Episode]) -> list[list[Episode]]:
    groups: dict[int, list[Episode]] = {}
    for episode in episodes:
        groups.setdefault(episode.group, []).append(episode)
    return list(groups.values())


def rows_of(episodes: Iterable[Episode]) -> list[Row]:
    return [row for episode in episodes for row in episode.rows]


def turns_of(rows: Iterable[Row]) -> list[Turn]:
    return [turn for row in rows for turn in row.turns]


def by_depth(episodes: list[Episode]) -> list[list[Turn]]:
    """All first turns, all second turns, and so on."""
    return [list(filter(None, turns)) for turns in itertools.zip_longest(*(e.turns for e in episodes))]


def mean(values: Iterable[float]) -> float:
    values = list(values)
    return sum(values) / max(1, len(values))


def save(folder: Path | None, header: dict[str, Any], episodes: list[Episode], targets: list[Row]) -> None:
    """Write rollouts.json (the header), episodes.jsonl, targets.jsonl and each distinct picture."""
    if folder is None:
        return
    (folder / "pictures").mkdir()
    (folder / "rollouts.json").write_text(json.dumps({**header, "format": FORMAT}, indent=1))

    def as_json(record: Any) -> Any:
        """What JSON holds in place of an object."""
        if isinstance(record, Picture):
            if not (path := folder / "pictures" / f"{record.key}.png").exists():
                record.image.save(path, compress_level=1)
            return record.key
        if isinstance(record, Episode | Row | Turn):
            return {one.name: getattr(record, one.name) for one in fields(record) if one.repr}
        return validation.jsonable(record)

    for name, records in (("episodes", episodes), ("targets", targets)):
        with open(folder / f"{name}.jsonl", "w") as file:
            file.writelines(json.dumps(record, default=as_json, separators=(",", ":")) + "\n" for record in records)


def read_header(folder: str | Path) -> dict[str, Any]:
    if not (path := Path(folder, "rollouts.json")).is_file():
        raise UserError(f"{folder} holds no rollouts: {path} does not exist")
    header = load_json(path)
    if header["format"] > FORMAT:
        raise UserError(f"{path} has format {header['format']}, newer than this code's {FORMAT}; update gtr-turbo")
    return header


def load(folder: str | Path, tokenizer: str) -> tuple[list[Episode], list[Row]]:
    """The episodes and the target rows of a folder, whose ids must come from the tokenizer with this fingerprint."""
    if read_header(folder)["tokenizer"] != tokenizer:
        raise UserError(f"the rollouts in {folder} come from another tokenizer than the model's")

    def picture(key: str) -> Picture:
        return Picture.alive.get(key) or Picture(load_picture(Path(folder, "pictures", f"{key}.png")))

    def row(saved: dict[str, Any]) -> Row:
        turns = [Turn(**turn | {"thought": tuple(turn["thought"])}) for turn in saved["turns"]]
        return Row(saved["ids"], list(map(picture, saved["pictures"])), turns)

    def episode(saved: dict[str, Any]) -> Episode:
        saved |= {"rows": [row(r) for r in saved["rows"]], "last": saved["last"] and row(saved["last"])}
        return Episode(**saved)

    try:
        episodes = load_lines(Path(folder, "episodes.jsonl"))
        targets = load_lines(Path(folder, "targets.jsonl"))
        return list(map(episode, episodes)), list(map(row, targets))
    except (KeyError, TypeError) as error:
        raise UserError(f"the rollouts in {folder} are damaged: {error!r}") from None
