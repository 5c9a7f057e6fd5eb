"""--demos in the forms in which RL4VLM, ViGoRL, LLaMA-Factory and TRL publish theirs."""

import itertools
import json

import pytest
from helpers import LEVER, settings, stage
from PIL import Image

import sft
from envs import UserError
from gtr_turbo.chat import Chat


def llava(*texts, **more):
    messages = [{"from": who, "value": text} for who, text in zip(itertools.cycle(["human", "gpt"]), texts)]
    return {"id": "0", "image": "red.png", "conversations": messages} | more


@pytest.fixture
def row_of(base, tmp_path):
    Image.new("RGB", (28, 28), "red").save(tmp_path / "red.png")

    def read(*items):
        (tmp_path / "demos.json").write_text(json.dumps(items, indent=2))
        cfg = settings(base, demos=str(tmp_path / "demos.json"))
        return next(sft.user_demos(cfg.make_env(True), Chat(base, cfg), cfg))

    return read


@pytest.mark.parametrize("prompt", ["<image>\nPull.", "<image>Pull.", "Pull."])
def test_an_item_gives_the_row_that_our_own_form_does(row_of, prompt):
    assert row_of(llava(prompt, "a")) == row_of({"picture": "red.png", "prompt": "Pull.", "reply": "a"})


def test_every_reply_of_a_conversation_is_learnt_and_the_picture_stands_at_its_mark(row_of, base):
    row, chat = row_of(llava("Look.", "one", "Here:\n<image>\nAnd?", "two")), Chat(base, settings(base))
    assert [chat.decode(row.ids[turn.start : turn.end - 1]) for turn in row.turns] == ["one", "two"]
    assert [turn.pictures for turn in row.turns] == [0, 1]
    at = row.ids.index(chat.config.image_token_id)
    assert "Here:" in chat.decode(row.ids[:at]) and "And?" in chat.decode(row.ids[at:])


def test_messages_with_a_system_text_and_several_pictures(row_of, base, tmp_path):
    Image.new("RGB", (56, 28), "blue").save(tmp_path / "blue.png")
    parts = [{"type": "text", "text": "Is "}, {"type": "image"}, {"type": "text", "text": " like <image>?"}]
    said = [("system", "Compare."), ("user", parts), ("assistant", "No."), ("user", "<image>"), ("assistant", "Yes.")]
    messages = [{"role": role, "content": content} for role, content in said]
    row = row_of({"messages": messages, "images": ["red.png", "blue.png", "red.png"]})
    red, blue = (f"<|vision_start|>{'<|image_pad|>' * tokens}<|vision_end|>" for tokens in (1, 2))
    wanted = f"<|system|>Compare.<|user|>Is {red} like {blue}?<|assistant|>No.<|end|>"
    wanted += f"<|user|>{red}<|assistant|>Yes.<|end|>"
    assert Chat(base, settings(base)).tokenizer.decode(row.ids) == wanted and len(row.turns) == 2


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (llava("<image>Pull."), "last message must be a reply"),
        (llava("<image><image>", "a"), "2 <image>, but 1 picture"),
        (llava("<image>", 3), 'a text as its "content" or "value"'),
        (llava("<image>", "a", image="absent.png"), "absent.png"),
        ({"messages": [{"role": "assistant", "content": "a"}]}, "must go user"),
        (llava("<image>", "a", images=["red.png"]), "under both 'image' and 'images'"),
    ],
)
def test_a_bad_item_is_named(row_of, item, message):
    with pytest.raises(UserError, match=f"demos.json, item 2: .*{message}"):
        row_of(llava("Pull.", "a"), item)


def test_the_warm_start_learns_from_it(row_of, base, tmp_path):
    row_of(llava("<image>\nPull.", "b"))
    flags = {"task": LEVER, "model": base, "demos": tmp_path / "demos.json", "sft_batch": 1}
    assert stage("sft", **flags, sft_steps=40, out=tmp_path / "out")["loss"] < 0.5
