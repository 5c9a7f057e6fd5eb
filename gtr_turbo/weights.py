"""Model folders on disk, read and written one tensor at a time, so that no model is held twice."""

import functools
import hashlib
import json
import math
import re
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from tokenizers import Tokenizer
from torch import Tensor

from envs import UserError
from envs.common.files import load_json
from gtr_turbo import folders, parallel
from gtr_turbo.cli import progress

Tensors = Iterable[tuple[str, Tensor]]
INDEX = "model.safetensors.index.json"
SHARD_BYTES = 2**30
FLOATS = ["F16", "BF16", "F32", "F64"]
MATRIX = re.compile(r"weight|_proj|_blocks")  # other tensors may hold integers unquantised
# What a model needs besides its weights. A processor keeps further tokenizers in subfolders.
NEEDED = """config.json generation_config.json *processor_config.json *tokenizer_config.json
tokenizer.json tokenizer.[0-9]*.json special_tokens_map.json added_tokens.json *vocab*.json
*vocab*.txt merges.txt tekken.json emoji.json *.model *.tiktoken chat_template.json
chat_template.jinja additional_chat_templates/*.jinja"""
SIDE_FILES = [place + pattern for place in ("", "*_tokenizer/") for pattern in NEEDED.split()]
# The settings of an adapter that may differ from PEFT's defaults.
PLAIN_LORA = """task_type auto_mapping peft_version base_model_name_or_path revision inference_mode
r lora_alpha use_rslora lora_dropout target_modules exclude_modules layers_to_transform
layers_pattern modules_to_save eva_config init_lora_weights ensure_weight_tying"""
PLAIN_INITS = (True, False, "gaussian", "orthogonal", "eva")


@functools.cache
def download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    wanted = ["*.safetensors", INDEX, "adapter_config.json", "*.py", *SIDE_FILES]
    nested = ["*/*.safetensors", "*/*.py"]
    try:
        return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns=nested))
    except Exception as error:
        cause = f"cannot be had from the hub: {first_line(error)}"
        raise UserError(f"the model {name} is not a folder, and {cause}") from None


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def locate(model: str | Path) -> Path:
    """The folder of a model, which is given as a folder or a hub name."""
    if Path(model).is_dir():
        return Path(model)
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(model)) or Path(model).parent.is_dir():
        raise UserError(f"the model folder {model} does not exist")
    return download(str(model))


def canonical(name: str) -> str:
    """A tensor's name without the wrappers that differ between files, models in memory and PEFT."""
    wrappers = ("base_model", "model", "language_model")
    return ".".join(part for part in name.split(".") if part not in wrappers)


class Checkpoint:
    """A folder of safetensors: a whole model, or a LoRA adapter."""

    def __init__(self, model: str | Path) -> None:
        self.folder = locate(model)
        self.lora: Any = None  # an adapter's settings
        self.files: dict[str, Path] = {}  # these three are by tensor
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}
        if (self.folder / "adapter_config.json").is_file():
            self.lora = load_json(self.folder / "adapter_config.json")
            self.read_header(self.folder / "adapter_model.safetensors")
        elif (self.folder / INDEX).is_file():
            for file in sorted(set(load_json(self.folder / INDEX)["weight_map"].values())):
                self.read_header(self.folder / file)
        else:
            self.read_header(self.folder / "model.safetensors")
        self.names = {canonical(name): name for name in self.files}

    def read_header(self, path: Path) -> None:
        if not path.is_file():
            raise UserError(f"{path} does not exist; weights must be safetensors, never pickled")
        try:
            with safe_open(path, "pt") as file:
                self.trained_on = (file.metadata() or {}).get("base")  # our adapters' fingerprint
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    self.files[name] = path
                    self.shapes[name] = tuple(file.get_slice(name).get_shape())
                    self.dtypes[name] = dtype = file.get_slice(name).get_dtype()
                    if MATRIX.search(name) and dtype not in FLOATS:
                        cause = f"the tensor {name} is {dtype}, to which no delta can be added"
                        raise UserError(f"{path} is quantised: {cause}; use its 16-bit version")
        except SafetensorError as error:
            raise UserError(f"{path} is cut off or damaged: {error}") from None

    def __getitem__(self, name: str) -> Tensor:
        """One tensor, memory-mapped for as long as it is in use."""
        with safe_open(self.files[name], "pt") as file:
            return file.get_tensor(name)

    def finite(self, name: str) -> Tensor:
        tensor = self[name]
        extremes = tensor.aminmax() if tensor.is_floating_point() and tensor.numel() else ()
        if not all(map(math.isfinite, extremes)):
            raise UserError(f"{self.files[name]}: the tensor {name} holds NaN or infinity")
        return tensor

    def from_pretrained(self, **options: Any) -> Any:
        """The whole model, as transformers opens it. It would fill a missing tensor at random."""
        from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

        sees = "vision_config" in load_json(self.folder / "config.json")
        loader: Any = AutoModelForImageTextToText if sees else AutoModelForCausalLM
        options |= {"output_loading_info": True, "ignore_mismatched_sizes": True}
        try:
            net, report = loader.from_pretrained(self.folder, use_safetensors=True, **options)
        except (ValueError, RuntimeError) as error:
            raise UserError(f"cannot open {self.folder}: {first_line(error)}") from None
        if wrong := {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}:
            fault = "is missing, or has another shape than config.json needs"
            raise UserError(f"{self.folder}: the tensor {min(wrong)} {fault}")
        return net

    @functools.cached_property
    def tied(self) -> dict[str, str]:
        """{head: embeddings} in canonical names, if the two are one tensor."""
        net = self.from_pretrained(device_map="meta", trust_remote_code=False)
        pairs = net.get_expanded_tied_weights_keys().items()
        return {canonical(head): canonical(embeddings) for head, embeddings in pairs}

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of the first values of every tensor, which tells one base model from another."""
        digest = hashlib.sha256()
        for key in sorted(self.names):
            digest.update(self[self.names[key]].flatten()[:16].float().numpy().tobytes())
        return digest.hexdigest()[:16]

    @functools.cached_property
    def vocabulary(self) -> dict[str, int]:
        """Its tokenizer's ids by token. Empty if it brings none."""
        path = self.folder / "tokenizer.json"
        return Tokenizer.from_file(str(path)).get_vocab() if path.is_file() else {}

    def base(self) -> "Checkpoint":
        """The whole model: this one, or the one that this adapter was trained on."""
        if self.lora is None:
            return self
        named = self.lora.get("base_model_name_or_path")
        if not self.trained_on:
            return Checkpoint(named or f"named in {self.folder}/adapter_config.json")
        for base in map(Checkpoint, folders.bases(self.folder)):
            if base.fingerprint == self.trained_on:
                return base
        raise UserError(f"the adapter {self.folder} needs its base, which is no longer at {named}")

    def check_against(self, base: "Checkpoint") -> None:
        """Refuse a checkpoint that does not belong to the base, from the files' headers."""
        if self.lora is not None:
            self.check_adapter(base)
        elif base.names.keys() - self.names.keys():  # a tied or an unused tensor may be left out
            self.from_pretrained(device_map="meta", trust_remote_code=False)

        for key, name in self.names.items():
            tensor = f"{self.files[name]}: the tensor {name}"
            weight = re.sub(r"\.lora_[AB]\.", ".", key)
            target = base.names.get(weight) or base.names.get(base.tied.get(weight, ""))
            if target is None:
                raise UserError(f"{tensor} has no counterpart in the base {base.folder}")
            shape = base.shapes[target]
            if weight != key:
                if len(self.factors(weight)) != 2:
                    raise UserError(f"{tensor} is not half of a pair of LoRA factors")
                rank = self.lora["r"]
                shape = (rank, shape[-1]) if ".lora_A." in name else (shape[0], rank)
            if self.shapes[name] != shape:
                raise UserError(f"{tensor} has shape {self.shapes[name]}, and not {shape}")

    def check_adapter(self, base: "Checkpoint") -> None:
        """Refuse an adapter of another base, and one that is more than base + scale x B A."""
        adapter, lora = f"the adapter {self.folder}", self.lora
        if not self.trained_on:  # it is not one of ours
            import peft

            defaults = peft.LoraConfig().to_dict()
            changed = {key for key in defaults if lora.get(key) and lora[key] != defaults[key]}
            odd = sorted(changed - set(PLAIN_LORA.split()))
            if lora.get("init_lora_weights", True) not in PLAIN_INITS:
                odd.append("init_lora_weights")  # such as PiSSA's, which changes the base
            if odd:
                raise UserError(f"{adapter} has {odd[0]} {lora[odd[0]]!r}, but only plain LoRA works")

        named = Path(lora.get("base_model_name_or_path") or "")
        is_local = (named / "config.json").is_file()
        trained_on = self.trained_on or (is_local and Checkpoint(named).fingerprint)
        if trained_on and trained_on != base.fingerprint:
            raise UserError(f"{adapter} was trained on {named}, not on the base {base.folder}")

    def factors(self, weight: str) -> list[str]:
        """The names of a weight's LoRA factors, A and B, as far as this adapter has them."""
        keys = [f"{canonical(weight).removesuffix('weight')}lora_{x}.weight" for x in "AB"]
        return [self.names[key] for key in keys if key in self.names]

    def delta(self, name: str, base: Tensor) -> Tensor:
        """This checkpoint minus the base for one tensor, in fp32."""
        key = canonical(name)
        if self.lora is None and key not in self.names:
            key = self.tied.get(key, key)
        if key in self.names:  # an adapter stores whole tensors too, for its modules_to_save
            return self.finite(self.names[key]).to(base.device, torch.float32) - base
        if not self.factors(key):
            return torch.zeros_like(base, dtype=torch.float32)
        a, b = (self.finite(factor).to(base.device, torch.float32) for factor in self.factors(key))
        rank = math.sqrt(self.lora["r"]) if self.lora.get("use_rslora") else self.lora["r"]
        return (self.lora["lora_alpha"] / rank * b) @ a


def verified(model: str | Path) -> tuple[Checkpoint, Checkpoint]:
    """A model's files and its base's (the same, but for an adapter), if they fit and are finite."""
    files = Checkpoint(model)
    base = files.base()
    files.check_against(base)
    for checkpoint in {files, base}:
        for name in checkpoint.files:
            checkpoint.finite(name)
    return files, base


def write(tensors: dict[str, Tensor], path: Path, **metadata: str) -> None:
    try:
        path.touch()
        mode = path.stat().st_mode  # the umask's. safetensors would let only the owner read it
        save_file(tensors, path, {"format": "pt", **metadata})
        path.chmod(mode)
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from None


def write_shards(tensors: Tensors, folder: Path | None) -> None:
    """Write tensors as they come, a file at a time. A rank with no folder only helps to gather."""
    gathered = ((name, parallel.full_tensor(tensor.detach())) for name, tensor in tensors)
    if folder is None:
        for _ in gathered:
            pass
        return
    folder.mkdir(exist_ok=True)
    where: dict[str, str] = {}
    shard: dict[str, Tensor] = {}
    size, file = 0, "model.safetensors"
    for name, tensor in gathered:
        if size > SHARD_BYTES:
            file = f"model-{len(set(where.values())) + 1:05}.safetensors"
            write(shard, folder / file)
            where |= dict.fromkeys(shard, file)
            shard, size, file = {}, 0, "model-last.safetensors"
        shard[name] = tensor.to("cpu").contiguous()
        size += tensor.nbytes
    write(shard, folder / file)
    if where:
        index = {"metadata": {}, "weight_map": where | dict.fromkeys(shard, file)}
        (folder / INDEX).write_text(json.dumps(index, indent=1))


def write_sum(
    base: Checkpoint,
    delta: Callable[[str, Tensor], Tensor],
    adapted: Iterable[str],
    side: dict[str, Path],
    folder: Path,
) -> int:
    """Write base + delta(name, tensor) as a whole model, and return the number of its tensors.

    It is in fp32, since a short run's deltas are below bf16's rounding step. `adapted` names the
    tensors that adapters change: if the head or the embeddings are among them, the two are untied.
    """
    layers = {canonical(name).partition(".")[0] for name in adapted}
    untied = base.tied if layers & {"lm_head", "embed_tokens"} else {}
    sources = {name: name for name in base.files}
    sources |= {head: base.names[key] for head, key in untied.items() if head not in base.names}

    def tensors() -> Tensors:
        for name, source in progress("merge", sources.items()):
            tensor = base.finite(source)
            if tensor.is_floating_point():
                tensor = tensor.to(parallel.DEVICE, torch.float32)
                tensor = tensor + delta(name, tensor)
            yield name, tensor

    copy_files(side, folder)
    mark_fp32(folder, untie=bool(untied))
    write_shards(tensors(), folder)
    return len(sources)


def mark_fp32(folder: Path, untie: bool = False) -> None:
    """Edit a model's config, so that from_pretrained does not round its weights."""
    config = load_json(folder / "config.json") | {"dtype": "float32"}
    for part in [config, *(part for part in config.values() if isinstance(part, dict))]:
        part.update({key: "float32" for key in ("dtype", "torch_dtype") if key in part})
    for part in [config, config.get("text_config") or {}] if untie else []:
        part["tie_word_embeddings"] = False
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def restore(tensors: dict[str, Tensor], folder: Path) -> None:
    """Fill tensors, in place, from what write_shards saved, on however many ranks."""
    saved = Checkpoint(folder)
    for name, tensor in tensors.items():
        if saved.shapes.get(name) != tuple(tensor.shape):
            fault = "is missing or has another shape; it was saved under other settings"
            raise UserError(f"{folder}: the tensor {name} {fault}")
        tensor.detach().copy_(parallel.placed_like(saved.finite(name), tensor))


def side_files(folder: Path) -> dict[str, Path]:
    """What a model needs besides its weights, by name. All else in its folder may be private."""
    found = {path for pattern in SIDE_FILES for path in folder.glob(pattern) if path.is_file()}

    # A model's own code is named as 'module.Class'. It needs what it imports, and what it reads.
    maps = [load_json(path).get("auto_map") for path in found if path.name.endswith("config.json")]
    modules = {folder / f"{name}.py" for name in re.findall(r"'(\w+)\.\w+'", str(maps))}
    for module in filter(Path.is_file, modules):
        from transformers.dynamic_module_utils import get_relative_import_files

        found |= {module, *map(Path, get_relative_import_files(module))}
    code = "".join(path.read_text(errors="replace") for path in found if path.suffix == ".py")
    found |= {path for path in [*folder.glob("*.json"), *folder.glob("*.txt")] if path.name in code}
    return {str(path.relative_to(folder)): path for path in found if ".index." not in path.name}


def own_files(base: Path, checkpoint: Path) -> dict[str, Path]:
    """A base's side files, but for those that a checkpoint brings, such as a tokenizer."""
    files, own = side_files(base), side_files(checkpoint)
    settings = load_json(own["tokenizer_config.json"]) if "tokenizer_config.json" in own else {}
    if settings.get("chat_template") or any("chat_template" in name for name in own):
        files = {name: path for name, path in files.items() if "chat_template" not in name}
    return files | {name: path for name, path in own.items() if name != "config.json"}


def copy_files(files: dict[str, Path], folder: Path) -> None:
    for name, path in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, folder / name)


def link(source: Path, folder: Path) -> None:
    """Give a folder a model that outlives its source: by hard links, or else by copies."""
    check_link(source)
    model = Checkpoint(source)
    copy_files(side_files(source) | {path.name: path for path in source.glob(INDEX)}, folder)
    for path in set(model.files.values()):
        try:
            (folder / path.name).hardlink_to(path.resolve())
        except OSError:
            shutil.copyfile(path, folder / path.name)
    (folder / ".linked").write_text(model.fingerprint)


def check_link(folder: Path) -> None:
    """Refuse linked weights whose source is gone, or has been written over."""
    for path in folder.glob("*.safetensors"):
        if not path.exists():  # a symbolic link
            advice = f"if the model has moved, run: cp --remove-destination NEW_FOLDER/*.safetensors {folder}"
            raise UserError(f"{path} is a link to {path.readlink()}, which is gone; {advice}")
    note = folder / ".linked"
    if note.exists() and Checkpoint(folder).fingerprint != note.read_text():
        raise UserError(f"{folder} links to the weights of a model that has changed since")
