"""A run's teacher: the merge of its checkpoints so far, its warm start, or a model from outside."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

import merge
import model
import parallel
from chat import check_teacher
from config import Config
from model import Policy
from parallel import DEVICE
from sampler import SPARE
from weights import Checkpoint


class Teacher:
    """A frozen policy that guides the agent and, if it is a merge, the history of checkpoints that it is made from."""

    def __init__(self, agent: Policy, checkpoints: list[Path], cfg: Config) -> None:
        """The agent must still have its base's weights. `checkpoints` are those of the iterations already finished."""
        self.outside = cfg.outside_teacher
        self.sees_anew = not agent.vision_is_frozen  # whether the merge changes the vision tower too
        self.success: float | None = None  # in evaluation, if it has played since it last changed
        self.history: merge.Stored | merge.Running | None = None
        if self.outside:
            check_teacher(cfg, agent.chat)
        self.policy = model.load_teacher(cfg.teacher, cfg, "cpu") if self.outside else model.twin(agent, cfg)
        if cfg.teacher == "merged" and agent.lora:
            self.history = merge.Stored(cfg, [Checkpoint(path) for path in checkpoints], room_for_sums(agent, cfg))
        elif cfg.teacher == "merged":
            self.history = merge.Running(cfg, agent.trainable().items())

    def absorb(self, agent: Policy, saved: Path) -> None:
        """Add the agent to the merge, if this teacher is one."""
        if self.history:
            self.history.add(agent.trainable().items(), saved)
            self.success = None

    @contextlib.contextmanager
    def at_work(self) -> Iterator[Policy]:
        """Bring the merge up to date, and lend the teacher to the block. One from outside then returns to the host."""
        if self.sees_anew:
            self.policy.features.clear()
        self.policy.net.to(DEVICE)
        with contextlib.ExitStack() as stack:
            if self.history:
                stack.enter_context(self.history.worn_by(self.policy.net, self.policy.dtype))
            yield self.policy
        if self.outside:
            self.policy.net.to("cpu")

    def state(self) -> dict[str, Tensor]:
        return {f"merge.{name}": sums for name, sums in self.history.state().items()} if self.history else {}


def room_for_sums(agent: Policy, cfg: Config) -> int:
    """The bytes that a LoRA run's merge may keep between iterations, beside the teacher's deltas and vLLM."""
    deltas = sum(layer.weight.nbytes for name, layer in model.decoder_linears(agent.net).items() if "lora_" not in name)
    room = (1 - cfg.vllm_memory) * (parallel.free_memory() - deltas - model.BACKWARD_BYTES)
    if parallel.GPU:  # vLLM must still find room to wake, or the agent would go to the host for every rollout
        room = min(room, parallel.free_memory() - (cfg.vllm_memory + SPARE) * torch.cuda.mem_get_info()[1])
    return int(room)
