"""Other people's models and adapters, with plain transformers and PEFT as the judge."""

import families
import peft
import pytest
import torch
import transformers
from helpers import GLANCE, edit_json, play, save, stage, tensors
from safetensors.torch import save_file

import ppo
from envs import Observation, UserError
from gtr_turbo import load, score
from gtr_turbo.learner import Learner
from gtr_turbo.records import rows_of, turns_of
from gtr_turbo.settings import resolve

ALLOWED = [40, 41, 42, 256]  # with the stop token as one of four, replies end at different steps


def settings(folder, pictures=False, **changes):
    given = {"task": GLANCE, "task_option": {"pictures": pictures}, "model": str(folder), "context": 512}
    given |= {"algo": "grpo", "group_size": 3, "episodes": 6, "minibatches": 2, "reference_weight": 0}
    return resolve("train", given | changes)


def plain_logprobs(net, chat, rows):
    """Each row's reply, from the text of its prompt, through the model's own processor and forward."""
    found = []
    for row, turn in zip(rows, turns_of(rows), strict=True):
        parts = [{"type": "image"}] * len(row.pictures) + [{"type": "text", "text": turn.prompt.rpartition(">")[2]}]
        message = {"role": "user", "content": parts if chat.sees else turn.prompt}
        text = chat.processor.apply_chat_template([message], tokenize=False, add_generation_prompt=True)
        text += chat.tokenizer.decode(row.ids[turn.start :])
        images = {"images": [[picture.image for picture in row.pictures]]} if row.pictures else {}
        inputs = chat.processor(text=[text], **images, add_special_tokens=False, return_tensors="pt")
        assert inputs["input_ids"][0].tolist() == row.ids
        logits = net(**inputs).logits[0, turn.start - 1 : -1, ALLOWED]
        found.append(logits.log_softmax(-1)[range(turn.tokens), [ALLOWED.index(i) for i in row.ids[turn.start :]]])
    return torch.cat(found)


def assert_close(got, wanted):
    torch.testing.assert_close(got, wanted, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize("family", [*families.TEXT_ONLY, *families.WITH_PICTURES])
def test_play_update_and_merge_equal_plain_transformers(family, lora_rank, tmp_path):
    base, opened = families.build(family, tmp_path / "base"), families.loader(family).from_pretrained
    cfg = settings(base, family in families.WITH_PICTURES, lora_rank=lora_rank)
    agent, net = load.trainable(base, cfg), opened(base)
    agent.banned = torch.tensor([i for i in range(agent.chat.vocab) if i not in ALLOWED], device=agent.banned.device)
    episodes = play(agent, cfg)
    rows = rows_of(episodes)
    assert len({turn.tokens for turn in turns_of(rows)}) > 1

    def ours():
        return score.ForwardPass(agent, rows, score.Sampling()).logprobs()

    before = plain_logprobs(net, agent.chat, rows)
    assert_close(torch.tensor([x for turn in turns_of(rows) for x in turn.sampled]), before)
    assert_close(ours(), before)
    if not lora_rank:
        tuned = agent.trainable()
        wanted = torch.autograd.grad(before.mean(), [net.get_parameter(name) for name in tuned])
        assert_close(torch.autograd.grad(ours().mean(), list(tuned.values())), wanted)

    for episode in episodes:
        episode.turns[0].reward, episode.turns[0].cut = episode.index, False
    score.score_rollouts(agent, None, episodes, cfg)
    ppo.update(Learner(agent, cfg), episodes, [], cfg)
    save(agent, tmp_path / "agent")
    after = ours()
    assert (after - before).abs().max() > 0.01
    saved = peft.PeftModel.from_pretrained(net, tmp_path / "agent") if lora_rank else opened(tmp_path / "agent")
    assert_close(plain_logprobs(saved, agent.chat, rows), after)
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "agent")
    assert processor.chat_template == agent.chat.processor.chat_template
    assert hasattr(processor, "image_processor") == agent.chat.sees

    stage("merge", base=base, checkpoints=[tmp_path / "agent"], density=1, out=tmp_path / "merged")
    assert_close(plain_logprobs(opened(tmp_path / "merged"), agent.chat, rows), after)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("LlavaNext", {}, "LlavaNextForConditionalGeneration, in .* is not supported"),
        ("HyperCLOVAX", {"logits_scaling": 0.5}, "differ from those of its own forward pass"),  # Granite divides by it
    ],
)
def test_a_model_that_our_short_cuts_get_wrong_is_refused_before_the_warm_start(family, changes, message, tmp_path):
    base = families.build(family, tmp_path / "base", **changes)
    with pytest.raises(UserError, match=message):
        stage("train", task=GLANCE, model=base, context=512, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("family", "changes"), [("Mistral", {"sliding_window": 3}), ("Nemotron", {})])
def test_a_model_that_only_shared_prefixes_get_wrong_keeps_flat_rows(tmp_path, monkeypatch, family, changes):
    """Nemotron takes a mask, but does not hand the tree on to its attention."""
    monkeypatch.setattr(score, "has_plain_attention", lambda net: True)
    base = families.build(family, tmp_path, **changes)
    assert not load.frozen(base, settings(base)).shares_prefixes


@pytest.mark.parametrize("reaction", ["{{ raise_exception('no system role') }}", "{% continue %}"])
def test_where_a_template_takes_no_system_message_its_text_leads_the_first_user_message(tmp_path, reaction):
    base, loop = families.build("Qwen2", tmp_path), "{% for message in messages %}"
    template = base / "chat_template.jinja"
    guard = "{% if message.role == 'system' %}" + reaction + "{% endif %}"
    template.write_text(template.read_text().replace(loop, loop + guard))
    chat = load.from_files(base, settings(base)).chat
    row = chat.encode_prompt("Be brief.", Observation("One"))
    row.reply(chat.encode_reply("1"))
    wanted = "<|user|>Be brief.\n\nOne<|assistant|>1<|end|><|user|>Two<|assistant|>"
    assert chat.tokenizer.decode(chat.encode_prompt("Be brief.", Observation("Two"), after=row).ids) == wanted


def logits(net):
    return net(torch.arange(20)[None]).logits


def rewritten(folder, change):
    content = tensors(folder)
    save_file(content | change(content), folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("where", ["base", "tuned"])
def test_a_tied_head_that_only_one_side_stores_and_tensors_that_tuning_drops_are_merged(tmp_path, where):
    base, tuned = (families.build("Llama", tmp_path / name) for name in ("base", "tuned"))
    rewritten(tuned, lambda content: {name: 1.5 * tensor for name, tensor in content.items()})
    rewritten(tmp_path / where, lambda content: {"lm_head.weight": content["model.embed_tokens.weight"].clone()})
    rewritten(base, lambda content: {"mtp.fc.weight": torch.ones(3)})
    stage("merge", base=base, checkpoints=[tuned], density=1, out=tmp_path / "out")
    opened = transformers.AutoModelForCausalLM.from_pretrained
    assert_close(logits(opened(tmp_path / "out")), logits(opened(tuned)))


def adapted(base, out, **options):
    net = transformers.AutoModelForCausalLM.from_pretrained(base)
    net = peft.get_peft_model(net, peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj"]} | options))
    for param in net.parameters():
        param.data += 0.1 * param.requires_grad * torch.randn_like(param)
    net.save_pretrained(out)
    return net


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family", ["Llama", "Qwen2"])  # with a tied head, and without
@pytest.mark.parametrize("whole", [["lm_head"], ["embed_tokens"], ["embed_tokens", "lm_head", "norm"]])
def test_an_adapter_with_modules_to_save_is_merged(tmp_path, family, whole):
    base = families.build(family, tmp_path / "base")
    wanted = logits(adapted(base, tmp_path / "adapter", modules_to_save=whole))
    stage("merge", base=base, checkpoints=[tmp_path / "adapter"], density=1, out=tmp_path / "out")
    assert_close(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")), wanted)
    with pytest.raises(UserError, match=r"merge\.py makes a whole model of it"):
        load.from_files(tmp_path / "adapter", settings(base))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "option", [{"init_lora_weights": "pissa"}, {"init_lora_weights": "olora"}, {"layer_replication": [[0, 2]]}]
)
def test_an_adapter_that_changes_its_base_is_refused_by_name(tmp_path, option):
    base = families.build("Qwen2", tmp_path / "base")
    adapted(base, tmp_path / "adapter")
    edit_json(tmp_path / "adapter" / "adapter_config.json", **option)
    with pytest.raises(UserError, match=f"has {next(iter(option))} .* only plain LoRA"):
        stage("merge", base=base, checkpoints=[tmp_path / "adapter"], out=tmp_path / "out")
    with pytest.raises(UserError, match="only plain LoRA"):
        load.from_files(tmp_path / "adapter", settings(base))
