"""The scorer: the log-probs of replies under any policy, in micro-batches.

Logits are computed at reply positions only, a chunk at a time: 152,064 a token would fill a GPU.

Prefix sharing computes once what several rows begin with: the turns of an episode, and the episodes
of a GRPO group, have four fifths of their tokens in common. The rows are laid over each other as a
tree, whose nodes go through the model as one sequence:

    rows   a b c d        nodes   a b c d e f        node of each token   0 1 2 3
           a b e f                                                        0 1 4 5

Only attention looks beyond a single token. For that step the nodes are copied out into rows again,
and autograd adds up what the copies contribute. Where nearly all is shared, a mask is cheaper.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from gtr_turbo import parallel
from gtr_turbo.chat import Chat
from gtr_turbo.cli import progress, say
from gtr_turbo.config import Config
from gtr_turbo.parallel import DEVICE
from gtr_turbo.policy import Policy, check_range
from gtr_turbo.records import Episode, Picture, Row, mean, rows_of, turns_of

BANNED = -1e9  # a banned id's logit. It is finite, so that p log p is 0 and not NaN
CHUNK_LOGITS = 2**26
WORTHWHILE = 0.9  # prefixes are shared if that leaves at most this fraction of the tokens
# A larger gap to the sampler on one token is not rounding.
GAP_LIMIT = {torch.float32: 0.01, torch.float16: 1.0, torch.bfloat16: 3.0}


@dataclass(frozen=True)
class Sampling:
    """All that shapes the distribution of a token. The samplers and the scorer take the same one."""

    temperature: float = 1.0
    repetition_penalty: float = 1.0
    max_new_tokens: int = 1

    @staticmethod
    def of(cfg: Config) -> "Sampling":
        return Sampling(cfg.temperature, cfg.repetition_penalty, cfg.max_new_tokens)


def log_softmax(policy: Policy, hidden: Tensor, sampling: Sampling, seen: Tensor | None) -> Tensor:
    """Hidden states [tokens, width] -> log-probs [tokens, vocab], step by step as in vLLM.

    `seen` is [tokens, vocab], and marks the ids under the repetition penalty.
    """
    logits = policy.logits(hidden).index_fill(-1, policy.banned, BANNED)
    if logits.requires_grad and logits.is_cpu:
        # At a low temperature many gradients are denormal, which slows a CPU's matmul 40 times.
        logits.register_hook(lambda grad: nn.functional.hardshrink(grad, 1e-30))
    if seen is not None:
        penalty = sampling.repetition_penalty
        lowered = torch.where(logits > 0, logits / penalty, logits * penalty)
        logits = torch.where(seen, lowered, logits)
    return (logits / (sampling.temperature or 1.0)).log_softmax(-1)


def reverse_kl(agent: Tensor, teacher: Tensor) -> Tensor:
    """sum_v p_agent (log p_agent - log p_teacher), from log-probs [tokens, vocab]."""
    return (agent.exp() * (agent - teacher)).sum(-1)


def top_kl(agent: Tensor, teacher: Tensor, k: int) -> Tensor:
    """The reverse KL over the agent's k likeliest ids, with both sides renormalised."""
    agent, ids = agent.topk(min(k, agent.shape[-1]), sorted=False)
    return reverse_kl(agent.log_softmax(-1), teacher.gather(-1, ids).log_softmax(-1))


def floats(values: Iterable[float]) -> Tensor:
    return torch.tensor(list(values), dtype=torch.float32, device=DEVICE)


def first_seen(rows: list[Row], vocab: int) -> Tensor:
    """[rows, vocab]: where each id first occurs in each row."""
    first = np.full((len(rows), vocab), np.iinfo(np.int32).max, dtype=np.int32)
    for i, row in enumerate(rows):
        ids, at = np.unique(row.ids, return_index=True)
        first[i, ids] = at
    return torch.from_numpy(first).to(DEVICE)


def in_chunks(compute: Callable[[slice], Tensor], tokens: int, vocab: int) -> Tensor:
    """Call compute(part) on slices of the tokens whose logits fit in memory, and join the results.

    Where there are several, backward computes each slice's logits again.
    """
    size = max(1, CHUNK_LOGITS // vocab)
    parts = [slice(start, start + size) for start in range(0, max(1, tokens), size)]
    if len(parts) > 1 and torch.is_grad_enabled():
        return torch.cat([checkpoint(compute, part, use_reentrant=False) for part in parts])
    return torch.cat([compute(part) for part in parts])


# Prefix sharing


class Tree:
    """Rows laid over each other. A node is a token with all that precedes it."""

    def __init__(self, rows: list[Row], chat: Chat) -> None:
        keys, self.starts = token_keys(rows, chat)  # [rows, length]
        self.order = sorted(range(len(rows)), key=lambda i: keys[i].tobytes())  # by prefix
        keys = keys[self.order]

        # A token is a new node once its row has parted from the row above. Else it is that row's.
        new = np.ones(keys.shape, dtype=bool)
        new[1:] = np.logical_or.accumulate(keys[1:] != keys[:-1], axis=1)
        new &= keys != 0  # padding makes no nodes: causal attention never sees it
        numbers = np.where(new, new.cumsum().reshape(new.shape) - 1, 0)
        self.node = np.maximum.accumulate(numbers, axis=0)[np.argsort(self.order)]  # [rows, length]

        # For each node, one token that it stands for.
        sorted_row, self.at = new.nonzero()  # [nodes]
        self.row = np.array(self.order)[sorted_row]  # [nodes]
        self.saves = len(self.row) <= WORTHWHILE * np.count_nonzero(keys)

    def ancestors(self) -> np.ndarray:
        """[nodes, nodes]: whether a node attends to another, which is in its row and not later."""
        in_its_row = self.node[self.row][:, self.at] == np.arange(len(self.row))
        return in_its_row & (self.at <= self.at[:, None])


def token_keys(rows: list[Row], chat: Chat) -> tuple[np.ndarray, dict[tuple[int, int], Picture]]:
    """Number the tokens, [rows, length], so that equal numbers mean equal input. Padding is 0.

    All pictures have the same placeholder ids, so those get a number for each picture instead.
    Also returns the pictures, by the row and place at which each starts.
    """
    keys = np.zeros((len(rows), max(len(row.ids) for row in rows)), dtype=np.int64)
    numbers: dict[Picture, int] = {}
    starts, image = {}, chat.config.image_token_id if chat.sees else -1
    for i, row in enumerate(rows):
        keys[i, : len(row.ids)] = np.array(row.ids) + 1
        places = np.flatnonzero(keys[i] == image + 1) if row.pictures else np.array([])
        for picture in row.pictures:
            count = chat.layout(picture.image.size)["input_ids"].count(image)
            its_own, places = places[:count], places[count:]
            keys[i, its_own] = numbers.setdefault(picture, -1 - len(numbers))
            starts[i, int(its_own[0])] = picture
    return keys, starts


def tree_attention(module: nn.Module, *inputs: Any, tree: Any = None, **options: Any) -> tuple:
    """SDPA, which can also take a tree: [1, heads, nodes, size] -> [1, nodes, heads, size]."""
    if tree is None:
        return sdpa_attention_forward(module, *inputs, **options)
    node, first = tree  # [rows, length] and [nodes]

    def as_rows(by_node: Tensor) -> Tensor:
        """[1, heads, nodes, size] -> [rows, heads, length, size]"""
        if torch.is_autocast_enabled(DEVICE.type):  # SDPA would cast anyway; now less is copied
            by_node = by_node.to(torch.get_autocast_dtype(DEVICE.type))
        by_token = by_node[0].transpose(0, 1).index_select(0, node.flatten())
        return by_token.unflatten(0, node.shape).transpose(1, 2)

    query, key, value = map(as_rows, inputs[:3])
    out, _ = sdpa_attention_forward(module, query, key, value, **options | {"attention_mask": None})
    return out.flatten(0, 1).index_select(0, first)[None], None  # out: [rows, length, heads, size]


def has_plain_attention(net: Any) -> bool:
    """Whether all layers are causal attention: no sliding window, recurrence or convolution."""
    text = net.config.get_text_config()
    unlisted = "sliding_attention" if getattr(text, "sliding_window", None) else "full_attention"
    kinds = set(getattr(text, "layer_types", None) or [unlisted])
    plain = kinds == {"full_attention"} and not getattr(text, "use_bidirectional_attention", False)
    return plain and net._supports_attention_backend and not net._is_stateful


def use_tree_attention(net: Any) -> None:
    """Give this one model's decoder `tree_attention`."""
    transformers.AttentionInterface.register("tree", tree_attention)
    transformers.AttentionMaskInterface.register("tree", sdpa_mask)
    net.get_decoder().set_attn_implementation("tree")


# The forward pass


def forward(policy: Policy, rows: list[Row], ids: Tensor) -> tuple[Tensor, Tensor]:
    """Run a policy over rows, whose padded ids are [rows, length], sharing prefixes if that pays.

    Returns hidden states [states, width], and each token's index into them, [rows, length].
    """
    positions = policy.positions(rows, ids.shape[1])
    if not (policy.shares_prefixes and (tree := Tree(rows, policy.chat)).saves):
        pictures = [picture for row in rows for picture in row.pictures]
        hidden = policy.hidden(ids, positions, pictures, use_cache=False)  # [rows, length, width]
        return hidden.flatten(0, 1), torch.arange(ids.numel(), device=DEVICE).view_as(ids)

    places = zip(tree.row.tolist(), tree.at.tolist(), strict=True)
    pictures = [tree.starts[place] for place in places if place in tree.starts]
    node = torch.from_numpy(tree.node).to(DEVICE)  # [rows, length]
    first = torch.from_numpy(tree.row * ids.shape[1] + tree.at).to(DEVICE)  # [nodes]
    # A mask of four axes is passed on as it is. This one fits nothing, so any use of it fails.
    mask = torch.empty(0, 0, 0, 0, dtype=torch.bool, device=DEVICE)
    inputs = {"tree": (node, first), "attention_mask": mask}
    if len(first) ** 2 < node.numel() * ids.shape[1] / 2:  # fewer pairs than in the rows
        inputs = {"attention_mask": torch.from_numpy(tree.ancestors()).to(DEVICE)[None, None]}
    ids = ids[None, tree.row, tree.at]  # [1, nodes]
    positions = positions[..., tree.row, tree.at].unsqueeze(-2)
    return policy.hidden(ids, positions, pictures, use_cache=False, **inputs)[0], node


class ForwardPass:
    """One forward pass of a policy over some rows, and what can be read from it.

    `tokens` in a shape counts the reply tokens of all the rows, laid end to end.
    """

    def __init__(self, policy: Policy, rows: list[Row], sampling: Sampling) -> None:
        self.policy, self.sampling, self.turns = policy, sampling, turns_of(rows)

        # Where each reply token is.
        spans = [(i, t.start, t.tokens, *t.thought) for i, r in enumerate(rows) for t in r.turns]
        row, start, count, thought_start, thought_end = torch.tensor(spans, device=DEVICE).T
        self.first = count.cumsum(0) - count  # [turns]: each turn's first token
        self.turn = torch.repeat_interleave(count)  # [tokens]: each token's turn
        offset = torch.arange(len(self.turn), device=DEVICE) - self.first[self.turn]
        self.row = row[self.turn]  # [tokens]: its row
        self.at = start[self.turn] + offset  # [tokens]: its place in that row
        self.in_thought = (thought_start[self.turn] <= offset) & (offset < thought_end[self.turn])

        # The pass. Padding is on the right, where causal attention never sees it.
        length = max(len(row.ids) for row in rows)
        padded = np.array([row.ids + [policy.chat.stop] * (length - len(row.ids)) for row in rows])
        ids = torch.from_numpy(padded).to(DEVICE)  # [rows, length]
        self.ids = ids[self.row, self.at]  # [tokens]
        hidden, index = forward(policy, rows, ids)
        predicting = index[self.row, self.at - 1]  # [tokens]: the state before each token
        self.hidden = hidden.index_select(0, predicting)  # [tokens, width]
        penalised = sampling.repetition_penalty != 1
        self.first_seen = first_seen(rows, policy.chat.vocab) if penalised else None

    def logprobs(self) -> Tensor:
        """[tokens]: the log-prob of each reply token, under this policy."""
        return self.reduce(self.pick)

    def old_logprobs(self) -> Tensor:
        """[tokens]: the same under the agent that played, as `score_rollouts` stored them."""
        return floats(logprob for turn in self.turns for logprob in turn.logprobs)

    def against(self, other: "ForwardPass", divergence: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """[tokens]: divergence(our log-probs, the other's), each of which is [part, vocab]."""
        return self.reduce(lambda log_probs, part: divergence(log_probs, other.log_softmax(part)))

    def by_turn(self, per_token: Tensor) -> Tensor:
        """Sum over each turn's tokens: [tokens] -> [turns]."""
        return per_token.new_zeros(len(self.turns)).index_add(0, self.turn, per_token)

    def mean_by_turn(self, per_token: Tensor, counted: Tensor) -> Tensor:
        """Average over each turn's `counted` tokens, or 0 if it has none: [tokens] -> [turns]."""
        total = self.by_turn(torch.where(counted, per_token, 0))
        return total / self.by_turn(counted.long()).clamp(min=1)

    def split(self, per_token: Tensor) -> list[list[float]]:
        """Cut [tokens] into a list for each turn."""
        lengths = [turn.tokens for turn in self.turns]
        return [part.tolist() for part in per_token.cpu().split(lengths)]

    def log_softmax(self, part: slice) -> Tensor:
        """[part, vocab]: the whole distribution at a slice of the tokens."""
        first = self.first_seen
        seen = None if first is None else first[self.row[part]] < self.at[part, None]
        return log_softmax(self.policy, self.hidden[part], self.sampling, seen)

    def reduce(self, summary: Callable[[Tensor, slice], Tensor]) -> Tensor:
        """Reduce each token's distribution by summary(log_probs, part), a slice at a time."""
        tokens, vocab = len(self.ids), self.policy.chat.vocab
        return in_chunks(lambda part: summary(self.log_softmax(part), part), tokens, vocab)

    def pick(self, log_probs: Tensor, part: slice) -> Tensor:
        """[part, vocab] -> [part]: the log-probs of the tokens that were sampled."""
        return log_probs.gather(-1, self.ids[part, None])[:, 0]

    @torch.no_grad()
    def store_as_old(self) -> None:
        """Write this pass's log-probs and entropy on its turns."""

        def with_entropy(log_probs: Tensor, part: slice) -> Tensor:
            return torch.stack([self.pick(log_probs, part), -(log_probs.exp() * log_probs).sum(-1)], 1)

        logprobs, entropies = self.reduce(with_entropy).T  # each [tokens]
        for turn, own, entropy in zip(self.turns, self.split(logprobs), self.split(entropies), strict=True):
            turn.logprobs, turn.entropy = own, mean(entropy)


def micro_batches(rows: list[Row], budget: int, policy: Policy | None = None) -> list[tuple[list[Row], float]]:
    """This rank's micro-batches of at most `budget` tokens, each with a factor for its loss.

    The ranks' gradients are averaged, so a factor of WORLD makes their sum. All ranks must run as
    many passes, so one that has no rows left repeats another's, with a factor of zero.
    """
    if rows and policy and policy.shares_prefixes and (tree := Tree(rows, policy.chat)).saves:
        rows, shard = [rows[i] for i in tree.order], parallel.contiguous_shard  # by prefix
    else:  # rows of similar length need little padding
        rows, shard = sorted(rows, key=lambda row: -len(row.ids)), parallel.shard

    batches = []
    while rows:
        fit = rows_that_fit(rows, budget) * parallel.WORLD  # over all ranks
        passes = math.ceil(len(rows) / fit)
        size = math.ceil(len(rows) / passes / parallel.WORLD) * parallel.WORLD  # even sizes
        mine = list(shard(rows[:size]))
        batches.append((mine, float(parallel.WORLD)) if mine else (rows[:1], 0.0))
        rows = rows[size:]
    return batches


def rows_that_fit(rows: list[Row], budget: int) -> int:
    """How many of the first rows each rank can take, if all are padded to the longest."""
    count = max(1, budget // len(rows[0].ids))
    while count > 1 and count * max(len(row.ids) for row in rows[: count * parallel.WORLD]) > budget:
        count -= 1
    return count


def all_gather_fields(rows: list[Row], batches: list[tuple[list[Row], float]], names: list[str]) -> None:
    """Copy the fields that each rank has written on its micro-batches' turns to all ranks."""
    if parallel.WORLD == 1 or not names:
        return
    turns = turns_of(rows)
    number = {id(turn): i for i, turn in enumerate(turns)}
    mine = turns_of(row for batch, factor in batches if factor for row in batch)
    written = [(number[id(turn)], {name: getattr(turn, name) for name in names}) for turn in mine]
    for i, fields in parallel.all_gather(written):
        vars(turns[i]).update(fields)


@torch.no_grad()
def score_rollouts(agent: Policy, value_head: nn.Module | None, episodes: list[Episode], cfg: Config) -> float:
    """Run the agent over its episodes, and write old log-probs, entropy and value on each turn.

    The sampler has log-probs too, but in 16 bits their noise over a reply can exceed PPO's clip.
    They serve only as a check: this returns their `logprob_gap`.
    """
    rows = rows_of(episodes)
    if value_head:  # GAE also needs the value of the observation at which an episode was truncated
        rows += [episode.last for episode in episodes if episode.last]
    batches = micro_batches(rows, cfg.token_budget, agent)
    for batch, _ in progress("score", batches):
        scored = ForwardPass(agent, batch, Sampling.of(cfg))
        scored.store_as_old()
        if value_head:
            values = value_head(scored.hidden[scored.first].float())  # [turns]
            for turn, value in zip(scored.turns, values.tolist(), strict=True):
                turn.value = value
    all_gather_fields(rows, batches, ["logprobs", "entropy", "value"])
    check_range((logprob for turn in turns_of(rows) for logprob in turn.logprobs), agent.dtype)
    return logprob_gap(episodes)


def logprob_gap(episodes: list[Episode]) -> float:
    """The largest gap between the trainer's and the sampler's log-prob, on any token that has both."""
    turns = [turn for turn in turns_of(rows_of(episodes)) if turn.logprobs]
    return max((abs(a - b) for t in turns for a, b in zip(t.logprobs, t.sampled, strict=True)), default=0.0)


def warn_if_off_policy(gap: float, agent: Policy) -> None:
    if gap > GAP_LIMIT[agent.dtype]:
        say(f"warning: log-probs differ from the sampler's by up to {gap:.3g}; did --model play these rollouts?")


def cross_entropy(policy: Policy, rows: list[Row], budget: int) -> Iterator[Tensor]:
    """This rank's parts of the mean cross-entropy of reply tokens, a micro-batch at a time."""
    tokens = sum(turn.tokens for turn in turns_of(rows))
    for batch, factor in micro_batches(rows, budget, policy):
        yield -factor * ForwardPass(policy, batch, Sampling()).logprobs().sum() / tokens
