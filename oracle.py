"""When a model loads, compare our way through it with its own forward pass, and refuse it if they differ.

The scorer takes short cuts: it runs body and head apart, hands in the features of pictures and its own positions, and
shares prefixes. A model that does something more in its forward would give wrong log-probs, and no other sign of it.
"""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from PIL import Image
from torch import Tensor

from cli import say
from envs import Observation, UserError
from episodes import Row
from parallel import DEVICE
from precision import wide

if TYPE_CHECKING:
    from model import Policy

REPLIES = ["Red, then blue.", "Blue.", "It is dark on the left.", "I cannot tell."]
KNOWN: dict[tuple, bool] = {}  # the kinds of model that have passed in this process, and whether they share prefixes


def probes(policy: "Policy") -> Iterator[list[Row]]:
    """Rows with a common prompt: one of text, and one with a picture if the model can see."""
    picture = Image.linear_gradient("L").rotate(90).resize((168, 56))
    for pictures in [[], [picture]] if policy.chat.sees else [[]]:
        rows = [policy.chat.ask("", Observation("Tell me in a few words what you see.", pictures)) for _ in REPLIES]
        for row, reply in zip(rows, REPLIES, strict=True):
            row.reply(policy.chat.answer(reply)[:4])
        yield rows


def own_logits(policy: "Policy", row: Row) -> Tensor:
    """[reply tokens, vocab], by the model's processor and forward, as any user of transformers would get them."""
    chat, inputs = policy.chat, {"input_ids": torch.tensor([row.ids])}
    if row.pictures:
        text = chat.backend.decode(chat.collapsed(row.prompt(row.turns[0])), skip_special_tokens=False)
        images = [[picture.image for picture in row.pictures]]
        made = chat.processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt")
        inputs |= {name: x for name, x in made.items() if x.shape != made["input_ids"].shape}  # all about pictures
        inputs |= dict.fromkeys(policy.token_types, (inputs["input_ids"] == chat.config.image_token_id).long())
    with policy.unpatched(), policy.autocast(wide(policy.dtype)):
        logits = policy.net(**{name: x.to(DEVICE) for name, x in inputs.items()}, use_cache=False).logits
    return logits[0, row.turns[0].start - 1 : -1, : chat.vocab].float()


def difference(policy: "Policy", rows: list[Row], own: Tensor) -> float:
    """How far our logits for the last row are from the model's own, as a share of their spread."""
    from score import Sampling, Scores  # it imports model.py, which imports this

    ours = policy.logits(Scores(policy, rows, Sampling()).hidden[-len(own) :])
    ours, own = (logits - logits.mean(-1, keepdim=True) for logits in (ours, own))
    return ((ours - own).norm() / own.norm().clamp(min=1e-12)).item()


@contextlib.contextmanager
def refusing(policy: "Policy") -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UserError(f"{type(policy.net).__name__}, in {policy.base}, is not supported: {cause}") from None


@torch.no_grad()
def compare(policy: "Policy") -> None:
    """Refuse a model that flat rows get wrong. One that only shared prefixes get wrong goes without them."""
    kind = (type(policy.net), policy.chat.config.to_json_string(), policy.dtype, policy.shares_prefixes)
    limit = 1e-3 if policy.dtype == torch.float32 else 0.2
    with refusing(policy):
        for rows in [] if kind in KNOWN else probes(policy):
            own = own_logits(policy, rows[-1])
            if policy.shares_prefixes:
                with contextlib.suppress(RuntimeError, TypeError, ValueError, IndexError):
                    if difference(policy, rows, own) <= limit:
                        continue
                policy.shares_prefixes = False
            if (off := difference(policy, rows, own)) > limit:  # NaN is left to precision.check_range, which advises
                raise ValueError(f"our logits differ from those of its own forward pass, by {off:.1%} of their spread")
    if kind not in KNOWN and kind[-1] and not policy.shares_prefixes:
        say("this model cannot share prefixes, so its rows are computed one by one")
    policy.shares_prefixes = KNOWN.setdefault(kind, policy.shares_prefixes)
    policy.features.clear()
