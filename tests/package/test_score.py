import families
import pytest
import torch
import transformers
from helpers import nudge, play, settings
from PIL import Image

from envs import Observation
from gtr_turbo import load, parallel, score
from gtr_turbo.records import rows_of, turns_of
from gtr_turbo.score import ForwardPass, Sampling

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("family", ["nano", "Qwen3VL"])
def test_cross_entropy_equals_the_models_own_labelled_loss(base, tmp_path, family):
    folder = base if family == "nano" else families.build(family, tmp_path)
    policy, net = (
        load.from_files(folder, settings(base)),
        transformers.AutoModelForImageTextToText.from_pretrained(folder),
    )
    pictures = [Image.effect_noise(size, 80).convert("RGB") for size in [(84, 56), (56, 112)]]
    row = policy.chat.encode_prompt("Rules.", Observation("Look.", pictures))
    turn = row.reply(policy.chat.encode_reply("A reply"))

    content = [*({"type": "image", "image": p} for p in pictures), {"type": "text", "text": "Look."}]
    messages = [
        {"role": "system", "content": "Rules."},
        {"role": "user", "content": content},
        {"role": "assistant", "content": "A reply"},
    ]
    inputs = policy.chat.processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt")
    labels = inputs["input_ids"].clone()
    labels[:, : turn.start] = -100
    unsaid = torch.tensor([*policy.chat.banned, *range(policy.chat.vocab, net.lm_head.out_features)])
    net.lm_head.register_forward_hook(lambda _, __, out: out.index_fill(-1, unsaid, -1e9))
    assert sum(score.cross_entropy(policy, [row], 4096)).item() == pytest.approx(
        net(**inputs, labels=labels).loss.item(), abs=2e-6
    )


def test_a_row_scores_the_same_alone_in_a_batch_and_in_chunks(base, monkeypatch):
    cfg = settings(base)
    policy = nudge(load.trainable(base, cfg))
    rows, sampling = rows_of(play(policy, cfg)), Sampling(0.7, 1.2)
    assert (
        len({len(row.ids) for row in rows}) > 2
        and len({tuple(p.image.size for p in row.pictures) for row in rows}) == 4
    )

    def gradient(logprobs):
        return torch.autograd.grad(logprobs.sum(), list(policy.trainable().values()))

    alone = torch.cat([ForwardPass(policy, [row], sampling).logprobs() for row in rows])
    monkeypatch.setattr(score, "CHUNK_LOGITS", 7 * policy.chat.vocab)
    together = ForwardPass(policy, rows, sampling).logprobs()
    torch.testing.assert_close(together, alone, atol=2e-5, rtol=0)
    torch.testing.assert_close(gradient(together), gradient(alone), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("temperature", "penalty"), [(0.2, 1.0), (1.0, 1.0), (0.7, 1.2)])
def test_sampler_and_scorer_agree(base, temperature, penalty):
    cfg = settings(base, temperature=temperature, repetition_penalty=penalty, episodes=32)
    policy = nudge(load.trainable(base, cfg), 0.05)
    episodes = play(policy, cfg)
    assert score.score_rollouts(policy, None, episodes, cfg) < 1e-3
    assert score.score_rollouts(nudge(policy), None, episodes, cfg) > 0.05


def test_greedy_replies_equal_those_of_generate_with_the_repetition_penalty(base):
    cfg = settings(base, temperature=0.0, repetition_penalty=1.8, episodes=6)
    policy = nudge(load.trainable(base, cfg), 0.05)
    net = transformers.AutoModelForImageTextToText.from_pretrained(base)
    net.load_state_dict(policy.net.state_dict())
    for row in rows_of(play(policy, cfg)):
        ids = torch.tensor([row.ids[: row.turns[0].start]])
        pixels = (
            policy.chat.processor.image_processor([p.image for p in row.pictures], return_tensors="pt")
            if row.pictures
            else {}
        )
        wanted = net.generate(
            input_ids=ids, attention_mask=torch.ones_like(ids), **pixels,
            mm_token_type_ids=(ids == net.config.image_token_id).long(),
            max_new_tokens=8, repetition_penalty=1.8, suppress_tokens=policy.chat.banned, do_sample=False,
        )  # fmt: skip
        assert row.ids == wanted[0].tolist()


def test_banned_ids_are_never_sampled_and_hold_no_probability(base):
    cfg = settings(base)
    policy = load.from_files(base, cfg)
    boost = torch.zeros(policy.chat.vocab).index_fill(0, policy.banned, 50)
    policy.head.register_forward_hook(lambda _, __, logits: logits + boost)
    episodes = play(policy, cfg)
    rows = rows_of(episodes)
    assert not {i for row in rows for i in row.ids[row.turns[0].start :]} & set(policy.chat.banned)
    assert ForwardPass(policy, rows, Sampling()).log_softmax(slice(None))[:, policy.banned].exp().max() == 0
    assert score.score_rollouts(policy, None, episodes, cfg) < 1e-3 and all(t.entropy > 0 for t in turns_of(rows))


def test_layers_checkpoint_when_memory_asks_and_that_changes_neither_samples_nor_gradients(base, monkeypatch):
    cfg, seen = settings(base, freeze_vision=False, dtype="float32"), []
    for gpu, free, runs in [(False, 0, 1), (True, 0, 2), (True, 2**40, 1)]:
        with monkeypatch.context() as patch:
            patch.setattr(parallel, "GPU", gpu)
            policy = load.trainable(base, cfg)
        monkeypatch.setattr(parallel, "free_memory", lambda free=free: free)
        rows, passes = rows_of(play(policy, cfg)), []
        policy.net.get_decoder().layers[0].self_attn.register_forward_hook(lambda *_, passes=passes: passes.append(1))
        ForwardPass(policy, rows, Sampling()).logprobs().sum().backward()
        assert len(passes) == runs and rows_of(play(policy, cfg)) == rows
        seen.append((rows, [param.grad for param in policy.trainable().values()]))
    for rows, gradients in seen[1:]:
        assert rows == seen[0][0]
        torch.testing.assert_close(gradients, seen[0][1])
