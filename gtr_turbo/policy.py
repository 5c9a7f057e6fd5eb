"""A policy: a transformers model that turns rows into hidden states, and those into logits. load.py makes one.

In 16 bits, rounding could drown the method. PPO clips a whole reply's probability ratio at 10%, and a temperature of
0.2 magnifies every error in a logit five times, so in bf16 rounding alone fills the clip. The decoder's matmuls
therefore take fp16, which is as fast and has three more bits, and the residual stream and the likeliest logits stay in
fp32. docs/performance.md has the measurements.
"""

import contextlib
import functools
import inspect
import itertools
import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from envs import UserError
from gtr_turbo import parallel, weights
from gtr_turbo.chat import Chat
from gtr_turbo.config import Config
from gtr_turbo.parallel import DEVICE
from gtr_turbo.records import Picture, Row
from gtr_turbo.weights import Checkpoint, Tensors

transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()
BACKWARD_BYTES = 8 * 2**30  # of a GPU are left free for the logits and their gradients
VLLM_EXTRA = 0.05  # the fraction of a GPU's memory that vLLM uses beyond --vllm-memory
TOO_LARGE_FOR_FP16 = ("gemma2", "gemma3", "gemma3_text", "glm4")  # the families that vLLM refuses to run in it
EXACT_LOGITS = 16  # at a low temperature, this many ids hold all but a trace of the probability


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


def decoder_linears(net: Any) -> dict[str, nn.Linear]:
    """The linear layers of the language model, by name. LoRA adapts these."""
    inside = set(net.get_decoder().modules())
    return {name: layer for name, layer in net.named_modules() if layer in inside and isinstance(layer, nn.Linear)}


class DeltaLinear(nn.Module):
    """A frozen linear layer plus a dense delta, kept apart because rounding their sum to 16 bits loses the delta."""

    delta: Tensor | None

    def __init__(self, base_layer: nn.Module) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.register_buffer("delta", None, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.base_layer(x) if self.delta is None else self.base_layer(x) + F.linear(x, self.delta)


class Policy:
    """A model with its tokenizer, as agent, teacher or reference. `hidden` and `logits` are its forward pass."""

    def __init__(self, net: Any, chat: Chat, base: Path, dtype: torch.dtype) -> None:
        self.net, self.chat, self.base, self.dtype = net, chat, base, dtype  # `base` is the whole model's folder
        self.body, self.head = net.base_model, net.get_output_embeddings()  # ids -> hidden states -> logits
        self.lora: Any = getattr(net, "peft_config", {}).get("default")
        text = chat.config.get_text_config()
        self.softcap = getattr(text, "final_logit_softcapping", None)  # Gemma's
        self.scale = getattr(text, "logit_scale", None) or 1  # Cohere's
        self.scale /= getattr(text, "logits_scaling", 1)  # Granite's
        self.banned = torch.tensor(chat.banned, dtype=torch.long, device=DEVICE)
        self.shares_prefixes = False  # see prefixes.py
        self.checkpointed: list[nn.Module] = []  # the layers that can recompute their activations in backward
        self.version = 0  # updates so far
        self.features: dict[Picture, list[Any]] = {}  # a frozen vision tower's outputs, for one iteration
        self.rope_prefix = functools.lru_cache(maxsize=256)(self._rope_prefix)
        accepted = inspect.signature(self.body.forward).parameters
        self.token_types = [key for key in ("mm_token_type_ids", "token_type_ids") if key in accepted and chat.sees]
        # The body is handed its pictures' features in place of pixels, so that each picture is encoded once.
        self.body.get_image_features = lambda pixel_values, *args, **kwargs: pixel_values
        # The residual stream starts in fp32, and so stays in it: layers only add to it.
        net.get_input_embeddings().register_forward_hook(lambda layer, inputs, embeddings: embeddings.float())

    @contextlib.contextmanager
    def unpatched(self) -> Iterator[None]:
        """Let the model encode pictures by itself, for the block."""
        ours = vars(self.body).pop("get_image_features")
        try:
            yield
        finally:
            self.body.get_image_features = ours

    def autocast(self, dtype: torch.dtype | None = None) -> torch.autocast:
        return torch.autocast(DEVICE.type, dtype or self.dtype, enabled=self.dtype != torch.float32)

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: param for name, param in self.net.named_parameters() if param.requires_grad}

    def vision(self) -> list[nn.Parameter]:
        """The weights that are not the language model's: the vision tower and its projection."""
        language = {id(p) for part in (self.net.get_decoder(), self.head) for p in part.parameters()}
        return [p for p in self.net.parameters() if id(p) not in language]

    @functools.cached_property
    def vision_is_frozen(self) -> bool:
        return not any(p.requires_grad for p in self.vision())

    @property
    def sharded(self) -> bool:
        return any(map(parallel.is_sharded, self.net.parameters()))

    def encode_pictures(self, pictures: list[Picture]) -> SimpleNamespace:
        """Encode pictures with the vision tower, in the form that the model's forward takes. Each is encoded once."""
        if not self.chat.sees:
            raise UserError(f"the task shows pictures, but the model in {self.base} reads only text")
        known = self.features if self.vision_is_frozen else {}

        # New pictures go through the tower in batches of one size.
        new = sorted(dict.fromkeys(p for p in pictures if p not in known), key=lambda p: p.image.size)
        for _, same_size in itertools.groupby(new, key=lambda p: p.image.size):
            group = list(same_size)
            encode = type(self.body).get_image_features
            pixels = self.chat.processor.image_processor([p.image for p in group], return_tensors="pt")
            inputs = {k: v.to(DEVICE) for k, v in pixels.items() if k in inspect.signature(encode).parameters}
            with self.autocast(wide(self.dtype)):  # Qwen2.5-VL's tower can overflow fp16
                out = encode(self.body, **inputs, return_dict=True)
            levels = [out.pooler_output, *out.get("deepstack_features", [])]  # each one tensor, or one for each picture
            parts = [x.chunk(len(group)) if isinstance(x, Tensor) else [[one] for one in x] for x in levels]
            known.update(zip(group, map(list, zip(*parts, strict=True)), strict=True))

        # Put each level together again, in the order asked for. They join the residual stream, which is fp32.
        levels = list(zip(*(known[p] for p in pictures), strict=True))
        joined = [torch.cat(x).float() if isinstance(x[0], Tensor) else [one.float() for (one,) in x] for x in levels]
        return SimpleNamespace(pooler_output=joined[0], deepstack_features=joined[1:])

    def _rope_prefix(self, is_picture: tuple[bool, ...], sizes: tuple[tuple[int, int], ...]) -> Tensor:
        types = torch.tensor([is_picture], dtype=torch.long)
        grids = torch.tensor([self.chat.layout(size)["image_grid_thw"] for size in sizes])
        return self.body.get_rope_index(types, mm_token_type_ids=types, image_grid_thw=grids)[0][:, 0]

    def positions(self, rows: list[Row], length: int) -> Tensor:
        """The position of each token, run on to a length: [rows, length].

        Under Qwen's M-RoPE it is [3, rows, length], since a picture's tokens have a time, a height and a width.
        """
        if not hasattr(self.body, "get_rope_index"):
            return torch.arange(length).expand(len(rows), -1)
        layouts: dict[tuple, list[int]] = {}
        image = self.chat.config.image_token_id
        for i, row in enumerate(rows):  # text after the last picture simply counts on, so most rows share a layout
            end = len(row.ids) - row.ids[::-1].index(image) if row.pictures else 0
            key = (tuple(token == image for token in row.ids[:end]), tuple(p.image.size for p in row.pictures))
            layouts.setdefault(key, []).append(i)
        result = torch.arange(length).repeat(3, len(rows), 1)
        for key, members in layouts.items():
            if key[0]:
                prefix = self.rope_prefix(*key)
                rest = torch.arange(length - prefix.shape[1]) + prefix.max() + 1
                result[:, members] = torch.cat([prefix, rest.expand(3, -1)], dim=1)[:, None]
        return result

    def hidden(self, ids: Tensor, positions: Tensor, pictures: list[Picture], **inputs: Any) -> Tensor:
        """Run the model up to its head: ids [rows, length] -> last hidden states [rows, length, width]."""
        if self.checkpointed:
            self.choose_checkpoints(ids.numel(), inputs["tree"][0].numel() if "tree" in inputs else 0)
        if pictures:
            inputs["pixel_values"] = self.encode_pictures(pictures)
            inputs |= dict.fromkeys(self.token_types, (ids == self.chat.config.image_token_id).long())
        with self.autocast():
            return self.body(input_ids=ids, position_ids=positions.to(DEVICE), **inputs).last_hidden_state

    def choose_checkpoints(self, tokens: int, copies: int) -> None:
        """Let as many decoder layers keep their activations as memory allows. The rest recompute theirs in backward.

        `copies` counts the tokens that prefixes.attention lays out as rows.
        """
        text, keeping = self.chat.config.get_text_config(), []
        if torch.is_grad_enabled():
            inner = getattr(text, "intermediate_size", 4 * text.hidden_size)
            numbers = tokens * (6 * inner + 24 * text.hidden_size) + copies * 4 * text.hidden_size  # for one layer
            room = parallel.free_memory() - BACKWARD_BYTES - 4 * sum(p.numel() for p in self.trainable().values())
            fitting = int(room // (numbers * self.dtype.itemsize)) - 2  # recomputing one needs room too
            keeping = list(self.net.get_decoder().layers)[: max(0, fitting)]
        for layer in self.checkpointed:  # they checkpoint in training mode only, and there they drop the KV cache
            layer.training = torch.is_grad_enabled() and layer not in keeping

    def logits(self, hidden: Tensor) -> Tensor:
        """Run the head: [tokens, width] -> [tokens, vocab], in fp32."""
        with self.autocast():
            logits = self.head(hidden)[..., : self.chat.vocab].float()
        if self.dtype != torch.float32 and isinstance(self.head, nn.Linear):
            logits = refine(logits, hidden, self.head)
        if self.scale != 1:
            logits = logits * self.scale
        return self.softcap * (logits / self.softcap).tanh() if self.softcap else logits

    def delta_layers(self) -> dict[str, Any]:
        modules = self.net.named_modules()
        return {name: layer for name, layer in modules if isinstance(layer, DeltaLinear)}

    def deltas(self) -> dict[str, Tensor]:
        """What a teacher adds to its frozen weights, by layer."""
        layers = self.delta_layers().items()
        return {name: layer.delta for name, layer in layers if layer.delta is not None}

    def spare_memory(self, cfg: Config) -> int:
        """The bytes that a LoRA run may fill for good, beside the teacher's deltas and vLLM."""
        layers = decoder_linears(self.net).items()
        deltas = sum(layer.weight.nbytes for name, layer in layers if "lora_" not in name)
        free = parallel.free_memory()
        room = (1 - cfg.vllm_memory) * (free - deltas - BACKWARD_BYTES)
        if parallel.GPU:  # vLLM must find room to wake, or every rollout would offload the agent
            room = min(room, free - (cfg.vllm_memory + 2 * VLLM_EXTRA) * torch.cuda.mem_get_info()[1])
        return int(room)

    def dense(self, repeat_tied: bool = False) -> Tensors:
        """Yield every weight but an adapter's, under the plain model's names. If sharded, all ranks must call this."""
        deltas = {f"{name}.base_layer.weight": delta for name, delta in self.deltas().items()}
        for name, param in self.net.named_parameters(remove_duplicate=not repeat_tied):
            if ".lora_" in name:
                continue
            tensor = parallel.full_tensor(param.detach())
            named = {name.replace(".base_layer", ""): tensor.float() + deltas[name] if name in deltas else tensor}
            yield from (named if self.is_stored_whole(name) else revert_weight_conversion(self.net, named)).items()

    def is_stored_whole(self, name: str) -> bool:
        """Whether files hold a weight as the model does. They keep experts one by one, which the model stacks."""
        in_files = weights.canonical(name.replace(".base_layer", "")) in self.base_files.names
        return in_files or self.net.get_parameter(name) is self.head.weight

    def expert_indices(self, name: str) -> list[Tensor]:
        """For a weight that files store in parts, the flat indices of each part. For any other, none."""
        if self.is_stored_whole(name):
            return []
        shape = self.net.get_parameter(name).shape
        places = torch.arange(shape.numel(), device=DEVICE).view(shape)
        return [part.flatten() for part in revert_weight_conversion(self.net, {name: places}).values()]

    @property
    def adapts_vision(self) -> bool:
        """Whether its adapter has layers outside the language model, as ours never do."""
        tower = set(self.vision())
        return any(".lora_" in name and param in tower for name, param in self.net.named_parameters())

    def merge_adapter(self) -> None:
        """Add any adapter into the weights for good."""
        for name, layer in list(self.net.named_modules()):
            if hasattr(layer, "lora_A"):
                layer.merge()
                self.net.set_submodule(name, layer.base_layer)
        self.lora = None

    def save_adapter(self, folder: Path) -> None:
        names = {name: "base_model.model." + name.replace(".default", "") for name, _ in self.net.named_parameters()}
        factors = {names[name]: p.detach().cpu() for name, p in self.net.named_parameters() if ".lora_" in name}
        weights.write(factors, folder / "adapter_model.safetensors", base=self.base_files.fingerprint)
        settings = self.lora.to_dict() | {"base_model_name_or_path": str(self.base.resolve())}
        (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2, default=sorted))

    @functools.cached_property
    def base_files(self) -> Checkpoint:
        return Checkpoint(self.base)

    def write(self, folder: Path | None) -> None:
        """Write the adapter if there is one, else the whole model under the names that its base's files use."""
        if not self.lora:
            names = self.base_files.names
            weights.write_shards(((names.get(weights.canonical(n), n), tensor) for n, tensor in self.dense()), folder)
        if folder and self.lora:
            self.save_adapter(folder)
            weights.copy_files({name: path for name, path in self.chat.files.items() if name != "config.json"}, folder)
        elif folder:
            shifted = any(isinstance(layer, DeltaLinear) for layer in self.net.modules())
            exact = shifted or any(p.dtype == torch.float32 for p in self.net.parameters())
            weights.copy_side_files(self.chat.files, folder, "float32" if exact else "bfloat16")

    def save(self, folder: str | Path) -> None:
        with weights.atomic(folder) as scratch:
            self.write(scratch)

    def offload(self) -> None:
        """Move the model to the host, to leave the GPU to vLLM. Shards are small, and stay."""
        self.net.to(DEVICE if self.sharded else "cpu")
        if parallel.GPU:
            torch.cuda.empty_cache()

    @contextlib.contextmanager
    def offloaded(self) -> Iterator[None]:
        self.offload()
        yield
        self.net.to(DEVICE)
