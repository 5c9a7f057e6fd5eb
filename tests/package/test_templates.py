"""Our ids against those that plain transformers makes with real chat templates."""

import pytest
import templates
from transformers import AutoProcessor

from envs import Observation, UserError
from gtr_turbo import load
from gtr_turbo.chat import Chat
from gtr_turbo.config import Config

REFUSED = ("gptoss", "inkling", "muse_")  # their replies hold tokens that open a turn. docs/runs.md lists them
THOUGHT = "<think>It is red.</think>Red."


def by_template(processor, messages, sees):
    dicts = [{"role": role, "content": [{"type": "text", "text": x}] if sees else x} for role, x in messages]
    ids = processor.apply_chat_template(dicts, add_generation_prompt=True, tokenize=True, return_dict=True)["input_ids"]
    return list(ids[0] if sees else ids)


@pytest.mark.parametrize("name", templates.PUBLISHED)
def test_three_turns_equal_the_templates_or_the_model_is_refused(name, tmp_path):
    for kind in ("bytes", "pieces"):
        folder = templates.build(name, tmp_path / kind, kind)
        if name.startswith(REFUSED):
            with pytest.raises(UserError, match=f"{folder} is not supported: a reply must hold"):
                Chat(folder, Config())
            return
        chat, processor = Chat(folder, Config()), AutoProcessor.from_pretrained(folder)
        load.check_tokens(chat, folder)
        system = "Be brief." if chat.takes_system else ""
        messages, row = [("system", system)] if system else [], None
        first = THOUGHT if kind == "bytes" else "Red."  # the other kind decodes a space after each tag
        for question, reply in [(" One? ", first), ("Two?\n", "Blue. "), ("Three?", "")]:
            row = chat.encode_prompt(system, Observation(question), row)
            messages.append(("user", question))
            assert row.ids == by_template(processor, messages, chat.sees)
            row.reply(ids := chat.encode_reply(reply))
            assert not set(ids) & set(chat.banned)
            text = chat.read(row.prompt(row.turns[-1]), ids)
            assert text.count("<think>") <= 1 and (reply != THOUGHT or "It is red." in text.partition("</think>")[0])
            messages.append(("assistant", text.removeprefix(chat.lead)))


def test_a_row_that_grows_keeps_ids_that_no_tokenizer_would_give(tmp_path):
    chat = Chat(templates.build("qwen2_5", tmp_path), Config())
    row = chat.encode_prompt("", Observation("One?"))
    row.reply([*(i for letter in "Blue" for i in chat.encode(letter)), chat.stop])
    assert row.turns[0].tokens > len(chat.encode_reply("Blue"))
    assert chat.encode_prompt("", Observation("Two?"), row).ids[: len(row.ids)] == row.ids


def test_a_template_that_drops_old_thoughts_gets_a_new_row_and_the_old_one_stays(tmp_path):
    chat = Chat(templates.build("qwen3", tmp_path), Config())
    first = chat.encode_prompt("", Observation("One?"))
    first.reply(chat.encode_reply(THOUGHT))
    second = chat.encode_prompt("", Observation("Two?"), first)
    assert "It is red." in chat.spelt(first.ids) and not second.turns
    turns = ["user\nOne?<|im_end|>", "assistant\nRed.<|im_end|>", "user\nTwo?<|im_end|>", "assistant\n"]
    assert chat.spelt(second.ids) == "\n".join(f"<|im_start|>{turn}" for turn in turns)


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "qwen3_5_think", "qwen3_8", "olmo3_think"])
def test_a_thought_that_the_template_opens_is_opened_once_and_the_task_sees_all_of_it(name, tmp_path):
    chat = Chat(templates.build(name, tmp_path), Config())
    prompt, reply = chat.encode_prompt("", Observation("One?")), chat.encode_reply(THOUGHT)
    assert chat.spelt(prompt.ids + reply).rpartition("One?")[2].count("<think>") == 1
    text = chat.read(prompt, reply)
    assert "".join(text.split()) == THOUGHT.replace(" ", "")
    start, end = chat.span(reply, text, (0, text.index("Red.")))
    assert start == 0 and chat.decode(reply[end:]) == "Red."


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "qwen3_5_think"])
def test_a_prefill_that_opens_the_templates_tag_opens_it_once(name, tmp_path):
    chat = Chat(templates.build(name, tmp_path), Config())
    row, reply = chat.encode_prompt("", Observation("One?", prefill="<think>")), chat.encode_reply("Hm", "<think>")
    assert chat.read(row, reply) == "Hm"
    row.reply(reply)
    assert "<think><think>" not in chat.spelt(chat.encode_prompt("", Observation("Two?"), row).ids).replace("\n", "")


def test_sentencepiece_adds_no_space_to_a_reply_after_a_newline(tmp_path):
    chat = Chat(templates.build("phi3", tmp_path, "pieces"), Config())
    assert chat.tokenizer.tokenize("Yes")[0].startswith("\u2581")
    assert "".join(chat.tokenizer.convert_ids_to_tokens(chat.encode_reply("Yes"))) == "Yes<|end|>"


def test_a_model_whose_ids_we_would_get_wrong_is_refused(tmp_path):
    """This prompt ends in a space, which the template's own ids join to the first word of the reply."""
    folder = templates.build("qwen2", tmp_path)
    template = folder / "chat_template.jinja"
    text = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    template.write_text(text + "{% if add_generation_prompt %}assistant: {% endif %}")
    with pytest.raises(UserError, match="our ids differ from those of its chat template"):
        load.check_tokens(Chat(folder, Config()), folder)
