"""The one place where text and pictures become token ids, and ids become text."""

import bisect
import functools
import hashlib
import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image
from transformers import AutoConfig, AutoProcessor, AutoTokenizer

from envs import Observation, UserError
from envs.common.files import load_json
from gtr_turbo import weights
from gtr_turbo.config import Config
from gtr_turbo.records import Picture, Row

MARK = "@@reply@@"  # stands for a reply while the chat template is rendered


class Chat:
    def __init__(self, folder: Path, cfg: Config) -> None:
        if "auto_map" in load_json(folder / "config.json") and not cfg.trust_remote_code:
            raise UserError(f"{folder} comes with its own Python code, which runs only with --trust-remote-code")
        try:
            self.config = AutoConfig.from_pretrained(folder, trust_remote_code=cfg.trust_remote_code)
            self.sees = hasattr(self.config, "vision_config")
            loader: Any = AutoProcessor if self.sees else AutoTokenizer
            self.processor = loader.from_pretrained(folder, trust_remote_code=cfg.trust_remote_code)
        except ValueError as error:
            raise UserError(f"cannot open the config and tokenizer in {folder}: {str(error).splitlines()[0]}") from None
        if not self.processor.chat_template:
            raise UserError(f"the model in {folder} has no chat template; use its instruction-tuned version")
        self.tokenizer = self.processor.tokenizer if self.sees else self.processor
        self.backend = self.tokenizer.backend_tokenizer
        self.placeholder = self.backend.token_to_id(self.processor.image_token) if self.sees else None
        vocabulary = json.dumps(sorted(self.tokenizer.get_vocab().items()))
        self.fingerprint = hashlib.sha256(vocabulary.encode()).hexdigest()[:16]
        self.render = functools.lru_cache(maxsize=64)(self._render)
        self.layout = functools.cache(self._layout)

        special = {i: token.content for i, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        self.special = re.compile("|".join(map(re.escape, special.values())))
        asked, (before, after) = self.render("", True).replace("{text}", "."), self.render("", False).split(MARK)
        self.lead = before[len(asked) :] if before.startswith(asked) else ""  # what the template opens a reply with
        self.stop = self.encode(after)[0]  # and what it closes it with
        if self.stop not in special:
            self.stop = self.tokenizer.eos_token_id
        self.limit = getattr(self.config.get_text_config(), "max_position_embeddings", cfg.context)
        self.vocab = len(self.tokenizer)  # the model's own may be padded past this
        padding = range(self.vocab, self.config.get_text_config().vocab_size)
        self.banned = sorted({*special, *padding} - {self.stop})  # never sampled, and left out of the scorer's softmax

    def encode(self, text: str) -> list[int]:
        return self.backend.encode(text, add_special_tokens=False).ids

    def decode(self, ids: list[int]) -> str:
        return self.backend.decode(ids, skip_special_tokens=True)

    def inert(self, text: str) -> str:
        """Break any special token that a text spells out with a zero-width space, so that it stays text."""
        return self.special.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", text)

    def message(self, role: str, *parts: str | None) -> dict[str, Any]:
        """A message of texts and pictures. None stands for a picture."""
        if not self.sees:
            return {"role": role, "content": self.inert("".join(filter(None, parts)))}
        content = [{"type": "image"} if part is None else {"type": "text", "text": self.inert(part)} for part in parts]
        return {"role": role, "content": content}

    def templated(self, messages: list[dict[str, Any]]) -> str:
        return self.processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)

    @functools.cached_property
    def takes_system(self) -> bool:
        """Some templates raise an error at a system message, and some leave it out."""
        try:
            return MARK in self.templated([self.message("system", MARK), self.message("user", ".")])
        except jinja2.TemplateError:
            return False

    def _render(self, system: str, first: bool, before: tuple[str | None, ...] = ()) -> str:
        """The template around an observation's text, which is {text}: from the start, or from an earlier reply."""
        messages = []
        if system and self.takes_system:
            messages.append(self.message("system", system))
        elif system and first:
            before = (f"{system}\n\n", *before)
        if not first:
            messages += [self.message("user", "."), self.message("assistant", MARK)]
        return self.templated([*messages, self.message("user", *before, "{text}")])

    @property
    def grid(self) -> dict[str, int]:
        """The pictures that the processor leaves as they are: sides are multiples of `step`, and the area is bounded.

        It is empty for a processor that cuts every picture into tiles of one size.
        """
        pictures: Any = getattr(self.processor, "image_processor", None)
        if not hasattr(pictures, "merge_size"):
            return {}
        step, area = pictures.patch_size * pictures.merge_size, pictures.size
        return {"step": step, "least": area["shortest_edge"], "most": area["longest_edge"]}

    def _layout(self, size: tuple[int, int]) -> dict[str, Any]:
        """What the processor makes of any picture of this size: `input_ids` and, for M-RoPE, `image_grid_thw`."""
        try:
            made = self.processor(
                text=[self.processor.image_token], images=[[Image.new("RGB", size)]], add_special_tokens=False
            )
        except ValueError as error:
            raise UserError(f"the model cannot take a picture of {size[0]} x {size[1]}: {error}") from None
        return {key: [int(n) for n in made[key][0]] for key in ("input_ids", "image_grid_thw") if key in made}

    def ask(self, system: str, observation: Observation, after: Row | None = None) -> Row:
        """Turn an observation into a row that ends where the reply begins. With `after`, it extends that row."""
        pictures = [Picture(image) for image in observation.pictures]
        if pictures and not self.sees:
            raise UserError("the task shows pictures, but the model reads only text; try --task-option text=true")
        before_text = tuple(part if isinstance(part, str) else None for part in replace(observation, text="").parts())
        head, _, tail = self.render(observation.system or system, after is None, before_text).rpartition("{text}")
        if observation.prefill:
            tail += self.lead + self.inert(observation.prefill)
        ids = self.encode((head if after is None else head.rpartition(MARK)[2]) + self.inert(observation.text) + tail)
        if after is not None and after.ids[-1] == ids[0] == self.stop:  # the model closed its reply by itself
            ids = ids[1:]
        at = 0
        for picture in pictures:  # its one placeholder becomes as many tokens as the picture takes
            at, tokens = ids.index(self.placeholder, at), self.layout(picture.image.size)["input_ids"]  # type: ignore[arg-type]
            ids[at : at + 1] = tokens
            at += len(tokens)
        before = after or Row([])
        return Row(before.ids + ids, before.pictures + pictures, list(before.turns))

    def check_room(self, prompt: Row, cfg: Config) -> None:
        if cfg.context > self.limit:
            raise UserError(f"--context {cfg.context} is past the model's limit of {self.limit} tokens")
        if len(prompt.ids) + cfg.max_new_tokens > cfg.context:
            sizes = f"{len(prompt.ids)} tokens, and a reply up to {cfg.max_new_tokens}"
            raise UserError(f"the first prompt takes {sizes}: more than --context {cfg.context}")

    def answer(self, reply: str, prefilled: bool = False) -> list[int]:
        """Turn a written reply into the ids that the model would have to sample."""
        return [*self.encode(("" if prefilled else self.lead) + self.inert(reply)), self.stop]

    def collapsed(self, row: Row) -> list[int]:
        """A row's ids with one placeholder for each picture, as vLLM takes them."""
        ids, at = list(row.ids), 0
        for picture in row.pictures:
            tokens = self.layout(picture.image.size)["input_ids"]
            at = next(i for i in range(at, len(ids)) if ids[i] == tokens[0] and ids[i : i + len(tokens)] == tokens)
            ids[at : at + len(tokens)] = [self.placeholder]  # type: ignore[list-item]
            at += 1
        return ids

    def span(self, ids: list[int], characters: tuple[int, int]) -> tuple[int, int]:
        """Find the tokens of a reply that lie wholly inside a span of its text. The stop token is never one."""
        text_tokens = len(ids) - 1 if ids[-1:] == [self.stop] else len(ids)
        cuts = range(text_tokens + 1)

        def length(cut: int) -> int:
            return len(self.decode(ids[:cut]))

        start = min(bisect.bisect_left(cuts, characters[0], key=length), cuts[-1]) if characters[0] else 0
        return start, max(start, bisect.bisect_right(cuts, characters[1], key=length) - 1)


def check_teacher(cfg: Config, chat: Chat, pictures: bool = False) -> None:
    """Refuse a teacher from outside that would read the agent's ids or pictures differently."""
    other, sizes = Chat(weights.verified(cfg.teacher)[1].folder, cfg), [(56, 56), (1000, 700)]
    if other.fingerprint != chat.fingerprint:
        raise UserError(f"the teacher {cfg.teacher} has another tokenizer than the model")
    if any(i < chat.vocab for i in set(other.banned) ^ set(chat.banned)):
        raise UserError(f"the teacher {cfg.teacher} ends a reply with another token, or has other special tokens")
    if other.limit < cfg.context:
        raise UserError(f"--context {cfg.context} is past the teacher's limit of {other.limit} tokens")
    if pictures and not other.sees:
        raise UserError(f"the task shows pictures, but the teacher {cfg.teacher} reads only text")
    if chat.sees and other.sees and any(other.layout(size) != chat.layout(size) for size in sizes):
        raise UserError(f"the teacher {cfg.teacher} processes pictures differently from the model")
