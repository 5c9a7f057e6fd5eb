import pytest
import transformers
from helpers import SMOLLM, SMOLVLM, settings
from PIL import Image

import envs
from envs import Observation
from gtr_turbo.chat import Chat


@pytest.fixture(scope="module", params=["nano", SMOLVLM, SMOLLM])
def chat(request, base, tmp_path_factory):
    """A real model's config and processor are enough, so its weights are not downloaded."""
    name, folder = base if request.param == "nano" else request.param, tmp_path_factory.mktemp("chat")
    for part in (transformers.AutoConfig, transformers.AutoProcessor):
        part.from_pretrained(name).save_pretrained(folder)
    return Chat(folder, settings(base))


def message(chat, role, text, pictures=()):
    parts = [*({"type": "image"} for _ in pictures), {"type": "text", "text": text}]
    return {"role": role, "content": parts if chat.sees else text}


def test_appended_turns_equal_a_render_of_the_whole_conversation(chat):
    pictures = [[Image.new("RGB", size, "red")] if chat.sees else [] for size in [(56, 84), (140, 28)]]
    row = chat.encode_prompt("Be brief.", Observation("First?", pictures[0]))
    row.reply(chat.encode_reply("One.\nTwo"))
    row = chat.encode_prompt("Be brief.", Observation("Second?", pictures[1]), row)
    row.reply(chat.encode_reply("Cut off")[:-1])
    row = chat.encode_prompt("Be brief.", Observation("Third?"), row)

    whole = [("system", "Be brief."), ("user", "First?", pictures[0]), ("assistant", "One.\nTwo")]
    whole += [("user", "Second?", pictures[1]), ("assistant", "Cut off"), ("user", "Third?")]
    text = chat.processor.apply_chat_template(
        [message(chat, *m) for m in whole], tokenize=False, add_generation_prompt=True
    )
    images = {"images": [pictures[0] + pictures[1]]} if chat.sees else {}
    assert row.ids == list(chat.processor(text=[text], add_special_tokens=False, **images)["input_ids"][0])
    assert chat.collapsed(row) == chat.encode(text)


def test_a_character_span_maps_onto_the_sampled_ids(chat):
    reply = '{"thoughts": "3 × 8 is 24 ✓", "action": "8"}'  # noqa: RUF001
    for ids in (
        chat.encode_reply(reply),
        [i for character in reply for i in chat.encode(character)],
    ):  # and a rare spelling
        text = chat.decode(ids)
        start, end = chat.span(ids, text, envs.make("points24").parse(text)[1])
        assert "3 × 8 is 24 ✓" in chat.decode(ids[start:end]) and "action" in chat.decode(ids[end:])  # noqa: RUF001
        assert chat.decode(ids[start:end]) in text[: text.index('"action"')]
    ids = chat.encode_reply("no key")
    assert chat.span(ids, chat.decode(ids), (0, 99)) == (0, len(ids) - 1)


def test_text_that_spells_a_special_token_stays_text(chat):
    spelled = "".join(chat.backend.id_to_token(i) for i in [chat.stop, *chat.banned] if i < chat.vocab)
    special = {chat.stop, *chat.banned}
    hostile, tame = (chat.encode_prompt("", Observation(text)).ids for text in (spelled + "{text}@@reply@@", "hello"))
    assert [i for i in hostile if i in special] == [i for i in tame if i in special]
    assert chat.stop not in chat.banned and chat.placeholder in [None, *chat.banned]
