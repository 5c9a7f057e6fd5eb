"""Computing in 16 bits without drowning the method in rounding.

PPO clips a whole reply's probability ratio at 10%, and a temperature of 0.2 magnifies every error in a logit five
times. In bf16, rounding alone then fills the clip. So the decoder's matmuls take fp16, which is as fast and has three
more bits, and the residual stream and the likeliest logits stay in fp32. docs/performance.md has the measurements.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

import parallel
from config import Config
from envs import UserError

TOO_LARGE_FOR_FP16 = ("gemma2", "gemma3", "gemma3_text", "glm4")  # the families that vLLM refuses to run in it
EXACT_LOGITS = 16  # at a low temperature, this many ids hold all but a trace of the probability
LOSS_SCALE = 2.0**16  # an fp16 loss is multiplied by this before backward, or small gradients would round to zero
NUDGE = 1e-7  # a hundredth of one optimiser step at the paper's rate


def compute_dtype(cfg: Config, model_type: str = "") -> torch.dtype:
    """The type of the decoder's matmuls, in the trainer and in the sampler."""
    if cfg.dtype != "auto":
        return getattr(torch, cfg.dtype)
    if parallel.GPU:  # the other algorithms work token by token at temperature 1, and gain more from bf16's range
        return torch.float16 if cfg.algo == "ppo" and model_type not in TOO_LARGE_FOR_FP16 else torch.bfloat16
    return torch.float32


def wide(dtype: torch.dtype) -> torch.dtype:
    """A type of the same size that cannot overflow. It serves the vision tower and the warm start."""
    return torch.bfloat16 if dtype == torch.float16 else dtype


def refine(logits: Tensor, hidden: Tensor, head: nn.Linear) -> Tensor:
    """Compute each token's largest logits again in fp32. The whole head in fp32 would slow a 7B pass by a third."""
    top = logits.topk(EXACT_LOGITS, sorted=False).indices  # [tokens, 16]
    exact = torch.einsum("...w,...kw->...k", hidden.float(), head.weight[top].float())  # [tokens, 16]
    if head.bias is not None:
        exact = exact + head.bias[top]
    return logits.scatter(-1, top, exact)


def check_range(logprobs: Iterable[float], dtype: torch.dtype) -> None:
    """Stop if a forward pass has overflowed, since nothing that follows from it would mean anything."""
    if dtype == torch.float16 and not all(map(math.isfinite, logprobs)):
        raise UserError("this model's activations overflow float16; use --dtype bfloat16 or --dtype float32")


@contextlib.contextmanager
def nudged(params: Iterable[Tensor]) -> Iterator[None]:
    """Move weights at random, by too little to matter, and afterwards put them back exactly."""
    tensors = [parallel.local(param.detach()) for param in params]
    originals = [tensor.clone() for tensor in tensors]
    generator = torch.Generator(parallel.DEVICE).manual_seed(0)
    for tensor in tensors:
        tensor.add_(torch.empty_like(tensor).normal_(std=NUDGE, generator=generator))
    yield
    for tensor, original in zip(tensors, originals, strict=True):
        tensor.copy_(original)


def low_rank(delta: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """The LoRA factors B [out, rank] and A [rank, in] whose product is about the closest to a dense delta [out, in]."""
    torch.manual_seed(0)  # the method is randomised, and all ranks must serve the same teacher
    u, singular, v = torch.svd_lowrank(delta.float(), q=min(rank, *delta.shape), niter=4)
    root, missing = singular.sqrt(), rank - len(singular)  # a narrow layer has fewer directions than the rank
    b, a = nn.functional.pad(u * root, (0, missing)), nn.functional.pad(v * root, (0, missing)).T
    return b.contiguous(), a.contiguous()
