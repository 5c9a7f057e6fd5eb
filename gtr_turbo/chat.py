"""The one place where text and pictures become token ids, and ids become text. The model's own files are the rule.

A prompt is what `apply_chat_template` makes of the whole conversation. If that only adds to what the model has read
and said so far, the row grows, and keeps the ids that were sampled. If the template writes earlier turns anew, as
those that drop old thoughts do, the prompt starts a new row. So sampled ids are never rewritten.
"""

import bisect
import functools
import hashlib
import json
import re
import tempfile
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image
from torchvision.transforms.functional import pil_to_tensor, to_pil_image
from transformers import AutoConfig, AutoProcessor, AutoTokenizer

from envs import Observation, UserError
from envs.common.files import load_json
from envs.data.tools import plain_system
from gtr_turbo import weights
from gtr_turbo.calls import MARK, QUESTION, Calls, offer
from gtr_turbo.config import Config
from gtr_turbo.records import Message, Picture, Row

LARGE = 2**20  # pixels
PLACEHOLDERS = re.compile(r"(image|video|audio|vision_start|vision_end|boi|eoi)_token_(id|index)")  # in a config
TAG = re.compile(r"</?\w+>")


class Chat:
    def __init__(self, folder: Path, cfg: Config, adapter: Path | None = None) -> None:
        """Open the model in `folder`, with any tokenizer, template or generation config that an adapter brings."""
        self.files = weights.own_files(folder, adapter)
        self.open(adapter or folder, cfg)
        self.tokenizer = self.processor.tokenizer if self.sees else self.processor
        self.backend = self.tokenizer.backend_tokenizer
        self.backend.no_truncation()  # a tokenizer may have been saved with either, which transformers ignores too
        self.backend.no_padding()
        self.placeholder = self.backend.token_to_id(self.processor.image_token) if self.sees else None
        vocabulary = json.dumps(sorted(self.tokenizer.get_vocab().items()))
        self.fingerprint = hashlib.sha256(vocabulary.encode()).hexdigest()[:16]
        self.render = functools.lru_cache(maxsize=1024)(self._render)
        self.layout = functools.cache(self._layout)
        self.can_shrink: bool | None = None

        text = self.config.get_text_config()
        self.vocab = min(len(self.tokenizer), text.vocab_size)  # either may run past the other
        self.limit = getattr(text, "max_position_embeddings", cfg.context)
        if (rope := getattr(text, "rope_parameters", None) or {}).get("rope_type") == "longrope":
            self.limit = rope["original_max_position_embeddings"]  # one row past it changes a whole batch's positions
        self.context = min(cfg.context, self.limit)  # the most tokens in a row
        try:
            self.read_template()
            self.calls = Calls(self)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UserError(f"the chat template in {adapter or folder} is not supported: {error}") from None

    def open(self, named: Path, cfg: Config) -> None:
        if "auto_map" in load_json(self.files["config.json"]) and not cfg.trust_remote_code:
            raise UserError(f"{named} comes with its own Python code, which runs only with --trust-remote-code")
        with tempfile.TemporaryDirectory() as folder:
            weights.copy_files(self.files, Path(folder))
            try:
                self.config = AutoConfig.from_pretrained(folder, trust_remote_code=cfg.trust_remote_code)
                self.sees = hasattr(self.config, "vision_config")
                loader: Any = AutoProcessor if self.sees else AutoTokenizer
                self.processor = loader.from_pretrained(folder, trust_remote_code=cfg.trust_remote_code)
            except ValueError as error:
                cause = str(error).splitlines()[0]
                raise UserError(f"cannot open the config and tokenizer in {named}: {cause}") from None
        if not self.processor.chat_template:
            raise UserError(f"the model in {named} has no chat template; use its instruction-tuned version")

    # What the model's files say about replies

    def read_template(self) -> None:
        """Find where a reply ends, and the ids that would break a row: those of a turn's start, and of pictures."""
        added = self.tokenizer.added_tokens_decoder  # Gemma's include newlines, which are no markup
        markup = {i for i, token in added.items() if token.special or re.fullmatch(r"[<\[].+[>\]]", token.content)}

        def markup_in(text: str) -> list[int]:
            return [i for i in self.encode(text) if i in markup]

        roles = ["system"] * self.takes_system + ["user", "assistant", "user"]
        around = self.render(tuple(Message(role, (MARK,)) for role in roles)).split(MARK)
        if len(around) != len(roles) + 1:
            raise ValueError("it does not write each message once")
        *openings, to_reply, to_user, _ = around  # what stands before the first messages, the reply and the next one

        # A reply ends where `generate` would end it, or with what the template closes it with.
        generation = self.files.get("generation_config.json")
        ends = load_json(generation).get("eos_token_id") if generation else self.config.get_text_config().eos_token_id
        ends = [ends] if isinstance(ends, int) else ends or [self.tokenizer.eos_token_id]
        closers = [i for i in self.encode(to_user.lstrip())[:1] if i in markup]
        self.stops = [i for i in dict.fromkeys(closers + ends) if i is not None and i < self.vocab]
        if not self.stops:
            raise ValueError("no token ends a reply")
        self.stop, self.stop_text = self.stops[0], self.spelt(self.stops[:1])  # of a written reply

        # Only the first token before a reply opens it. Those after it, and tags such as <think>, may be part of it.
        to_assistant = [i for i in markup_in(to_reply) if i not in self.stops and not TAG.fullmatch(added[i].content)]
        openers = markup_in("".join([*openings, to_user])) + to_assistant[:1]
        pictures = [i for name, i in vars(self.config).items() if PLACEHOLDERS.fullmatch(name) and i is not None]
        if self.sees:
            shown, bare = (self.render((Message("user", parts),)) for parts in ((None, "."), (".",)))
            pictures += [self.placeholder, *set(markup_in(shown)) - set(markup_in(bare))]
        self.banned = sorted(i for i in {*openers, *pictures} - {*self.stops} if i < self.vocab)  # never sampled

        self.unspoken = {*self.banned, *self.stops}
        reserved = [token.content for i, token in added.items() if i in self.unspoken or i >= self.vocab]
        self.reserved = re.compile("|".join(map(re.escape, reserved)) or "(?!)")
        self.markup = re.compile("|".join([self.reserved.pattern, *(re.escape(added[i].content) for i in markup)]))
        self.read_start(to_user)

    def read_start(self, closing: str) -> None:
        """Find how a reply begins: the template or the tokenizer may add a space, and the template may open a tag."""
        asked = self.render((QUESTION,))
        answered = self.render((QUESTION, Message("assistant", (MARK,)), QUESTION))
        self.lead = " " if answered.startswith(f"{asked} {MARK}") else ""

        self.added_space = ""  # some SentencePiece tokenizers put one after every special token, and decode it
        self.added_space = self.decode(self.encode_after(asked, "x") or []).removesuffix("x")

        tag = re.search(r"<(\w+)>\s*\Z", asked)
        self.opened = tag[0] if tag and not self.reserved.match(tag[0]) and f"</{tag[1]}>" not in closing else ""
        self.opened_ids = self.encode(asked)[-len(self.encode(self.opened)) :] if self.opened else []

        start = self.render((QUESTION, Message("assistant", (MARK,)))).partition(MARK)[0]
        if start.startswith(asked) and (needed := self.reserved.search(start, len(asked))):
            raise ValueError(f"a reply must hold {needed[0]}, with which it could forge a turn")

    @functools.cached_property
    def takes_system(self) -> bool:
        """Some templates raise an error at a system message, and some leave it out."""
        try:
            return MARK in self.render((Message("system", (MARK,)), QUESTION))
        except jinja2.TemplateError:
            return False

    # Text and ids

    def encode(self, text: str) -> list[int]:
        return self.backend.encode(text, add_special_tokens=False).ids

    def encode_after(self, before: str, text: str) -> list[int] | None:
        """The ids of a text in its place, where SentencePiece adds no space. None if a token would span the two."""
        known, ids = self.encode(before[-64:]), self.encode(before[-64:] + text)
        return ids[len(known) :] if ids[: len(known)] == known else None

    def decode(self, ids: list[int]) -> str:
        """The text of ids, without those that end a reply or are banned. A space at its start is kept."""
        spoken = [i for i in ids if i not in self.unspoken]
        text = self.spelt([self.stop, *spoken])  # SentencePiece would drop a space at the very start
        return text.removeprefix(self.stop_text).removeprefix(self.added_space)

    def spelt(self, ids: list[int]) -> str:
        return self.backend.decode(ids, skip_special_tokens=False)

    def escaped(self, text: str, role: str = "") -> str:
        """Break any reserved token that a text spells out with a zero-width space, so that it forges nothing.

        A tool's result comes from outside, and may not even hold the markup that a task or a reply may.
        """
        tokens = self.markup if role == "tool" else self.reserved
        return tokens.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", text)

    def message(self, role: str, observation: Observation) -> Message:
        parts = [self.escaped(part, role) if isinstance(part, str) else None for part in observation.parts()]
        return Message(role, tuple(parts) or ("",))

    def as_dicts(self, messages: tuple[Message, ...]) -> list[dict[str, Any]]:
        """Messages in the form that the template takes."""
        dicts = []
        for role, parts in messages:
            typed = [{"type": "image"} if part is None else {"type": "text", "text": part} for part in parts]
            dicts.append({"role": role, "content": typed if self.sees else "".join(filter(None, parts))})
        return dicts

    def _render(self, messages: tuple[Message, ...]) -> str:
        """A conversation as text. Unless the assistant has just spoken, it ends where the next reply begins."""
        options: dict[str, Any] = {"tokenize": False, "add_generation_prompt": messages[-1].role != "assistant"}
        if messages[0].role == "tools":
            options["tools"], messages = json.loads(str(messages[0].parts[0])), messages[1:]
        return self.processor.apply_chat_template(self.as_dicts(messages), **options)

    # Prompts

    def encode_prompt(self, system: str, observation: Observation, after: Row | None = None) -> Row:
        """Turn an observation into a row that ends where the reply begins.

        With `after`, it goes on with that row's conversation. The result holds that row's turns if it extends it.
        """
        if observation.pictures and not self.sees:
            raise UserError("the task shows pictures, but the model reads only text; try --task-option text=true")
        pictures = [Picture(self.shrunk(image)) for image in observation.pictures]
        if not after:
            messages = self.opening(observation.system or system, observation)
        elif observation.results and self.calls.native:
            results = [self.message("tool", result) for result in observation.results]
            messages = (*after.messages, self.last_reply(after), *results)
        else:
            messages = (*after.messages, self.last_reply(after), self.message("user", observation))
        prefill = self.escaped(observation.prefill)
        text = self.prompt_text(messages, prefill)

        if after and (ids := self.extension(after, text)):
            ids = after.ids + self.expanded(ids, pictures)
            return Row(ids, after.pictures + pictures, list(after.turns), messages, prefill)
        pictures = after.pictures + pictures if after else pictures
        adds_bos = self.sees and not text.startswith(self.tokenizer.bos_token or "\0")  # as a processor does
        ids = self.backend.encode(text, add_special_tokens=adds_bos).ids
        return Row(self.expanded(ids, pictures), pictures, [], messages, prefill)

    def opening(self, system: str, first: Observation) -> tuple[Message, ...]:
        """The messages before the first reply. What the template has no place for is written into the next of them."""
        offered = (offer(first.tools),) if first.tools and self.calls.native else ()
        system = self.escaped(system if offered else plain_system(system, first.tools))
        user = self.message("user", first)
        if system and self.takes_system:
            return *offered, Message("system", (system,)), user
        return *offered, Message("user", (f"{system}\n\n", *user.parts)) if system else user

    def extension(self, row: Row, text: str) -> list[int] | None:
        """The ids that make a row into the next prompt's text. None if that text does not go on from the row."""
        reply = row.ids[row.turns[-1].start :]
        ending = self.spelt(reply[-1:]) if reply[-1] in self.stops else ""
        so_far = self.prompt_text(row.messages, row.prefill) + self.escaped(self.decode(reply)) + ending
        return self.encode_after(so_far, text[len(so_far) :]) if text.startswith(so_far) else None

    def prompt_text(self, messages: tuple[Message, ...], prefill: str) -> str:
        try:
            return self.render(messages) + (self.continuation(prefill) if prefill else "")
        except jinja2.TemplateError as error:
            raise UserError(f"the model's chat template refuses this conversation: {error}") from None

    def continuation(self, text: str) -> str:
        """What the model must add to its prompt, to have begun its reply with a text."""
        tag = self.opened.strip()
        return text.lstrip().removeprefix(tag).lstrip() if tag and text.lstrip().startswith(tag) else self.lead + text

    def last_reply(self, row: Row) -> Message:
        turn = row.turns[-1]
        prompt = Row(row.ids[: turn.start], prefill=row.prefill)
        text = row.prefill + self.escaped(self.read(prompt, row.ids[turn.start :]))
        return Message("assistant", (text.removeprefix(self.lead),))

    @property
    def room(self) -> str:
        """What bounds a row, for messages."""
        return f"the model's limit of {self.limit}" if self.context == self.limit else f"--context {self.context}"

    def check_room(self, prompt: Row, cfg: Config) -> None:
        if len(prompt.ids) + cfg.max_new_tokens > self.context:
            sizes = f"{len(prompt.ids)} tokens, and a reply up to {cfg.max_new_tokens}"
            raise UserError(f"the first prompt takes {sizes}: more than {self.room}")

    # Replies

    def read(self, prompt: Row, reply: list[int]) -> str:
        """A reply as its task gets it: with the tag, such as <think>, that the template has opened for it."""
        opened = self.opened and not prompt.prefill and prompt.ids[-len(self.opened_ids) :] == self.opened_ids
        return self.calls.read((self.opened if opened else "") + self.decode(reply))

    def encode_reply(self, reply: str, prefill: str = "") -> list[int]:
        """Turn a written reply into the ids that the model would have to sample.

        They are the template's own, unless it would drop a part of the reply, or open its tag a second time.
        """
        reply, prefill = self.escaped(reply.removesuffix(self.stop_text)), self.escaped(prefill)
        asked = self.prompt_text((QUESTION,), prefill)
        said = reply if prefill else self.continuation(reply)
        whole = self.render((QUESTION, Message("assistant", (reply,)))) if reply and not prefill else ""
        if whole.startswith(asked):
            templated = self.reserved.split(whole.removeprefix(asked))[0]  # up to where the template closes the turn
            whole_reply = "".join(reply.split()) in "".join((self.opened + templated).split())
            if whole_reply and not (self.opened and self.opened.strip() in templated):
                said = templated
        return [*(self.encode_after(asked, said) or self.encode(said)), self.stop]

    def span(self, ids: list[int], text: str, characters: tuple[int, int]) -> tuple[int, int]:
        """Find the tokens of a reply that lie wholly inside a span of its text. The stop token is never one.

        The text may begin otherwise than the ids do, by what the template adds, so the two are aligned at their ends.
        """
        cuts = range(len(ids) if ids and ids[-1] in self.stops else len(ids) + 1)
        shift = len(text) - len(self.decode(ids))

        def length(cut: int) -> int:
            return shift + len(self.decode(ids[:cut]))

        start = min(bisect.bisect_left(cuts, characters[0], key=length), cuts[-1]) if characters[0] else 0
        end = bisect.bisect_right(cuts, characters[1], key=length) - 1 if characters[1] else 0
        return start, max(start, end)

    # Pictures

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

    def shrunk(self, image: Image.Image) -> Image.Image:
        """A large picture after the processor's own first resizing, so that an episode holds no more than is seen.

        The first one is checked: if the processor then makes something else of it, pictures are kept whole.
        """
        pictures = self.processor.image_processor
        if image.width * image.height <= LARGE or self.can_shrink is False:
            return image
        options = {"factor": self.grid["step"]} if self.grid else {}
        try:
            resized = pictures.resize(pil_to_tensor(image)[None], pictures.size, pictures.resample, **options)
        except (AttributeError, TypeError, ValueError):  # this processor resizes in a way of its own
            return image
        small = to_pil_image(resized[0])
        if self.can_shrink is None:
            whole, ours = (pictures([one], return_tensors="pt")["pixel_values"] for one in (image, small))
            self.can_shrink = whole.equal(ours)
        return small if self.can_shrink and small.width < image.width else image

    def expanded(self, ids: list[int], pictures: list[Picture]) -> list[int]:
        """Give each picture as many tokens as it takes, in place of its one placeholder."""
        ids, at = list(ids), 0
        for picture in pictures:
            at, tokens = ids.index(self.placeholder, at), self.layout(picture.image.size)["input_ids"]  # type: ignore[arg-type]
            ids[at : at + 1] = tokens
            at += len(tokens)
        return ids

    def collapsed(self, row: Row) -> list[int]:
        """A row's ids with one placeholder for each picture, as vLLM takes them."""
        ids, at = list(row.ids), 0
        for picture in row.pictures:
            tokens = self.layout(picture.image.size)["input_ids"]
            at = next(i for i in range(at, len(ids)) if ids[i] == tokens[0] and ids[i : i + len(tokens)] == tokens)
            ids[at : at + len(tokens)] = [self.placeholder]  # type: ignore[list-item]
            at += 1
        return ids
