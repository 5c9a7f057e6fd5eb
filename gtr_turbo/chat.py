"""Text, pictures and tool calls become token ids here, and ids become text, by the model's files.

A prompt is what `apply_chat_template` makes of the whole conversation. If that only adds to what
the model has read and said so far, the row grows, and keeps the ids that were sampled. If the
template writes earlier turns anew, the prompt starts a new row. Sampled ids are never rewritten.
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
from transformers.utils.chat_parsing.response_templates import load_response_template

from envs import Observation, UserError
from envs.common.files import load_json
from envs.data import tools
from gtr_turbo import weights
from gtr_turbo.config import Config
from gtr_turbo.records import Message, Picture, Row

LARGE = 2**20  # pixels
PLACEHOLDERS = re.compile(r"(image|video|audio|vision_start|vision_end|boi|eoi)_token_(id|index)")
TAG = re.compile(r"</?\w+>")
# We learn a template's habits by rendering these, and looking at what it puts around them.
MARK = "@@text@@"
QUESTION, ANSWER = Message("user", ("Ready?",)), Message("assistant", (MARK,))
WORD = {"word": {"type": "string", "description": "Any."}}
PARAMETERS = {"type": "object", "properties": WORD, "required": ["word"]}
FUNCTION = {"name": "probe_tool", "description": "Try.", "parameters": PARAMETERS}
SCHEMA = {"type": "function", "function": FUNCTION}
CALL: tools.Call = {"name": "probe_tool", "arguments": {"word": "red"}}


def tools_message(schemas: list[tools.Schema]) -> Message:
    """A conversation's tools stand before its messages, as one of the role `tools`."""
    return Message("tools", (json.dumps(schemas),))


class Chat:
    """A model's tokenizer, processor and chat template. An adapter may bring its own."""

    def __init__(self, folder: Path, cfg: Config, adapter: Path | None = None) -> None:
        named = adapter or folder
        self.files = weights.own_files(folder, named)
        self.open(named, cfg.trust_remote_code)
        self.tokenizer = self.processor.tokenizer if self.sees else self.processor
        self.backend = self.tokenizer.backend_tokenizer
        self.backend.no_truncation()  # a tokenizer may have been saved with either
        self.backend.no_padding()
        self.placeholder: Any = self.backend.token_to_id(self.processor.image_token) if self.sees else None
        vocabulary = json.dumps(sorted(self.tokenizer.get_vocab().items()))
        self.fingerprint = hashlib.sha256(vocabulary.encode()).hexdigest()[:16]
        self.render = functools.lru_cache(maxsize=1024)(self._render)
        self.layout = functools.cache(self._layout)
        self.can_shrink: bool | None = None

        text = self.config.get_text_config()
        self.vocab = min(len(self.tokenizer), text.vocab_size)  # either may run past the other
        self.limit = getattr(text, "max_position_embeddings", cfg.context)
        rope = getattr(text, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":  # a longer row would change its batch's positions
            self.limit = rope["original_max_position_embeddings"]
        self.context = min(cfg.context, self.limit)  # the most tokens in a row
        try:
            self.read_template()
            self.calls = ToolCalls(self)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UserError(f"the chat template in {named} is not supported: {error}") from None

    def open(self, named: Path, trusted: bool) -> None:
        if "auto_map" in load_json(self.files["config.json"]) and not trusted:
            raise UserError(f"{named} has its own code, which runs only with --trust-remote-code")
        with tempfile.TemporaryDirectory() as folder:
            weights.copy_files(self.files, Path(folder))
            try:
                self.config = AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
                self.sees = hasattr(self.config, "vision_config")
                loader: Any = AutoProcessor if self.sees else AutoTokenizer
                self.processor = loader.from_pretrained(folder, trust_remote_code=trusted)
            except ValueError as error:
                raise UserError(f"cannot open {named}: {weights.first_line(error)}") from None
        if not self.processor.chat_template:
            raise UserError(f"{named} has no chat template; use its instruction-tuned version")

    # What the model's files say about replies

    def read_template(self) -> None:
        """Find the ids that end a reply, and ban those that open a turn or stand for a picture."""
        added = self.tokenizer.added_tokens_decoder  # Gemma's include newlines, which are no markup
        bracketed = re.compile(r"[<\[].+[>\]]").fullmatch
        markup = {i for i, token in added.items() if token.special or bracketed(token.content)}

        def markup_in(text: str) -> list[int]:
            return [i for i in self.encode(text) if i in markup]

        roles = ["system"] * self.takes_system + ["user", "assistant", "user"]
        around = self.render(tuple(Message(role, (MARK,)) for role in roles)).split(MARK)
        if len(around) != len(roles) + 1:
            raise ValueError("it does not write each message once")
        *openings, to_reply, to_user, _ = around  # what stands before each message

        # A reply ends where `generate` would end it, or with what the template closes it with.
        ends = getattr(self.config.get_text_config(), "eos_token_id", None)
        if "generation_config.json" in self.files:
            ends = load_json(self.files["generation_config.json"]).get("eos_token_id")
        ends = [ends] if isinstance(ends, int) else ends or [self.tokenizer.eos_token_id]
        closers = [i for i in self.encode(to_user.lstrip())[:1] if i in markup]
        self.stops = [i for i in dict.fromkeys(closers + ends) if i is not None and i < self.vocab]
        if not self.stops:
            raise ValueError("no token ends a reply")
        self.stop, self.stop_text = self.stops[0], self.spelt(self.stops[:1])  # of a written reply

        # Only the first token before a reply opens it. Later ones, and <think>, may be part of it.
        to_assistant = [i for i in markup_in(to_reply) if i not in self.stops]
        banned = markup_in("".join([*openings, to_user]))
        banned += [i for i in to_assistant if not TAG.fullmatch(added[i].content)][:1]
        banned += [i for name, i in vars(self.config).items() if PLACEHOLDERS.fullmatch(name)]
        if self.sees:
            shown, bare = (self.render((Message("user", x),)) for x in [(None, "."), (".",)])
            banned += [self.placeholder, *set(markup_in(shown)) - set(markup_in(bare))]
        self.banned = sorted(i for i in {*banned} - {*self.stops} if i is not None and i < self.vocab)

        self.unspoken = {*self.banned, *self.stops}
        spellings = {i: re.escape(token.content) for i, token in added.items()}
        reserved = [spellings[i] for i in added if i in self.unspoken or i >= self.vocab]
        self.reserved = re.compile("|".join(reserved) or "(?!)")
        self.markup = re.compile("|".join([self.reserved.pattern, *(spellings[i] for i in markup)]))
        self.read_start(to_user)

    def read_start(self, closing: str) -> None:
        """Find how a reply begins: with a space, or inside a tag that the template has opened."""
        asked = self.render((QUESTION,))
        spaced = self.render((QUESTION, ANSWER, QUESTION)).startswith(f"{asked} {MARK}")
        self.lead = " " if spaced else ""

        self.added_space = ""  # some SentencePiece tokenizers put one after every special token
        self.added_space = self.decode(self.encode_after(asked, "x") or []).removesuffix("x")

        self.opened, self.opened_ids = "", []
        tag = re.search(r"<(\w+)>\s*\Z", asked)
        if tag and not self.reserved.match(tag[0]) and f"</{tag[1]}>" not in closing:
            self.opened, self.opened_ids = tag[0], self.encode(asked)[-len(self.encode(tag[0])) :]

        start = self.render((QUESTION, ANSWER)).partition(MARK)[0]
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
        """The ids of a text in its place after another. None if a token would span the two."""
        known, ids = self.encode(before[-64:]), self.encode(before[-64:] + text)
        return ids[len(known) :] if ids[: len(known)] == known else None

    def decode(self, ids: list[int]) -> str:
        """The text of ids, without those that end a reply or are banned."""
        spoken = [i for i in ids if i not in self.unspoken]
        text = self.spelt([self.stop, *spoken])  # SentencePiece would drop a leading space
        return text.removeprefix(self.stop_text).removeprefix(self.added_space)

    def spelt(self, ids: list[int]) -> str:
        return self.backend.decode(ids, skip_special_tokens=False)

    def escaped(self, text: str, role: str = "") -> str:
        """Put a zero-width space into any reserved token that a text spells, so it forges nothing.
        A tool's result comes from outside, and may hold no markup at all."""
        tokens = self.markup if role == "tool" else self.reserved
        return tokens.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", text)

    def message(self, role: str, observation: Observation) -> Message:
        parts = [self.escaped(x, role) if isinstance(x, str) else None for x in observation.parts()]
        return Message(role, tuple(parts) or ("",))

    def as_dicts(self, messages: tuple[Message, ...], **picture: Any) -> list[dict[str, Any]]:
        """Messages in the form that the template takes. `picture` is added to each picture."""
        dicts, image = [], {"type": "image", **picture}
        for role, parts in messages:
            typed = [image if part is None else {"type": "text", "text": part} for part in parts]
            content = typed if self.sees else "".join(filter(None, parts))
            dicts.append({"role": role, "content": content})
        return dicts

    def _render(self, messages: tuple[Message, ...]) -> str:
        """A conversation as text. Unless the assistant spoke last, it ends where a reply begins."""
        options: dict[str, Any] = {"add_generation_prompt": messages[-1].role != "assistant"}
        if messages[0].role == "tools":
            options["tools"], messages = json.loads(str(messages[0].parts[0])), messages[1:]
        return self.processor.apply_chat_template(self.as_dicts(messages), tokenize=False, **options)

    # Prompts

    def encode_prompt(self, system: str, observation: Observation, after: Row | None = None) -> Row:
        """Turn an observation into a row that ends where the reply begins.

        With `after`, it continues that conversation, and holds that row's turns if it extends it.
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
        adds_bos = self.sees and not text.startswith(self.tokenizer.bos_token or "\0")
        ids = self.backend.encode(text, add_special_tokens=adds_bos).ids  # as a processor does
        return Row(self.expanded(ids, pictures), pictures, [], messages, prefill)

    def opening(self, system: str, first: Observation) -> tuple[Message, ...]:
        """The messages before the first reply. What the template has no place for joins the next."""
        offered = (tools_message(first.tools),) if first.tools and self.calls.native else ()
        system = self.escaped(system if offered else tools.plain_system(system, first.tools))
        user = self.message("user", first)
        if system and self.takes_system:
            return *offered, Message("system", (system,)), user
        return *offered, Message("user", (f"{system}\n\n", *user.parts)) if system else user

    def extension(self, row: Row, text: str) -> list[int] | None:
        """The ids that make a row into the next prompt. None if that does not continue the row."""
        reply = row.ids[row.turns[-1].start :]
        ending = self.spelt(reply[-1:]) if reply[-1] in self.stops else ""
        asked = self.prompt_text(row.messages, row.prefill)
        so_far = asked + self.escaped(self.decode(reply)) + ending
        return self.encode_after(so_far, text[len(so_far) :]) if text.startswith(so_far) else None

    def prompt_text(self, messages: tuple[Message, ...], prefill: str) -> str:
        try:
            return self.render(messages) + (self.continuation(prefill) if prefill else "")
        except jinja2.TemplateError as error:
            raise UserError(f"the chat template refuses this conversation: {error}") from None

    def continuation(self, text: str) -> str:
        """What the model must add to its prompt, to have begun its reply with a text."""
        tag = self.opened.strip()
        if tag and text.lstrip().startswith(tag):
            return text.lstrip().removeprefix(tag).lstrip()
        return self.lead + text

    def last_reply(self, row: Row) -> Message:
        turn = row.turns[-1]
        prompt = Row(row.ids[: turn.start], prefill=row.prefill)
        text = row.prefill + self.escaped(self.read(prompt, row.ids[turn.start :]))
        return Message("assistant", (text.removeprefix(self.lead),))

    @property
    def room(self) -> str:
        """What bounds a row, for messages."""
        bound = "the model's limit of" if self.context == self.limit else "--context"
        return f"{bound} {self.context}"

    def check_room(self, prompt: Row, cfg: Config) -> None:
        if len(prompt.ids) + cfg.max_new_tokens > self.context:
            sizes = f"{len(prompt.ids)} tokens, and a reply up to {cfg.max_new_tokens}"
            raise UserError(f"the first prompt takes {sizes}: more than {self.room}")

    # Replies

    def read(self, prompt: Row, reply: list[int]) -> str:
        """A reply as its task gets it: with any tag, such as <think>, that the template opened."""
        in_tag = not prompt.prefill and prompt.ids[-len(self.opened_ids) :] == self.opened_ids
        return self.calls.read((self.opened if in_tag else "") + self.decode(reply))

    def encode_reply(self, reply: str, prefill: str = "") -> list[int]:
        """Turn a written reply into the ids that the model would have to sample.

        They are the template's own, unless it would drop a part of the reply, or repeat its tag.
        """
        reply, prefill = self.escaped(reply.removesuffix(self.stop_text)), self.escaped(prefill)
        asked = self.prompt_text((QUESTION,), prefill)
        said = reply if prefill else self.continuation(reply)
        exchange = (QUESTION, Message("assistant", (reply,)))
        whole = self.render(exchange) if reply and not prefill else ""
        if whole.startswith(asked):
            templated = self.reserved.split(whole.removeprefix(asked))[0]  # up to the turn's end
            whole_reply = "".join(reply.split()) in "".join((self.opened + templated).split())
            if whole_reply and not (self.opened and self.opened.strip() in templated):
                said = templated
        return [*(self.encode_after(asked, said) or self.encode(said)), self.stop]

    def span(self, ids: list[int], text: str, characters: tuple[int, int]) -> tuple[int, int]:
        """The tokens of a reply that lie wholly inside a span of its text; never its stop token.

        The template may add to the start of the text, so text and ids are aligned at their ends.
        """
        cuts = range(len(ids) if ids and ids[-1] in self.stops else len(ids) + 1)
        shift = len(text) - len(self.decode(ids))

        def length(cut: int) -> int:
            return shift + len(self.decode(ids[:cut]))

        first, last = characters
        start = min(bisect.bisect_left(cuts, first, key=length), cuts[-1]) if first else 0
        end = bisect.bisect_right(cuts, last, key=length) - 1 if last else 0
        return start, max(start, end)

    # Pictures

    @property
    def grid(self) -> dict[str, int]:
        """The sizes that the processor leaves alone: sides are multiples of `step`, and the area
        is bounded. Empty for a processor that cuts every picture into tiles of one size."""
        pictures: Any = getattr(self.processor, "image_processor", None)
        if not hasattr(pictures, "merge_size"):
            return {}
        step, area = pictures.patch_size * pictures.merge_size, pictures.size
        return {"step": step, "least": area["shortest_edge"], "most": area["longest_edge"]}

    def _layout(self, size: tuple[int, int]) -> dict[str, Any]:
        """The `input_ids` and, for M-RoPE, the `image_grid_thw` of any picture of this size."""
        inputs = {"text": [self.processor.image_token], "images": [[Image.new("RGB", size)]]}
        try:
            made = self.processor(**inputs, add_special_tokens=False)
        except ValueError as error:
            raise UserError(f"the model cannot take a picture of {size[0]} x {size[1]}: {error}") from None
        keys = {"input_ids", "image_grid_thw"} & made.keys()
        return {key: [int(n) for n in made[key][0]] for key in keys}

    def shrunk(self, image: Image.Image) -> Image.Image:
        """A large picture after the processor's own resizing, so that episodes take less memory.
        The first one is checked: if its pixel values change, pictures are kept whole."""
        pictures = self.processor.image_processor
        if image.width * image.height <= LARGE or self.can_shrink is False:
            return image
        options = {"factor": self.grid["step"]} if self.grid else {}
        pixels = pil_to_tensor(image)[None]
        try:
            resized = pictures.resize(pixels, pictures.size, pictures.resample, **options)
        except (AttributeError, TypeError, ValueError):  # it resizes in a way of its own
            return image
        small = to_pil_image(resized[0])
        if self.can_shrink is None:
            whole, ours = (pictures([one], return_tensors="pt") for one in (image, small))
            self.can_shrink = whole["pixel_values"].equal(ours["pixel_values"])
        return small if self.can_shrink and small.width < image.width else image

    def expanded(self, ids: list[int], pictures: list[Picture]) -> list[int]:
        """Give each picture as many tokens as it takes, in place of its one placeholder."""
        ids, at = list(ids), 0
        for picture in pictures:
            tokens = self.layout(picture.image.size)["input_ids"]
            at = ids.index(self.placeholder, at)
            ids[at : at + 1] = tokens
            at += len(tokens)
        return ids

    def collapsed(self, row: Row) -> list[int]:
        """A row's ids with one placeholder for each picture, as vLLM takes them."""
        ids, at = list(row.ids), 0
        for picture in row.pictures:
            tokens = self.layout(picture.image.size)["input_ids"]
            starts = (i for i in range(at, len(ids)) if ids[i] == tokens[0])
            at = next(i for i in starts if ids[i : i + len(tokens)] == tokens)
            ids[at : at + len(tokens)] = [self.placeholder]
            at += 1
        return ids


class ToolCalls:
    """Translates between a model's own form of calls and the one of tasks (envs/data/tools.py)."""

    def __init__(self, chat: Chat) -> None:
        self.chat = chat
        spec = getattr(chat.tokenizer, "response_template", None)
        field = load_response_template(spec).fields.get("tool_calls") if spec else None
        self.opening = field.open_re if field else None  # a call's start, if the tokenizer knows

    @functools.cached_property
    def native(self) -> bool:
        """Whether the template shows schemas and results, and writes calls that we can read back.
        If not, the tasks' plain form stands in."""
        chat, result = self.chat, (None, MARK) if self.chat.sees else (MARK,)
        try:
            said = self.read(chat.decode(chat.encode(self.by_template([CALL]))))
            replied = (tools_message([SCHEMA]), QUESTION, Message("assistant", ("Wait.",)))
            text = chat.render((*replied, Message("tool", result), Message("tool", result)))
        except (jinja2.TemplateError, TypeError, ValueError):
            return False
        readable = tools.read_calls(getattr(said, "common", said))[1] == [CALL]
        pictures = not chat.sees or chat.encode(text).count(chat.placeholder) == 2
        return readable and pictures and CALL["name"] in text and text.count(MARK) == 2

    def read(self, reply: str) -> str:
        """A reply as it is. If it has calls, it also carries them in the tasks' form."""
        first = self.opening and self.opening.search(tools.aloud(reply))
        if not first:
            return reply
        calls = reply[first.start() :] + self.chat.stop_text
        try:
            parsed = self.chat.tokenizer.parse_response(calls, prefix="")
            common = tools.write_calls([tools.as_call(call) for call in parsed["tool_calls"]])
        except (ValueError, KeyError, TypeError, RecursionError):
            common = tools.OPEN  # a malformed call, of which the task will tell the model
        translated = tools.Translated(reply)
        translated.common = reply[: first.start()] + common
        return translated

    def written(self, reply: str) -> str:
        """A demonstration's reply, with its calls as the model should write them."""
        before, calls = tools.read_calls(reply)
        if not (calls and all(calls) and self.native):
            return reply
        try:
            return (before.rstrip() + self.by_template(calls)).lstrip()
        except jinja2.TemplateError as error:
            raise UserError(f"the chat template refuses these calls: {error}") from None

    def by_template(self, calls: list[Any]) -> str:
        """What the template writes for some calls, between a reply's text and its end."""
        chat, options = self.chat, {"tools": [SCHEMA], "tokenize": False}
        question, reply = chat.as_dicts((QUESTION, ANSWER))
        reply["tool_calls"] = [{"type": "function", "function": call} for call in calls]
        asked = chat.render((tools_message([SCHEMA]), QUESTION))
        whole = chat.processor.apply_chat_template([question, reply], **options)
        return chat.reserved.split(whole.removeprefix(asked).rpartition(MARK)[2])[0]
