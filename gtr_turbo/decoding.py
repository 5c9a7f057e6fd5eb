"""Sampling a batch of replies with transformers, token by token.

A row that continues a conversation brings the KV cache of its earlier turns, its "past". So a batch
has three blocks of columns, of which the first two are padded on the left:

    [ what was read before ][ the rest of the prompt ][ the reply ]
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from gtr_turbo.parallel import DEVICE
from gtr_turbo.policy import Policy, check_range
from gtr_turbo.records import Picture, Row
from gtr_turbo.score import Sampling, first_seen, log_softmax

Reply = tuple[list[int], list[float]]  # sampled ids, and their log-probs
Past = list[Tensor]  # a row's keys and values of each layer by turns, each [heads, tokens, size]


class Reserved(DynamicLayer):
    """A layer's KV cache, allocated once. transformers' own copies all of it at every token."""

    def __init__(self, columns: int) -> None:
        super().__init__()
        self.columns, self.filled = columns, 0
        self.room: list[Tensor] = []  # for keys and for values, each [rows, heads, columns, size]

    def update(self, keys: Tensor, values: Tensor, *args: Any, **options: Any) -> tuple[Tensor, Tensor]:
        if not self.room:
            self.lazy_initialization(keys, values)
            self.room = [x.new_empty(*x.shape[:2], self.columns, x.shape[3]) for x in (keys, values)]
        start, self.filled = self.filled, self.filled + keys.shape[2]
        for room, new in zip(self.room, (keys, values), strict=True):
            room[:, :, start : self.filled] = new
        self.keys, self.values = (room[:, :, : self.filled] for room in self.room)
        return self.keys, self.values

    def reorder_cache(self, rows: Tensor) -> None:
        keys, values = self.keys[rows], self.values[rows]
        self.room, self.filled = [], 0
        self.update(keys, values)


def left_padded(pasts: list[Past], k: int, length: int) -> Tensor:
    """Stack the k-th tensor of each past, [heads, tokens, size], as [rows, heads, length, size]."""
    like = next(past[k] for past in pasts if past)
    stacked = like.new_zeros(len(pasts), like.shape[0], length, like.shape[2])
    for row, past in zip(stacked, pasts, strict=True):
        if past:
            row[:, length - past[k].shape[1] :] = past[k]
    return stacked


class Batch:
    """Prompts that are being answered: where their tokens stand, and their KV cache."""

    def __init__(self, policy: Policy, prompts: list[Row], pasts: list[Past], limit: int) -> None:
        """A prompt's past may be empty. `limit` is the most tokens in a reply."""
        self.policy, self.prompts, self.pasts = policy, prompts, pasts
        self.known = [past[0].shape[1] if past else 0 for past in pasts]
        known = torch.tensor(self.known)[:, None]  # [rows, 1]
        whole = torch.tensor([len(row.ids) for row in prompts])[:, None]
        self.widths = before, new = max(self.known), int((whole - known).max())

        # Each column's place in its row, [rows, columns], and whether it is more than padding.
        places = torch.cat([known + torch.arange(-before, 0), whole + torch.arange(-new, limit)], 1)
        real = torch.cat([places[:, :before] >= 0, places[:, before:] >= known], dim=1)
        self.real, self.padded = real.to(DEVICE), not real.all()
        positions = policy.positions(prompts, int(whole.max()) + limit)
        index = places.clamp(min=0).expand(*positions.shape[:-1], -1)
        self.positions = positions.gather(-1, index).to(DEVICE)

        self.cache = DynamicCache(config=policy.net.config)
        layers, columns = self.cache.layers, real.shape[1]
        self.cache.layers = [Reserved(columns) if type(x) is DynamicLayer else x for x in layers]
        self.live = torch.arange(len(prompts), device=DEVICE)  # the rows that the cache holds
        self.end = before  # the first column that is still to be read

    def read(self, ids: Tensor, pictures: list[Picture]) -> Tensor:
        """Read the live rows' next columns. Returns the last one's hidden state, [live, width]."""
        start, self.end = self.end, self.end + ids.shape[1]
        mask = self.real[self.live, : self.end] if self.padded else None
        positions = self.positions[..., self.live, start : self.end]
        so_far = {"past_key_values": self.cache, "attention_mask": mask, "use_cache": True}
        return self.policy.hidden(ids, positions, pictures, **so_far)[:, -1]

    def read_prompts(self) -> Tensor:
        """Returns [rows, width]. Equal prompts are read once, and then their cache is copied."""
        first_of: dict[tuple, int] = {}
        keys = [(self.known[i], *row.ids, *row.pictures) for i, row in enumerate(self.prompts)]
        firsts = [first_of.setdefault(key, i) for i, key in enumerate(keys)]
        everyone, (before, new) = self.live, self.widths
        self.live, source = torch.tensor(firsts, device=DEVICE).unique(return_inverse=True)

        ids, pictures, pasts = [], [], []
        for i in self.live.tolist():
            row, known = self.prompts[i], self.known[i]
            ids.append([self.policy.chat.stop] * (new - len(row.ids) + known) + row.ids[known:])
            pictures += row.pictures[row.turns[-1].pictures if known else 0 :]
            pasts.append(self.pasts[i])
        for n, layer in enumerate(self.cache.layers if before else []):
            layer.update(left_padded(pasts, 2 * n, before), left_padded(pasts, 2 * n + 1, before))

        hidden = self.read(torch.tensor(ids, device=DEVICE), pictures)[source]
        if len(self.live) < len(everyone):
            self.cache.reorder_cache(source)
        self.live = everyone
        return hidden

    def keep_only(self, places: Tensor) -> None:
        self.cache.reorder_cache(places)
        self.live = self.live[places]

    def past_of(self, place: int) -> Past:
        """A copy of the cache of the row at a place in it, without its padding."""
        columns = self.real[self.live[place], : self.end].nonzero()[:, 0]
        tensors = [x for layer in self.cache.layers for x in (layer.keys, layer.values)]
        return [x[place].index_select(1, columns) for x in tensors]


@torch.no_grad()
def decode(batch: Batch, seeds: list[int], sampling: Sampling, keeping: list[bool]) -> list[tuple[Reply, Past]]:
    """Sample a reply to each prompt. Each row has its own seed, so the others do not affect it.

    A row that `keeping` marks also gets its past, which has read all but the reply's last token.
    """
    policy, count, limit = batch.policy, len(seeds), sampling.max_new_tokens
    uniform = np.stack([np.random.default_rng(seed).random(limit) for seed in seeds])
    draws = torch.from_numpy(1 - uniform).to(DEVICE)  # [rows, limit]
    penalised = sampling.repetition_penalty != 1
    seen = first_seen(batch.prompts, policy.chat.vocab) < 2**30 if penalised else None
    stops = torch.tensor(policy.chat.stops, device=DEVICE)

    tokens = torch.zeros(count, limit, dtype=torch.long, device=DEVICE)
    logprobs = torch.zeros(count, limit, device=DEVICE)
    done = torch.zeros(count, dtype=torch.bool, device=DEVICE)  # of the live rows
    ends: dict[int, tuple[int, Past]] = {}  # a finished row's length and past

    hidden = batch.read_prompts()
    for step in range(limit):
        live = batch.live
        logp = log_softmax(policy, hidden, sampling, None if seen is None else seen[live])
        ids = drawn(logp, draws[live, step]) if sampling.temperature else logp.argmax(-1)  # [live]
        tokens[live, step], logprobs[live, step] = ids, logp.gather(-1, ids[:, None])[:, 0]
        if seen is not None:
            seen[live, ids] = True

        ending = ~done if step == limit - 1 else torch.isin(ids, stops) & ~done
        for place, row in zip(ending.nonzero()[:, 0].tolist(), live[ending].tolist(), strict=True):
            ends[row] = step + 1, batch.past_of(place) if keeping[row] else []
        done |= ending
        if len(ends) == count:
            break
        if int(done.sum()) > len(live) // 8:  # dropping rows copies the cache, so wait for a few
            batch.keep_only(places := (~done).nonzero()[:, 0])
            ids, done = ids[places], done[places]
        hidden = batch.read(ids[:, None], [])

    check_range([logprobs.sum().item()], policy.dtype)
    replies, sampled = tokens.tolist(), logprobs.tolist()
    return [((replies[i][:n], sampled[i][:n]), past) for i, (n, past) in sorted(ends.items())]


def drawn(logp: Tensor, draws: Tensor) -> Tensor:
    """The first id whose cumulative probability reaches each draw: [rows, vocab] -> [rows]."""
    cumulative = logp.exp().cumsum(-1, dtype=torch.float64)
    ids = torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:])
    return ids[:, 0].clamp(max=logp.shape[1] - 1)
