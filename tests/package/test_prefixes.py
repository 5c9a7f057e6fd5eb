"""Shared prefixes, against flat rows as the oracle."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
from helpers import nudge, rows_that_share, settings
from hypothesis import given
from hypothesis import strategies as st

from gtr_turbo import load, nano, parallel, score
from gtr_turbo.records import Row, Turn
from gtr_turbo.score import ForwardPass, Sampling

pytestmark = pytest.mark.quick


def logprobs_and_gradient(policy, rows):
    policy.features.clear()
    logprobs = ForwardPass(policy, rows, Sampling(0.7, 1.2)).logprobs()
    loss = (torch.linspace(-1, 1, len(logprobs), device=logprobs.device) * logprobs).mean()
    return logprobs, torch.autograd.grad(loss, list(policy.trainable().values()))


@pytest.mark.parametrize(
    ("which", "changes", "checkpointing"),
    [
        ("base", {"freeze_vision": False}, False),  # M-RoPE, and gradients through the vision tower
        ("base", {"freeze_vision": False}, True),
        ("base", {"lora_rank": 4}, True),
        ("text_model", {"lora_rank": 0}, False),
    ],
)
def test_log_probs_and_gradients_equal_those_of_flat_rows(request, monkeypatch, which, changes, checkpointing):
    folder = request.getfixturevalue(which)
    with monkeypatch.context() as patch:
        patch.setattr(parallel, "GPU", checkpointing)
        policy = nudge(load.trainable(folder, settings(folder, dtype="float32", **changes)))
    monkeypatch.setattr(parallel, "free_memory", lambda: 0)
    rows, tokens = rows_that_share(policy.chat, policy.chat.sees), []
    policy.net.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: tokens.append(inputs[0].numel()))
    shared = logprobs_and_gradient(policy, rows)
    policy.shares_prefixes = False
    torch.testing.assert_close(shared, logprobs_and_gradient(policy, rows), atol=1e-5, rtol=1e-5)
    assert tokens[0] < sum(len(row.ids) for row in rows) / 2 < tokens[1]


def test_rows_that_share_nearly_all_take_a_mask_and_equal_flat_rows(base, monkeypatch):
    policy = nudge(load.trainable(base, settings(base, freeze_vision=False)))
    rows = [row for row in rows_that_share(policy.chat) if row.pictures[0].image.getpixel((0, 0)) == (0, 0, 255)]
    rows += [Row(row.ids[:-2], row.pictures, [Turn(len(row.ids) - 4, len(row.ids) - 2)]) for row in rows]
    monkeypatch.setattr(score.Tree, "ancestors", spy := mock.create_autospec(f := score.Tree.ancestors, side_effect=f))
    shared = logprobs_and_gradient(policy, rows)
    policy.shares_prefixes = False
    torch.testing.assert_close(shared, logprobs_and_gradient(policy, rows), atol=1e-5, rtol=1e-5)
    assert spy.call_count == 1


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=5), min_size=1, max_size=8))
def test_there_is_one_node_for_each_distinct_prefix(lists):
    tree = score.Tree([Row(ids) for ids in lists], SimpleNamespace(sees=False))
    stands_for = [lists[row][: at + 1] for row, at in zip(tree.row, tree.at, strict=True)]
    assert sorted(map(tuple, stands_for)) == sorted({tuple(ids[: i + 1]) for ids in lists for i in range(len(ids))})
    for row, ids in enumerate(lists):
        assert [stands_for[node] for node in tree.node[row, : len(ids)]] == [ids[: i + 1] for i in range(len(ids))]
    assert tree.ancestors().tolist() == [[one[: len(other)] == other for other in stands_for] for one in stands_for]


def test_micro_batches_keep_the_turns_of_an_episode_together_and_within_the_budget(base):
    policy = load.from_files(base, settings(base))
    rows = rows_that_share(policy.chat)
    budget = 5 * max(len(row.ids) for row in rows)
    batches = [batch for batch, _ in score.micro_batches(rows, budget, policy)]
    assert sorted(id(row) for batch in batches for row in batch) == sorted(map(id, rows))
    assert all(len(batch) * max(len(row.ids) for row in batch) <= budget for batch in batches)
    assert sum(len({row.pictures[0] for row in batch}) for batch in batches) <= 3 + len(batches) - 1


@pytest.mark.parametrize(
    ("family", "extra", "shares"),
    [
        ("Qwen3", {}, True),
        ("Mistral", {"sliding_window": None}, True),
        ("Mistral", {"sliding_window": 4}, False),
        ("Gemma3Text", {}, False),
        ("Lfm2", {"layer_types": ["conv", "full_attention", "conv"]}, False),
        ("Mamba", {}, False),
    ],
)
def test_a_model_whose_layers_cannot_share_keeps_flat_rows(family, extra, shares):
    shapes = getattr(transformers, f"{family}Config")(**nano.TEXT, **extra)
    with torch.device("meta"):
        assert score.has_plain_attention(transformers.AutoModelForCausalLM.from_config(shapes)) == shares


def test_other_models_in_the_process_keep_transformers_own_attention(base):
    assert load.frozen(base, settings(base)).shares_prefixes
    attention = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS["sdpa"]
    assert attention is transformers.integrations.sdpa_attention.sdpa_attention_forward
