"""A policy: a transformers model that turns rows into hidden states, and those into logits.

In 16 bits, rounding could drown the method. PPO clips a whole reply's probability ratio at 10%,
and a temperature of 0.2 magnifies every error in a logit five times, so in bf16 rounding alone
fills the clip. The decoder's matmuls therefore take fp16, which is as fast and has three more
bits. The residual stream and the largest logits stay in fp32. See docs/gpu.md.
"""

import functools
import inspect
import itertools
import json
import math
from collections.abc import Iterable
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
from gtr_turbo.weights import Checkpoint, Tensors, canonical

transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()
BACKWARD_BYTES = 8 * 2**30  # of a GPU are left free for the logits and their gradients
VLLM_BYTES = 10 * 2**30  # by default, vLLM gets this much beyond its weights, mostly for its KV cache
VLLM_EXTRA = 0.05  # the fraction of a GPU's memory that vLLM uses beyond --vllm-memory
TOO_LARGE_FOR_FP16 = ("gemma2", "gemma3", "gemma3_text", "glm4")  # vLLM refuses these in it
EXACT_LOGITS = 16  # at a low temperature, this many ids hold all but a trace of the probability
Factors = dict[str, tuple[Tensor, Tensor]]  # an adapter: by layer, A [rank, in] and B [out, rank]


def compute_dtype(cfg: Config, model_type: str = "") -> torch.dtype:
    """The type of the decoder's matmuls, in the trainer and in the sampler."""
    if cfg.dtype != "auto":
        return getattr(torch, cfg.dtype)
    if not parallel.GPU:
        return torch.float32
    # The other algorithms work token by token at temperature 1, and gain more from bf16's range.
    fp16 = cfg.has_critic and model_type not in TOO_LARGE_FOR_FP16
    return torch.float16 if fp16 else torch.bfloat16


def wide(dtype: torch.dtype) -> torch.dtype:
    """A type of the same size that cannot overflow, for the vision tower and the warm start."""
    return torch.bfloat16 if dtype == torch.float16 else dtype


def check_range(logprobs: Iterable[float], dtype: torch.dtype) -> None:
    if dtype == torch.float16 and not all(map(math.isfinite, logprobs)):
        raise UserError("this model's activations overflow float16; use --dtype bfloat16 or --dtype float32")


def decoder_linears(net: Any) -> dict[str, nn.Linear]:
    """The linear layers of the language model, by name. LoRA adapts these."""
    linears = {layer for layer in net.get_decoder().modules() if isinstance(layer, nn.Linear)}
    return {name: layer for name, layer in net.named_modules() if layer in linears}


class DeltaLinear(nn.Module):
    """A frozen linear layer plus a dense delta. Their sum in 16 bits would lose the delta."""

    delta: Tensor | None

    def __init__(self, base_layer: nn.Module) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.register_buffer("delta", None, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        out = self.base_layer(x)
        return out if self.delta is None else out + F.linear(x, self.delta)


class Policy:
    """A model with its tokenizer, as agent, teacher or reference. load.py makes one."""

    def __init__(self, net: Any, chat: Chat, base_files: Checkpoint, dtype: torch.dtype) -> None:
        self.net, self.chat, self.dtype = net, chat, dtype
        self.base_files, self.base = base_files, base_files.folder  # the whole model's
        self.body = net.base_model  # ids -> hidden states
        self.head = net.get_output_embeddings()  # hidden states -> logits
        self.lora: Any = getattr(net, "peft_config", {}).get("default")
        self.version = 0  # updates so far

        text = chat.config.get_text_config()
        self.softcap = getattr(text, "final_logit_softcapping", None)  # Gemma's
        self.scale = getattr(text, "logit_scale", None) or 1  # Cohere's
        self.scale /= getattr(text, "logits_scaling", 1)  # Granite's
        self.banned = torch.tensor(chat.banned, dtype=torch.long, device=DEVICE)
        accepted = inspect.signature(self.body.forward).parameters
        self.token_types = {"mm_token_type_ids", "token_type_ids"} & accepted.keys()

        self.shares_prefixes = False  # see score.py
        self.checkpointed: list[nn.Module] = []  # the layers with gradient checkpointing
        self.features: dict[Picture, list[Any]] = {}  # a frozen vision tower's, for one iteration
        self.batches_pictures = dtype == torch.float32  # in 16 bits, features would depend on the batch
        self.mrope = functools.lru_cache(maxsize=256)(self._mrope)
        # The residual stream starts in fp32, and so stays in it: layers only add to it.
        net.get_input_embeddings().register_forward_hook(lambda layer, ids, out: out.float())

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: param for name, param in self.net.named_parameters() if param.requires_grad}

    def vision(self) -> set[nn.Parameter]:
        """The weights that are not the language model's: the vision tower and its projection."""
        language = {*self.net.get_decoder().parameters(), *self.head.parameters()}
        return set(self.net.parameters()) - language

    @functools.cached_property
    def vision_is_frozen(self) -> bool:
        return not any(param.requires_grad for param in self.vision())

    @property
    def sharded(self) -> bool:
        return any(map(parallel.is_sharded, self.net.parameters()))

    # The forward pass

    def autocast(self, dtype: torch.dtype) -> torch.autocast:
        return torch.autocast(DEVICE.type, dtype, enabled=dtype != torch.float32)

    def hidden(self, ids: Tensor, positions: Tensor, pictures: list[Picture], **inputs: Any) -> Tensor:
        """Run the model up to its head: ids [rows, length] -> [rows, length, width]."""
        if self.checkpointed:
            self.choose_checkpoints(ids.numel(), inputs["tree"][0].numel() if "tree" in inputs else 0)
        if pictures:
            inputs["pixel_values"] = self.encode_pictures(pictures)
            inputs |= self.picture_masks(ids)
        # For this call, the body gets features in place of pixels, so a picture is encoded once.
        self.body.get_image_features = lambda pixel_values, *args, **options: pixel_values
        try:
            with self.autocast(self.dtype):
                out = self.body(input_ids=ids, position_ids=positions.to(DEVICE), **inputs)
        finally:
            del self.body.get_image_features
        return out.last_hidden_state

    def logits(self, hidden: Tensor) -> Tensor:
        """Run the head: [tokens, width] -> [tokens, vocab], in fp32."""
        with self.autocast(self.dtype):
            logits = self.head(hidden)[..., : self.chat.vocab].float()
        if self.dtype != torch.float32 and isinstance(self.head, nn.Linear):
            # Compute the largest again in fp32. All of them would slow a 7B pass by a third.
            top = logits.topk(EXACT_LOGITS, sorted=False).indices  # [tokens, 16]
            exact = torch.einsum("...w,...kw->...k", hidden.float(), self.head.weight[top].float())
            if self.head.bias is not None:
                exact = exact + self.head.bias[top]
            logits = logits.scatter(-1, top, exact)
        if self.scale != 1:
            logits = logits * self.scale
        return self.softcap * (logits / self.softcap).tanh() if self.softcap else logits

    def picture_masks(self, ids: Tensor) -> dict[str, Tensor]:
        return dict.fromkeys(self.token_types, (ids == self.chat.config.image_token_id).long())

    def encode_pictures(self, pictures: list[Picture]) -> SimpleNamespace:
        """Run the vision tower. The result has the form of the model's `get_image_features`."""
        if not self.chat.sees:
            raise UserError(f"the task shows pictures, but {self.base} reads only text")
        known = self.features if self.vision_is_frozen else {}
        encode = self.body.get_image_features

        # New pictures go through the tower in batches of one size, or else one by one.
        new = sorted(dict.fromkeys(p for p in pictures if p not in known), key=lambda p: p.image.size)
        for _, together in itertools.groupby(new, key=lambda p: p.image.size if self.batches_pictures else p):
            batch = list(together)
            made = self.chat.processor.image_processor([p.image for p in batch], return_tensors="pt")
            inputs = {k: made[k].to(DEVICE) for k in inspect.signature(encode).parameters if k in made}
            with self.autocast(wide(self.dtype)):  # Qwen2.5-VL's tower can overflow fp16
                out = encode(**inputs, return_dict=True)
            # A level of features is one tensor, or a list with a tensor for each picture.
            levels = [out.pooler_output, *out.get("deepstack_features", [])]
            split = [x.chunk(len(batch)) if isinstance(x, Tensor) else list(zip(x)) for x in levels]
            for i, picture in enumerate(batch):
                known[picture] = [level[i] for level in split]

        # Join each level again, in the order asked for, and in the residual stream's fp32.
        levels = [
            torch.cat(parts).float() if isinstance(parts[0], Tensor) else [x.float() for (x,) in parts]
            for parts in zip(*(known[picture] for picture in pictures), strict=True)
        ]
        return SimpleNamespace(pooler_output=levels[0], deepstack_features=levels[1:])

    def positions(self, rows: list[Row], length: int) -> Tensor:
        """Each token's position, run on to a length: [rows, length], or [3, rows, length] under
        Qwen's M-RoPE, where a picture's tokens have a time, a height and a width."""
        if not hasattr(self.body, "get_rope_index"):
            return torch.arange(length).expand(len(rows), -1)
        image, by_row = self.chat.config.image_token_id, []
        for row in rows:  # text after the last picture simply counts on, so most rows are alike
            end = len(row.ids) - row.ids[::-1].index(image) if row.pictures else 0
            in_picture = tuple(token == image for token in row.ids[:end])
            by_row.append(self.mrope(in_picture, tuple(p.image.size for p in row.pictures), length))
        return torch.stack(by_row, dim=1)

    def _mrope(self, in_picture: tuple[bool, ...], sizes: tuple, length: int) -> Tensor:
        types = torch.tensor([[*in_picture, *[0] * (length - len(in_picture))]], dtype=torch.long)
        grids = torch.tensor([self.chat.layout(size)["image_grid_thw"] for size in sizes])
        positions, _ = self.body.get_rope_index(types, mm_token_type_ids=types, image_grid_thw=grids)
        return positions[:, 0]  # [3, length]

    # Memory

    def choose_checkpoints(self, tokens: int, copies: int) -> None:
        """Let as many decoder layers keep their activations as memory allows. The rest recompute
        them in backward. `copies` counts the tokens that score.tree_attention lays out as rows."""
        text, keeping = self.chat.config.get_text_config(), []
        if torch.is_grad_enabled():
            inner = getattr(text, "intermediate_size", 4 * text.hidden_size)
            a_layer = tokens * (6 * inner + 24 * text.hidden_size) + copies * 4 * text.hidden_size
            gradients = 4 * sum(param.numel() for param in self.trainable().values())
            room = parallel.free_memory() - BACKWARD_BYTES - gradients
            fitting = int(room // (a_layer * self.dtype.itemsize)) - 2  # recomputing needs room too
            keeping = list(self.net.get_decoder().layers)[: max(0, fitting)]
        for layer in self.checkpointed:  # only in training mode, which also drops the KV cache
            layer.training = torch.is_grad_enabled() and layer not in keeping

    def vllm_memory(self, cfg: Config) -> float:
        """The fraction of the GPU that vLLM takes while it is awake."""
        needed = self.dtype.itemsize * sum(param.numel() for param in self.net.parameters()) + VLLM_BYTES
        return cfg.vllm_memory or min(0.6, needed / torch.cuda.mem_get_info()[1])

    def spare_memory(self, cfg: Config) -> int:
        """The bytes that a LoRA run may fill for good. The teacher's deltas, vLLM and 3 GiB stay free."""
        free = parallel.free_memory() - sum(x.base_layer.weight.nbytes for x in self.lora_layers().values())
        if not parallel.GPU:
            return free // 4
        return int(free - (self.vllm_memory(cfg) + VLLM_EXTRA) * torch.cuda.mem_get_info()[1]) - 3 * 2**30

    def offload(self) -> None:
        """Move the model to the host, to leave the GPU to vLLM. Shards are small, and stay."""
        self.net.to(DEVICE if self.sharded else "cpu")
        torch.cuda.empty_cache()

    # Weights

    def lora_layers(self) -> dict[str, Any]:
        return {name: layer for name, layer in self.net.named_modules() if hasattr(layer, "lora_A")}

    def delta_layers(self) -> dict[str, Any]:
        return {name: x for name, x in self.net.named_modules() if isinstance(x, DeltaLinear)}

    def factors(self) -> Factors:
        """Its adapter, whose scale is taken into B."""
        return {
            name: (x.lora_A.default.weight.detach(), x.scaling["default"] * x.lora_B.default.weight.detach())
            for name, x in self.lora_layers().items()
        }

    def deltas(self) -> dict[str, Tensor]:
        """What a teacher adds to its frozen weights, by layer."""
        return {name: x.delta for name, x in self.delta_layers().items() if x.delta is not None}

    def dense(self, repeat_tied: bool = False) -> Tensors:
        """Every weight but an adapter's, unsharded, under the plain model's names. A collective."""
        deltas = {f"{name}.base_layer.weight": delta for name, delta in self.deltas().items()}
        buffers = [(name, x) for name, x in self.net.named_buffers() if canonical(name) in self.base_files.names]
        for name, param in [*self.net.named_parameters(remove_duplicate=not repeat_tied), *buffers]:
            if ".lora_" not in name:
                tensor = parallel.full_tensor(param.detach())
                if name in deltas:
                    tensor = tensor.float() + deltas[name]
                yield name.replace(".base_layer", ""), tensor

    def as_stored(self, tensors: Tensors) -> Tensors:
        """Weights as the base's files hold them: under their names, and experts one by one."""
        for name, tensor in tensors:
            if canonical(name) in self.base_files.names:
                yield self.base_files.names[canonical(name)], tensor
            else:
                yield from revert_weight_conversion(self.net, {name: tensor}).items()

    def expert_indices(self, name: str) -> list[Tensor]:
        """For a weight that files store in parts, the flat indices of each part. Else none."""
        if canonical(name) in self.base_files.names:
            return []
        shape = self.net.get_parameter(name).shape
        indices = torch.arange(shape.numel(), device=DEVICE).view(shape)
        return [part.flatten() for _, part in self.as_stored([(name, indices)])]

    def save_adapter(self, folder: Path) -> None:
        factors = {
            "base_model.model." + name.replace(".default", ""): param.detach().cpu()
            for name, param in self.net.named_parameters()
            if ".lora_" in name
        }
        fingerprint = self.base_files.fingerprint
        weights.write(factors, folder / "adapter_model.safetensors", base=fingerprint)
        settings = self.lora.to_dict() | {"base_model_name_or_path": str(self.base.resolve())}
        (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2, default=sorted))

    def write(self, folder: Path | None) -> None:
        """Write the adapter if there is one, else the whole model. Only rank 0 has a folder."""
        if not self.lora:
            self.write_whole(folder)
        elif folder:
            self.save_adapter(folder)
            side = {name: path for name, path in self.chat.files.items() if name != "config.json"}
            weights.copy_files(side, folder)

    def write_whole(self, folder: Path | None) -> None:
        """Write a whole model. Deltas are added to the base's files, which are not rounded."""
        layers = self.lora_layers() | self.delta_layers()
        by_weight = {canonical(f"{name}.weight"): layer for name, layer in layers.items()}

        def delta(name: str, base: Tensor) -> Any:
            layer = by_weight.get(canonical(name))
            if hasattr(layer, "lora_A"):
                return layer.get_delta_weight("default").detach()  # type: ignore[union-attr]
            return 0 if layer is None or layer.delta is None else layer.delta

        if not layers:
            weights.write_shards(self.as_stored(self.dense()), folder)
            if folder:
                weights.copy_files(self.chat.files, folder)
                weights.mark_fp32(folder)
        elif folder:
            weights.write_sum(self.base_files, delta, by_weight, self.chat.files, folder)
