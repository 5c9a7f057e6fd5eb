"""Model folders on disk, read and written one tensor at a time."""

import collections
import contextlib
import functools
import hashlib
import json
import math
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from tokenizers import Tokenizer

from envs import UserError
from envs.common.files import load_json
from gtr_turbo import folders, parallel

Tensors = Iterable[tuple[str, torch.Tensor]]
FLOATS = ["F16", "BF16", "F32", "F64"]
MATRIX = re.compile(r"weight|_proj|_blocks")  # what quantisers name a matrix; other tensors may hold whole numbers
SHARD_BYTES = 2**30
SIDE_FILES = """config.json generation_config.json *processor_config.json *tokenizer_config.json tokenizer.json
tokenizer.[0-9]*.json special_tokens_map.json added_tokens.json *vocab*.json *vocab*.txt merges.txt tekken.json
emoji.json *.model *.tiktoken chat_template.json chat_template.jinja additional_chat_templates/*.jinja"""
UNDERSTOOD = """task_type auto_mapping peft_version base_model_name_or_path revision inference_mode r lora_alpha
use_rslora lora_dropout target_modules exclude_modules layers_to_transform layers_pattern modules_to_save eva_config
init_lora_weights ensure_weight_tying"""  # of an adapter's settings. Any other must have PEFT's default


@functools.cache
def download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        wanted = ["*.safetensors", "*.safetensors.index.json", "adapter_config.json", "*.py", *side_patterns()]
        return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns=["*/*.safetensors", "*/*.py"]))
    except Exception as error:
        cause = str(error).strip().splitlines()[0]
        raise UserError(f"the model {name} is not a folder, and cannot be had from the hub: {cause}") from None


def locate(model: str | Path) -> Path:
    """The folder of a model, which is given as a folder or a hub name."""
    if Path(model).is_dir():
        return Path(model)
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(model)) or Path(model).parent.is_dir():
        raise UserError(f"the model folder {model} does not exist")
    return download(str(model))


def canonical(name: str) -> str:
    """A tensor's name without the wrappers that differ between files, models in memory and PEFT."""
    return ".".join(part for part in name.split(".") if part not in ("base_model", "model", "language_model"))


class Checkpoint:
    """A folder of safetensors: a whole model, or a LoRA adapter."""

    def __init__(self, model: str | Path) -> None:
        self.folder = locate(model)
        adapter, index = self.folder / "adapter_config.json", self.folder / "model.safetensors.index.json"
        self.lora = load_json(adapter) if adapter.is_file() else None
        if self.lora is None and index.is_file():
            files = sorted(set(load_json(index)["weight_map"].values()))
        else:
            files = ["model.safetensors" if self.lora is None else "adapter_model.safetensors"]
        self.files: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        for path in (self.folder / file for file in files):
            if not path.is_file():
                pickled = any(self.folder.glob("*.bin")) or any(self.folder.glob("*.pt*"))
                hint = "; pickled weights are never loaded, so convert them to safetensors" if pickled else ""
                raise UserError(f"{path} does not exist{hint}")
            try:
                with safe_open(path, "pt") as file:
                    self.trained_on = (file.metadata() or {}).get("base")  # our adapters hold their base's fingerprint
                    for name in file.keys():  # noqa: SIM118 (not a dict)
                        header = file.get_slice(name)
                        self.files[name], self.shapes[name] = path, tuple(header.get_shape())
                        if MATRIX.search(name) and header.get_dtype() not in FLOATS:
                            kind = f"the tensor {name} is {header.get_dtype()}, to which no delta can be added"
                            raise UserError(f"{path} is quantised: {kind}; use the model's 16-bit version")
            except SafetensorError as error:
                raise UserError(f"{path} is cut off or damaged: {error}") from None
        self.names = {canonical(name): name for name in self.files}

    def __getitem__(self, name: str) -> torch.Tensor:
        """One tensor, memory-mapped for as long as it is in use."""
        with safe_open(self.files[name], "pt") as file:
            return file.get_tensor(name)

    def finite(self, name: str) -> torch.Tensor:
        tensor = self[name]
        if tensor.is_floating_point() and tensor.numel() and not all(map(math.isfinite, tensor.aminmax())):
            raise UserError(f"{self.files[name]}: the tensor {name} holds NaN or infinity")
        return tensor

    def base(self) -> Path:
        """The folder of the whole model: this one, or the one that this adapter was trained on."""
        if self.lora is None:
            return self.folder
        if not self.trained_on:
            return locate(self.lora.get("base_model_name_or_path") or f"named in {self.folder}/adapter_config.json")
        for place in folders.bases(self.folder):
            if Checkpoint(place).fingerprint == self.trained_on:
                return place
        raise UserError(
            f"the adapter {self.folder} needs its base, which is no longer at {self.lora['base_model_name_or_path']}"
        )

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of the first values of every tensor, which tells one base model from another."""
        heads = (self[self.names[key]].flatten()[:16].float().numpy().tobytes() for key in sorted(self.names))
        return hashlib.sha256(b"".join(heads)).hexdigest()[:16]

    def check_against(self, base: "Checkpoint") -> None:
        """Refuse a checkpoint that does not belong to the base, from the files' headers."""
        if self.lora is not None:
            self.check_adapter(base)
        elif (missing := [name for key, name in base.names.items() if key not in self.names]) and not self.loads:
            raise UserError(f"{self.folder} lacks the tensor {missing[0]}, which the base {base.folder} has")

        for key, name in self.names.items():
            layer = re.sub(r"\.lora_[AB]\.", ".", key)
            target = base.names.get(layer) or base.names.get(base.tied.get(layer, ""))
            if target is None:
                raise UserError(f"{self.files[name]}: the tensor {name} has no counterpart in the base {base.folder}")
            wanted = base.shapes[target]
            if layer != key:
                if not all(f"{layer.removesuffix('weight')}lora_{x}.weight" in self.names for x in "AB"):
                    raise UserError(f"{self.files[name]}: the tensor {name} is not half of a pair of LoRA factors")
                wanted = (self.rank, wanted[-1]) if ".lora_A." in name else (wanted[0], self.rank)
            if self.shapes[name] != wanted:
                raise UserError(
                    f"{self.files[name]}: the tensor {name} has shape {self.shapes[name]}, but the base needs {wanted}"
                )

    def check_adapter(self, base: "Checkpoint") -> None:
        """Refuse an adapter of another base, and one that is more than scale x B A added to an unchanged base."""
        settings = self.lora or {}
        if not self.trained_on:  # it is not one of ours
            import peft

            defaults = peft.LoraConfig().to_dict()
            odd = [key for key in defaults if key not in UNDERSTOOD.split() and settings.get(key)]
            odd = [key for key in odd if settings[key] != defaults[key]]
            if settings.get("init_lora_weights", True) not in (True, False, "gaussian", "orthogonal", "eva"):
                odd.append("init_lora_weights")  # such as PiSSA's, which takes a part out of the base as it loads
            if odd:
                raise UserError(f"{self.folder} has {odd[0]} {settings[odd[0]]!r}, and only plain LoRA is supported")

        named = Path(settings.get("base_model_name_or_path") or "", "config.json")
        trained_on = self.trained_on or (named.is_file() and Checkpoint(named.parent).fingerprint)
        if trained_on and trained_on != base.fingerprint:
            raise UserError(f"the adapter {self.folder} was trained on {named.parent}, not on the base {base.folder}")

    @functools.cached_property
    def vocabulary(self) -> dict[str, int]:
        """Its tokenizer's ids by token. Empty if it brings none."""
        path = self.folder / "tokenizer.json"
        return Tokenizer.from_file(str(path)).get_vocab() if path.is_file() else {}

    @property
    def rank(self) -> int:
        return (self.lora or {})["r"]

    @functools.cached_property
    def skeleton(self) -> tuple[Any, dict[str, Any]]:
        """The model as transformers opens it, with no weights read, and its report of tensors that are missing."""
        import transformers

        sees = "vision_config" in load_json(self.folder / "config.json")
        loader: Any = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
        options = {"output_loading_info": True, "ignore_mismatched_sizes": True, "trust_remote_code": False}
        try:
            return loader.from_pretrained(self.folder, device_map="meta", use_safetensors=True, **options)
        except (ValueError, RuntimeError) as error:
            raise UserError(f"transformers cannot open {self.folder}: {str(error).splitlines()[0]}") from None

    @property
    def loads(self) -> bool:
        """Whether it has every tensor that the model uses. It need not repeat a tied head, or keep a draft model's."""
        return not self.skeleton[1]["missing_keys"]

    @functools.cached_property
    def tied(self) -> dict[str, str]:
        """The canonical name of the head, if it is the embeddings' tensor, and the embeddings' name."""
        net = self.skeleton[0]
        return {canonical(head): canonical(source) for head, source in net.get_expanded_tied_weights_keys().items()}

    def delta(self, name: str, base: torch.Tensor) -> torch.Tensor:
        """This checkpoint minus the base for one tensor, in fp32."""
        key = canonical(name)
        if self.lora is None and key not in self.names:
            key = self.tied.get(key, key)
        if key in self.names:  # an adapter stores whole tensors too, for its modules_to_save
            return self.finite(self.names[key]).to(base.device, torch.float32) - base
        factors = [self.names.get(f"{key.removesuffix('weight')}lora_{x}.weight") for x in "AB"]
        if self.lora is None or None in factors:
            return torch.zeros_like(base, dtype=torch.float32)
        a, b = (self.finite(str(factor)).to(base.device, torch.float32) for factor in factors)
        return (self.lora["lora_alpha"] / (math.sqrt(self.rank) if self.lora.get("use_rslora") else self.rank) * b) @ a


def verified(model: str | Path) -> tuple[Checkpoint, Checkpoint]:
    """A model's files and, for an adapter, its base's (else the same), once they are known to fit and to be finite."""
    files = Checkpoint(model)
    base = files if files.lora is None else Checkpoint(files.base())
    files.check_against(base)
    for checkpoint in dict.fromkeys([files, base]):
        for name in checkpoint.files:
            checkpoint.finite(name)
    return files, base


def write(tensors: dict[str, torch.Tensor], path: Path, **metadata: str) -> None:
    try:
        path.touch()
        mode = path.stat().st_mode  # the umask's. safetensors would leave the file to its owner alone
        save_file(tensors, path, {"format": "pt", **metadata})
        path.chmod(mode)
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from None


def write_shards(tensors: Tensors, folder: Path | None) -> None:
    """Write tensors as they come, holding at most one file's worth. With no folder, only help to gather them."""
    tensors = ((name, parallel.full_tensor(tensor.detach())) for name, tensor in tensors)
    if folder is None:
        collections.deque(tensors, maxlen=0)
        return
    folder.mkdir(exist_ok=True)
    where: dict[str, str] = {}
    shard: dict[str, torch.Tensor] = {}
    size, file = 0, "model.safetensors"
    for name, tensor in tensors:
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
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1))


def restore(tensors: dict[str, torch.Tensor], folder: Path) -> None:
    """Fill tensors, in place, from what write_shards saved, on however many ranks."""
    saved = Checkpoint(folder)
    for name, tensor in tensors.items():
        if saved.shapes.get(name) != tuple(tensor.shape):
            raise UserError(
                f"{folder}: the tensor {name} is missing or has another shape; it was saved under other settings"
            )
        tensor.detach().copy_(parallel.placed_like(saved.finite(name), tensor))


def side_patterns() -> list[str]:
    """A processor with several tokenizers keeps the others in subfolders."""
    return [place + pattern for place in ("", "*_tokenizer/") for pattern in SIDE_FILES.split()]


def side_files(folder: Path) -> dict[str, Path]:
    """What a model needs besides its weights, by its name in the folder. Anything else there may be private."""
    found = {path for pattern in side_patterns() for path in folder.glob(pattern) if path.is_file()}
    maps = [load_json(path).get("auto_map") for path in found if path.name.endswith("config.json")]
    modules = {folder / f"{name}.py" for name in re.findall(r"'(\w+)\.\w+'", str(maps))}  # from 'module.Class'
    for module in filter(Path.is_file, modules):
        from transformers.dynamic_module_utils import get_relative_import_files

        found |= {module, *map(Path, get_relative_import_files(module))}
    code = "".join(path.read_text(errors="replace") for path in found if path.suffix == ".py")
    found |= {path for path in [*folder.glob("*.json"), *folder.glob("*.txt")] if path.name in code}  # and its data
    return {str(path.relative_to(folder)): path for path in sorted(found) if ".index." not in path.name}


def own_files(base: Path, checkpoint: Path | None = None) -> dict[str, Path]:
    """A model's side files by name. A checkpoint's tokenizer, template and settings take the place of its base's."""
    files = side_files(base)
    if checkpoint:
        own = side_files(checkpoint)
        settings = load_json(own["tokenizer_config.json"]) if "tokenizer_config.json" in own else {}
        if settings.get("chat_template") or any("chat_template" in name for name in own):  # it has three forms
            files = {name: path for name, path in files.items() if "chat_template" not in name}
        files |= {name: path for name, path in own.items() if name != "config.json"}
    return files


def copy_files(files: dict[str, Path], folder: Path) -> None:
    for name, path in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, folder / name)


def copy_side_files(files: dict[str, Path], folder: Path, dtype: str, **changes: Any) -> None:
    """Copy all of a model but its weights, and record the dtype of the new ones, and any changes to its config."""
    copy_files(files, folder)
    settings = load_json(folder / "config.json")
    for part in (settings, *(part for part in settings.values() if isinstance(part, dict))):
        part.update({key: dtype for key in ("dtype", "torch_dtype") if key in part})
    for part in (settings, settings.get("text_config") or {}):
        part.update(changes)
    (folder / "config.json").write_text(json.dumps(settings, indent=2))


def link(source: Path, folder: Path) -> None:
    """Give a folder a model that outlives its source: by hard links, which take no room, or else by copies."""
    index = {path.name: path for path in source.glob("model.safetensors.index.json")}
    copy_files(side_files(source) | index, folder)
    check_link(source)
    for path in set(Checkpoint(source).files.values()):
        try:
            (folder / path.name).hardlink_to(path.resolve())
        except OSError:
            shutil.copyfile(path, folder / path.name)
    (folder / ".linked").write_text(Checkpoint(source).fingerprint)


def check_link(folder: Path) -> None:
    """Refuse linked weights that have been written over since, through the name that they had first."""
    for path in folder.glob("*.safetensors"):
        if not path.exists():  # an earlier release made symbolic links
            advice = f"if the model has moved, run: cp --remove-destination NEW_FOLDER/*.safetensors {folder}"
            raise UserError(f"{path} is a link to {path.readlink()}, which is gone; {advice}")
    if (note := folder / ".linked").exists() and Checkpoint(folder).fingerprint != note.read_text():
        raise UserError(f"the weights in {folder} are links to another model's, which has changed since")


@contextlib.contextmanager
def atomic(folder: str | Path, new: bool = False) -> Iterator[Path | None]:
    """A scratch folder that becomes `folder` once the block has filled it. Ranks other than 0 get None.

    It replaces what we wrote there before, unless the folder must be `new`, as a stage's --out must.
    """
    if parallel.RANK > 0:
        yield None
    else:
        with (folders.creating if new else folders.replacing)(Path(folder).resolve()) as scratch:
            yield scratch
    parallel.barrier()
