"""Ranks, collectives and sharding, and the frame that every stage runs in.

Every rank holds all of an iteration's episodes, and does its shard of each heavy step.
So statistics need no collective, and no collective depends on what a rank happened to sample.
"""

import contextlib
import datetime
import functools
import gc
import json
import math
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist

from envs import UserError
from gtr_turbo import cli, folders
from gtr_turbo.cli import RANK, fail, say

T = TypeVar("T")
WORLD = int(os.environ.get("WORLD_SIZE", 1))
DEVICE = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")
GPU = DEVICE.type == "cuda"
STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)  # Ctrl-C, and what a cluster's scheduler sends


def shard(items: Sequence[T]) -> Sequence[T]:
    """This rank's part of what all ranks hold."""
    return items[RANK::WORLD]


def contiguous_shard(items: Sequence[T]) -> Sequence[T]:
    """The same, but as a run of neighbours."""
    return items[len(items) * RANK // WORLD : len(items) * (RANK + 1) // WORLD]


def all_gather(mine: list[T]) -> list[T]:
    """Join the lists of all ranks, in the order of ranks. Every rank gets the result."""
    if WORLD == 1:
        return mine
    parts: list[Any] = [None] * WORLD
    dist.all_gather_object(parts, mine)
    return [item for part in parts for item in part]


def all_reduce(tensor: torch.Tensor) -> torch.Tensor:
    """Sum a tensor over ranks, in place."""
    if WORLD > 1:
        dist.all_reduce(tensor)
    return tensor


def broadcast(tensor: torch.Tensor, source: int) -> None:
    """Fill a tensor, in place, with one rank's."""
    if WORLD > 1:
        dist.broadcast(tensor, source)


def any_rank(mine: bool) -> bool:
    """Whether something holds on any rank."""
    return all_reduce(torch.tensor([float(mine)], device=DEVICE)).item() > 0


def barrier() -> None:
    any_rank(False)


@contextlib.contextmanager
def atomic(folder: str | Path, new: bool = False) -> Iterator[Path | None]:
    """`folders.atomic` on rank 0. The other ranks get None, and wait for it."""
    if RANK > 0:
        yield None
    else:
        with folders.atomic(Path(folder).resolve(), new) as scratch:
            yield scratch
    barrier()


def is_sharded(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def full_tensor(tensor: Any) -> torch.Tensor:
    """Gather a tensor from its shards, if it has any. All ranks must then call this."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def local(tensor: Any) -> torch.Tensor:
    """The part of a tensor that this rank holds."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def placed_like(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Move a tensor to the device of another, and make it whole or sharded as that one is."""
    return to_dtensor(tensor.to(like.device)) if is_sharded(like) else full_tensor(tensor).to(like.device)


def to_dtensor(tensor: torch.Tensor) -> torch.Tensor:
    """Cut a tensor into shards over the ranks, if it is not in shards already."""
    if WORLD == 1 or is_sharded(tensor):
        return tensor
    from torch.distributed.tensor import Shard, distribute_tensor

    return distribute_tensor(tensor, mesh(), [Shard(0)], src_data_rank=None)


@functools.cache
def mesh() -> Any:
    return dist.device_mesh.init_device_mesh(DEVICE.type, (WORLD,))


def fsdp(layers: Iterable[torch.nn.Module], dtype: torch.dtype) -> None:
    """Shard decoder layers with FSDP2. The vision tower stays whole, so that a rank without pictures can skip it."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, share_comm_ctx

    precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    sharded = [fully_shard(layer, mesh=mesh(), mp_policy=precision, reshard_after_forward=True) for layer in layers]
    share_comm_ctx(sharded)  # or each layer would keep its whole fp32 gradient until backward ends


def param_groups(params: Iterable[torch.Tensor]) -> list[dict[str, Any]]:
    """Parameter groups that keep sharded and whole tensors apart, as a fused optimiser needs."""
    params = list(params)
    kinds = [[p for p in params if is_sharded(p) == sharded] for sharded in (False, True)]
    return [{"params": kind} for kind in kinds if kind]


def step(optimiser: torch.optim.Optimizer, clip: float, dtype: torch.dtype, loss: float = 0, scale: float = 1) -> float:
    """Average the gradient over ranks in `dtype`, undo the loss's scale, clip it and apply it. Returns its norm.

    If the norm or the loss is not finite, the step is skipped, and the number returned is not finite either.
    """
    params = [p for group in optimiser.param_groups for p in group["params"]]
    grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in params]
    shards = [local(g) for g in grads if is_sharded(g)]  # FSDP2 has averaged these already
    copies = [g for g in grads if not is_sharded(g)]  # every rank has its own of these
    if WORLD > 1:
        flat = all_reduce(torch.cat([g.flatten().to(dtype) for g in copies]))
        for grad, total in zip(copies, flat.split([g.numel() for g in copies]), strict=True):
            grad.copy_(total.view_as(grad)).div_(WORLD)

    square = torch.nn.utils.get_total_norm(copies).square()
    if shards:
        square += all_reduce(torch.nn.utils.get_total_norm(shards).square())
    norm = square.sqrt() / scale

    if norm.isfinite() and math.isfinite(loss):  # every rank sees the same two numbers, so all skip together
        torch._foreach_mul_(shards + copies, (clip / (norm + 1e-6)).clamp(max=1) / scale)
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        optimiser.step()
    optimiser.zero_grad()
    return norm.item() if math.isfinite(loss) else math.nan


def free_memory() -> int:
    """The bytes that this rank could still allocate on its device."""
    if not GPU:
        return psutil.virtual_memory().available // WORLD
    return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()


class StopRequest:
    """Notes Ctrl-C, SIGTERM and SIGUSR1, so that a run can stop at a safe point. A second Ctrl-C stops it at once."""

    asked = False  # on this rank

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for number in STOPS:
                earlier_handler = signal.signal(number, self.note)
                stack.callback(signal.signal, number, earlier_handler)
            yield

    def note(self, number: int, frame: object) -> None:
        if self.asked and number == signal.SIGINT:
            raise KeyboardInterrupt
        if not self.asked and RANK == 0:  # print is not safe in a signal's handler
            os.write(2, b"\nsaving and stopping after the stage in hand\n")
        self.asked = True


def interrupt(number: int, frame: object) -> None:
    if number == signal.SIGTERM and WORLD > 1:
        raise KeyboardInterrupt(" by SIGTERM, as when another rank has died; torchrun then names it below")
    raise KeyboardInterrupt


def explained(stage: str, main: Callable[[dict[str, Any]], dict[str, Any]], again: str) -> dict[str, Any]:
    """Run a stage, and turn what a user can act on into one message."""
    try:
        if not GPU and stage != "merge" and cli.has_gpu():  # a run would quietly train nano on the CPU
            advice = "install a driver and a torch that match, or set CUDA_VISIBLE_DEVICES=-1"
            raise UserError(f"this machine has a GPU that torch {torch.__version__} cannot use; {advice}")
        return main(cli.flags(stage))
    except (UserError, OSError) as error:
        fail(f"error: {error}")
    except torch.OutOfMemoryError:
        fail("error: out of GPU memory. Lower --token-budget; if vLLM was awake, lower --vllm-memory.")
    except RuntimeError as error:
        if not (isinstance(error, dist.DistError) or "gloo" in str(error)):
            raise
        fail(f"error: rank {RANK} lost contact with another rank, which has stopped or died.{again}")


def launch(stage: str, main: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    """Run a stage as a command: join the ranks, and print its summary as the last line."""
    gc.freeze()  # what the imports made never dies, and scanning it takes seconds at exit alone
    for stop in STOPS:
        signal.signal(stop, interrupt)
    stdout = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever libraries print is progress
    if GPU:
        torch.cuda.set_device(DEVICE)
        torch.backends.cuda.enable_cudnn_sdp(False)  # importing vLLM does this, so the warm start would differ from RL
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False  # sum in fp32
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    if WORLD > 1:
        dist.init_process_group("cpu:gloo,cuda:nccl" if GPU else "gloo", timeout=datetime.timedelta(minutes=60))
    saves = stage in ("train", "sft") and "--preflight" not in sys.argv
    again = " Run the same command to resume from the last save." if saves else ""
    try:
        summary = explained(stage, main, again)
    except KeyboardInterrupt as cause:
        say(f"stopped{cause}.{again}")
        sys.exit(130)
    if RANK == 0:
        print(json.dumps(summary), file=stdout, flush=True)
    if dist.is_initialized():  # a vLLM engine takes the group down with it
        dist.destroy_process_group()
