"""What a model's own files say is the rule: its end tokens, its tokenizer, an adapter's template, its stored form."""

import json

import families
import peft
import pytest
import torch
import transformers
from helpers import GLANCE, ROOT, SMOLLM, SMOLVLM, argv, edit_json, play, python, save, stage, tensors, torchrun
from PIL import Image
from safetensors.torch import save_file

from envs import Observation, UserError
from gtr_turbo import load, samplers, score
from gtr_turbo.chat import Chat
from gtr_turbo.config import Config
from gtr_turbo.records import Row

CFG = Config(lora_rank=0, context=256)


def add_tokens(folder, tokens, out=None):
    words = transformers.AutoTokenizer.from_pretrained(folder)
    words.add_tokens(tokens, special_tokens=True)
    words.save_pretrained(out or folder)
    return words.convert_tokens_to_ids(tokens)


def greedy(policy, prompts, tokens):
    with samplers.Transformers(policy, CFG).serving(policy) as sampler:
        return [ids for ids, _ in sampler.generate(prompts, [0] * len(prompts), score.Sampling(0, 1, tokens))]


def generated(folder, prompt, tokens):
    """By plain transformers, which is kept from opening a turn with nano's tokens 257 to 259."""
    net = transformers.AutoModelForCausalLM.from_pretrained(folder)
    ids = net.generate(torch.tensor([prompt.ids]), max_new_tokens=tokens, suppress_tokens=[257, 258, 259])
    return ids[0, len(prompt.ids) :].tolist()


def test_a_reply_ends_at_the_second_of_two_end_tokens(tmp_path):
    folder = families.build("Qwen2", tmp_path)
    (second,) = add_tokens(folder, ["<|also|>"])
    prompt = load.frozen(folder, CFG).chat.encode_prompt("", Observation("Hello"))
    weights, third = tensors(folder), generated(folder, prompt, 3)[-1]
    weights["lm_head.weight"][second] = 1.01 * weights["lm_head.weight"][third]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "generation_config.json", eos_token_id=[256, second])
    (reply,) = greedy(load.frozen(folder, CFG), [prompt], 9)
    assert reply == generated(folder, prompt, 9) and reply[-1] == second and len(reply) <= 3


def test_special_tokens_in_a_demonstration_are_learnt_and_may_be_sampled(tmp_path):
    folder = families.build("Qwen2", tmp_path)
    opening, closing = add_tokens(folder, ["<|box|>", "<|/box|>"])
    chat = load.frozen(folder, CFG).chat
    ids = chat.encode_reply("<|box|>3,4<|/box|><|end|>")
    assert ids == [opening, *chat.encode("3,4"), closing, chat.stop] and not set(ids) & set(chat.banned)
    assert chat.decode(ids) == "<|box|>3,4<|/box|>"


def test_a_tokenizer_that_was_saved_with_truncation_and_padding_cuts_nothing(tmp_path):
    folder = families.build("Qwen2", tmp_path)
    words = transformers.AutoTokenizer.from_pretrained(folder)
    words("a", truncation=True, max_length=128, padding="max_length")
    words.backend_tokenizer.save(str(folder / "tokenizer.json"))
    assert json.loads((folder / "tokenizer.json").read_text())["truncation"]["max_length"] == 128
    chat = Chat(folder, CFG)
    assert [len(chat.encode_prompt("", Observation("x" * n)).ids) for n in (3, 218)] == [5, 220]


def test_a_token_past_the_embeddings_stays_text(tmp_path):
    folder = families.build("Qwen2", tmp_path, vocab_size=265)
    assert add_tokens(folder, ["<soft>"]) == [265]
    policy = load.frozen(folder, CFG)
    prompt = policy.chat.encode_prompt("", Observation("A <soft> token"))
    assert greedy(policy, [prompt], 2) == [generated(folder, prompt, 2)]


@pytest.fixture
def adapter(tmp_path):
    """On a base of its own, with its own template and one more token."""
    base, out = families.build("Qwen2", tmp_path / "base"), tmp_path / "adapter"
    net = transformers.AutoModelForCausalLM.from_pretrained(base)
    peft.get_peft_model(net, peft.LoraConfig(r=2, target_modules=["q_proj"])).save_pretrained(out)
    add_tokens(base, ["<|mine|>"], out)
    (out / "chat_template.jinja").write_text("Mine:" + (base / "chat_template.jinja").read_text())
    return out


def test_an_adapters_own_template_and_tokens_count_when_it_plays_is_trained_or_is_merged(adapter, tmp_path):
    stage("merge", base=tmp_path / "base", checkpoints=[adapter], out=tmp_path / "merged")
    save(load.trainable(adapter, CFG), tmp_path / "trained")
    stage("sft", task=GLANCE, model=adapter, sft_steps=0, lora_rank=0, out=tmp_path / "whole")
    for name in ("adapter", "merged", "trained", "whole"):
        chat = load.frozen(tmp_path / name, CFG).chat
        assert chat.spelt(chat.encode_prompt("", Observation("Hi")).ids) == "Mine:<|user|>Hi<|assistant|>"
        assert chat.encode("<|mine|>") == [265]


def test_a_teacher_with_another_template_is_refused(adapter, tmp_path):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (adapter / name).unlink()
    with pytest.raises(UserError, match="another chat template"):
        load.check_teacher(Config(teacher=str(adapter), context=256), load.frozen(tmp_path / "base", CFG).chat)


def test_checkpoints_that_give_one_id_to_different_tokens_are_not_merged(adapter, tmp_path):
    add_tokens(other := families.build("Qwen2", tmp_path / "other"), ["<|yours|>"])
    with pytest.raises(UserError, match="has tokens that"):
        stage("merge", base=tmp_path / "base", checkpoints=[adapter, other], out=tmp_path / "merged")


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_a_quantised_base_is_refused_before_any_work(adapter, tmp_path, dtype):
    weights, name = tensors(base := tmp_path / "base"), "model.layers.0.self_attn.q_proj.weight"
    save_file(weights | {name: weights[name].to(dtype)}, base / "model.safetensors", {"format": "pt"})
    with pytest.raises(UserError, match=f"quantised: the tensor {name}"):
        stage("merge", base=base, checkpoints=[adapter], out=tmp_path / "out")
    with pytest.raises(UserError, match="quantised"):
        stage("train", task=GLANCE, model=base, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_gpt2_is_tuned_in_full_and_refused_with_lora(tmp_path):
    shapes = transformers.GPT2Config(vocab_size=264, n_embd=16, n_layer=1, n_head=1, eos_token_id=256)
    transformers.GPT2LMHeadModel(shapes).save_pretrained(base := tmp_path / "base")
    families.tokenizer().save_pretrained(base)
    with pytest.raises(UserError, match="give --lora-rank 0"):
        stage("train", task=GLANCE, model=base, out=tmp_path / "run")
    assert stage("train", task=GLANCE, model=base, lora_rank=0, out=tmp_path / "run")["logprob_gap"] < 1e-3


LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [9.0] * 8}


@pytest.mark.parametrize("family", [*families.TEXT_ONLY, *families.WITH_PICTURES, "LongRoPE"])
@torch.no_grad()
def test_a_row_scores_the_same_alone_and_in_any_batch(family, tmp_path):
    changes = {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 256} if family == "LongRoPE" else {}
    policy = load.frozen(families.build("Phi3" if changes else family, tmp_path, **changes), CFG)
    chat, pictures = policy.chat, [Image.effect_noise((56, 28), 60)] * policy.chat.sees
    rows = [chat.encode_prompt("", Observation("ab" * n, pictures * (n > 1))) for n in (1, 80, 80, 81, 40)]
    for i, row in enumerate(rows):
        chat.check_room(row, Config(context=256, max_new_tokens=4))
        row.reply(chat.encode_reply("xyz"[: i + 1]))
    alone = [score.ForwardPass(policy, [row], score.Sampling()).logprobs() for row in rows]
    for batch in ([0, 1], [1, 2, 3], [4, 3, 2, 1, 0]):
        together = score.ForwardPass(policy, [rows[i] for i in batch], score.Sampling()).logprobs()
        torch.testing.assert_close(together, torch.cat([alone[i] for i in batch]), atol=2e-4, rtol=0)
    if changes:  # a longer row would change the positions of all beside it
        with pytest.raises(UserError, match="more than the model's limit of 256"):
            load.from_files(tmp_path, Config()).chat.check_room(Row([0]), Config(max_new_tokens=256))


@pytest.mark.parametrize("family", ["Llama", "Mistral", "Lfm2", "Qwen2_5_VL", "Qwen3VL", "Idefics3"])
def test_a_conversation_is_read_once_and_sampled_as_the_scorer_scores_it(family, tmp_path):
    """Replies end at different steps, and the batches regroup. Mistral's window and LFM2's state are read anew."""
    folder = families.build(family, tmp_path)
    options = {"pictures": str(family in families.WITH_PICTURES)}
    cfg = Config(task=f"{ROOT}/tests/toy.py:Chatter", task_option=options, episodes=9, max_new_tokens=6, context=512)
    cfg.temperature, cfg.token_budget = 1.0, 100
    policy, read = load.frozen(folder, cfg), []
    policy.banned = torch.tensor([i for i in range(policy.chat.vocab) if i not in (40, 41, 42, 256)])
    policy.net.get_input_embeddings().register_forward_hook(lambda _, ids, __: read.append(ids[0].shape[1]))
    episodes = play(policy, cfg, 1)
    longest = max(episode.turns[1].start for episode in episodes)
    assert (max(read) <= longest) == (family not in ("Mistral", "Lfm2"))  # no third prompt was read whole
    assert all(len(episode.rows) == 1 for episode in episodes)
    assert len({turn.tokens for episode in episodes for turn in episode.turns}) > 2
    assert score.score_rollouts(policy, None, episodes, cfg) < 2e-4


@pytest.mark.parametrize("family", families.WITH_PICTURES)
def test_a_photo_is_held_at_the_size_that_is_seen_and_gives_the_same_pixels(family, tmp_path):
    chat = load.frozen(families.build(family, tmp_path), CFG).chat
    for size in [(1300, 1000), (900, 1400)]:  # only the first is checked as it comes
        photo = Image.effect_noise(size, 80).convert("RGB")
        (held,) = (picture.image for picture in chat.encode_prompt("", Observation("See.", [photo])).pictures)
        whole, ours = (chat.processor.image_processor([one], return_tensors="pt") for one in (photo, held))
        assert held.width * held.height <= 448 * 448 and torch.equal(whole["pixel_values"], ours["pixel_values"])


def test_the_loop_and_merge_py_trim_a_mixtures_experts_alike(tmp_path):
    base, run = families.build("Qwen3Moe", tmp_path / "base"), tmp_path / "run"
    stage("train", task=GLANCE, model=base, sft_steps=0, lora_rank=0, density=0.3, keep_every=1, out=run)
    stage("merge", base=base, checkpoints=sorted(run.glob("checkpoints/*")), density=0.3, out=tmp_path / "merged")
    torch.testing.assert_close(tensors(run / "teacher"), tensors(tmp_path / "merged"), atol=1e-6, rtol=0)


def test_a_mixture_of_experts_is_tuned_in_full_on_two_ranks_as_on_one(tmp_path):
    base = families.build("Qwen3Moe", tmp_path / "base")
    flags = {"task": GLANCE, "model": base, "sft_steps": 0, "lora_rank": 0, "iterations": 2}
    flags |= {"shard": True, "sampler": "transformers", "lr": 1e-4, "density": 1.0}
    stage("train", **flags, out=tmp_path / "one")
    last = python(*torchrun(2), "train.py", *argv(**flags, out=tmp_path / "two"))
    assert last["logprob_gap"] < 1e-3
    start = tensors(base)
    experts = [name for name in start if ".experts." in name]
    for model in ("agent", "teacher"):
        one, two = (tensors(tmp_path / run / model) for run in ("one", "two"))
        assert two.keys() == start.keys()
        change, error = (torch.cat([(two[k] - x[k]).flatten() for k in experts]) for x in (start, one))
        assert error.norm() < 0.05 * change.norm() and change.norm() > 0


def test_an_adapter_on_the_vision_tower_is_not_left_to_vllm(tmp_path, monkeypatch):
    monkeypatch.setattr(samplers, "why_no_vllm", lambda fp32_adapter: "")
    net = transformers.AutoModelForImageTextToText.from_pretrained(families.build("Qwen2_5_VL", tmp_path / "base"))
    peft.get_peft_model(net, peft.LoraConfig(r=2, target_modules=["qkv"])).save_pretrained(tmp_path / "adapter")
    flags = {"task": GLANCE, "model": tmp_path / "adapter", "episodes": 1}
    assert stage("rollout", **flags, sampler="auto", out=tmp_path / "played")["sampler"] == "transformers"
    with pytest.raises(UserError, match="layers on the vision tower"):
        stage("rollout", **flags, sampler="vllm", out=tmp_path / "refused")


@pytest.mark.slow
@pytest.mark.parametrize("name", [SMOLLM, SMOLVLM])
def test_greedy_replies_of_a_published_model_equal_generates(name):
    policy, sees = load.frozen(name, CFG), name == SMOLVLM
    loader = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    net, processor = loader.from_pretrained(name, dtype=torch.float32), transformers.AutoProcessor.from_pretrained(name)
    for one in (processor, policy.chat.processor) if sees else ():
        one.image_processor.do_image_splitting = False  # 17 tiles a picture take minutes
    policy.chat.layout.cache_clear()

    forms = ["Is this {}?", " Name a thing that is {}. ", "Say '{}' twice.\n", "Write one line on the colour {} \u2713"]
    for i, (form, colour) in enumerate((f, c) for f in forms for c in ("red", "green", "blue", "black", "pink")):
        text, pictures = form.format(colour), [Image.new("RGB", (64, 48), colour)] * (sees and i % 2)
        parts = [*({"type": "image", "image": picture} for picture in pictures), {"type": "text", "text": text}]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template([{"role": "user", "content": parts if sees else text}], **options)
        wanted = net.generate(**inputs, max_new_tokens=16, do_sample=False)[0].tolist()
        prompt = policy.chat.encode_prompt("", Observation(text, pictures))
        assert prompt.ids + greedy(policy, [prompt], 16)[0] == wanted
