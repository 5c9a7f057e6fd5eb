"""Compute once what several rows begin with: the system prompt, the picture and the rules.

The turns of an episode, and the episodes of a GRPO group, share about four fifths of their tokens. In a causal model,
equal prefixes have equal hidden states. So the rows are laid over each other as a tree, and its nodes go through the
model as one sequence:

    rows   a b c d        nodes   a b c d e f        node of each token   0 1 2 3
           a b e f                                                        0 1 4 5

Only attention looks beyond a single token. For that step alone the nodes are copied out into rows again, so it needs
no mask, and costs what it would without sharing. Autograd adds up what the copies of a node contribute.
"""

from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from gtr_turbo.chat import Chat
from gtr_turbo.parallel import DEVICE
from gtr_turbo.records import Picture, Row

WORTHWHILE = 0.9  # sharing is used if it leaves at most this share of the tokens. The copying costs time too


def can_share(net: Any) -> bool:
    """Whether plain causal attention is all that a model's tokens know of each other.

    Not so with sliding windows, state-space or convolution layers, or attention in both directions within a picture.
    """
    text = net.config.get_text_config()
    unlisted = "sliding_attention" if getattr(text, "sliding_window", None) else "full_attention"
    kinds = set(getattr(text, "layer_types", None) or [unlisted])
    plain = kinds == {"full_attention"} and not getattr(text, "use_bidirectional_attention", False)
    return plain and net._supports_attention_backend and not net._is_stateful


class Tree:
    """Rows laid over each other. A node is a token with all that precedes it."""

    def __init__(self, rows: list[Row], chat: Chat) -> None:
        keys, self.starts = keys_of(rows, chat)  # [rows, length]
        self.order = sorted(range(len(rows)), key=lambda i: keys[i].tobytes())  # like prefixes become neighbours
        keys = keys[self.order]

        # A token is a new node once its row has parted from the row above. Otherwise it is the node above it.
        new = np.ones(keys.shape, dtype=bool)
        new[1:] = np.logical_or.accumulate(keys[1:] != keys[:-1], axis=1)
        new &= keys != 0  # padding makes no nodes. Whatever stands in for it, causal attention never sees it
        numbers = np.where(new, new.cumsum().reshape(new.shape) - 1, 0)
        self.node = np.maximum.accumulate(numbers, axis=0)[np.argsort(self.order)]  # [rows, length]

        # For each node, one token that it stands for.
        sorted_row, self.at = new.nonzero()  # [nodes]
        self.row = np.array(self.order)[sorted_row]  # [nodes]
        self.saves = len(self.row) <= WORTHWHILE * np.count_nonzero(keys)

    def pictures(self) -> list[Picture]:
        """Those that the nodes show, in their order."""
        places = zip(self.row.tolist(), self.at.tolist(), strict=True)
        return [self.starts[place] for place in places if place in self.starts]

    def inputs(self) -> dict[str, Any]:
        """What the model's forward must be given, for `attention` to get."""
        first = self.row * self.node.shape[1] + self.at
        indices = tuple(torch.from_numpy(index).to(DEVICE) for index in (self.node, first))
        # A mask of four axes is passed on as it is. This one fits nothing, so any other use of it fails loudly.
        return {"tree": indices, "attention_mask": torch.empty(0, 0, 0, 0, dtype=torch.bool, device=DEVICE)}


def keys_of(rows: list[Row], chat: Chat) -> tuple[np.ndarray, dict[tuple[int, int], Picture]]:
    """Number the tokens, [rows, length], so that equal numbers mean equal input. Padding is 0.

    All pictures have the same placeholder ids, so those get a number for each picture instead.
    Also returns the pictures, by the row and place at which each starts.
    """
    keys = np.zeros((len(rows), max(len(row.ids) for row in rows)), dtype=np.int64)
    numbers: dict[Picture, int] = {}
    starts, image = {}, chat.config.image_token_id if chat.sees else -1  # a config's attributes are slow to look up
    for i, row in enumerate(rows):
        keys[i, : len(row.ids)] = np.array(row.ids) + 1
        places = np.flatnonzero(keys[i] == image + 1) if row.pictures else np.array([])
        for picture in row.pictures:
            count = chat.layout(picture.image.size)["input_ids"].count(image)
            its_own, places = places[:count], places[count:]
            keys[i, its_own] = numbers.setdefault(picture, -1 - len(numbers))
            starts[i, int(its_own[0])] = picture
    return keys, starts


def attention(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, tree: Any = None, **options: Any
) -> tuple[Tensor, None]:
    """transformers' SDPA attention, which can also take a tree: [1, heads, nodes, size] -> [1, nodes, heads, size]."""
    if tree is None:
        return sdpa_attention_forward(module, query, key, value, *args, **options)
    node, first = tree

    def as_rows(by_node: Tensor) -> Tensor:
        """[1, heads, nodes, size] -> [rows, heads, length, size]"""
        if torch.is_autocast_enabled(DEVICE.type):  # SDPA would cast anyway, and now there is less to copy
            by_node = by_node.to(torch.get_autocast_dtype(DEVICE.type))
        return by_node[0].transpose(0, 1).index_select(0, node.flatten()).unflatten(0, node.shape).transpose(1, 2)

    options["attention_mask"] = None
    out, _ = sdpa_attention_forward(module, as_rows(query), as_rows(key), as_rows(value), **options)
    return out.flatten(0, 1).index_select(0, first)[None], None  # out is [rows, length, heads, size]


transformers.AttentionInterface.register("sdpa", attention)
