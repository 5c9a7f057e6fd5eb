"""nano: the real Qwen2.5-VL architecture, small enough to train on a laptop."""

from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers.core_model_loading import revert_weight_conversion

from gtr_turbo import weights

SPECIAL = ["<|end|>", "<|system|>", "<|user|>", "<|assistant|>"]
SPECIAL += ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}{% if message.role == 'assistant' %}<|end|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
# Heads are 32 wide, the least that vLLM's CPU attention takes.
TEXT = {
    "hidden_size": 96,
    "intermediate_size": 256,
    "num_hidden_layers": 3,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
}
VISION = {"hidden_size": 32, "intermediate_size": 64, "depth": 1, "num_heads": 1, "fullatt_block_indexes": [0]}


def make_processor(phrases: list[str], fillers: int = 0) -> Any:
    """A token for each byte and for each of the task's fixed phrases, which keeps replies short.

    Fillers are tokens that no text encodes to. They give a benchmark's model a real vocabulary's size.
    """
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet()) + [f"#{i}" for i in range(fillers)]
    backend = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    phrases = [phrase for phrase in phrases if phrase.isascii() and len(phrase) > 1]
    backend.add_tokens([AddedToken(phrase, normalized=False) for phrase in phrases])
    ends = {"eos_token": "<|end|>", "pad_token": "<|end|>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **ends)
    pictures = transformers.Qwen2VLImageProcessor(min_pixels=28 * 28, max_pixels=448 * 448)
    videos = transformers.Qwen2VLVideoProcessor()
    return transformers.Qwen2_5_VLProcessor(pictures, tokenizer, videos, chat_template=TEMPLATE)


def make_config(processor: Any, text: dict[str, Any], vision: dict[str, Any]) -> Any:
    token = dict(zip(SPECIAL, processor.tokenizer.convert_tokens_to_ids(SPECIAL), strict=True))
    pairs = text["hidden_size"] // text["num_attention_heads"] // 2
    sections = [pairs // 4, pairs * 3 // 8, pairs * 3 // 8]  # time, height and width, as Qwen's
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": sections}
    ids = {"bos_token_id": None, "eos_token_id": token["<|end|>"]}
    return transformers.Qwen2_5_VLConfig(
        text_config={"vocab_size": len(processor.tokenizer), **ids, "rope_parameters": rope, **text},
        vision_config={"out_hidden_size": text["hidden_size"], **vision},
        image_token_id=token["<|image_pad|>"],
        video_token_id=token["<|video_pad|>"],
        vision_start_token_id=token["<|vision_start|>"],
        vision_end_token_id=token["<|vision_end|>"],
        gtr_turbo_recipe="nano",
    )


def create(folder: Path, phrases: list[str], seed: int, spread: float = 0.02) -> None:
    processor = make_processor(phrases)
    torch.manual_seed(seed)
    text, vision = (sizes | {"initializer_range": spread} for sizes in (TEXT, VISION))
    net = transformers.Qwen2_5_VLForConditionalGeneration(make_config(processor, text, vision))
    net.config.architectures = [type(net).__name__]
    # The model's own save_pretrained would write on rank 0 only, and every rank needs the files.
    tensors = revert_weight_conversion(net, net.state_dict())
    weights.write(tensors, folder / "model.safetensors")
    for part in (net.config, net.generation_config, processor):
        part.save_pretrained(folder)
