"""Tiny random models of the families that people tune, saved as transformers saves them."""

import torch
import transformers as hf

from gtr_turbo import nano

TEXT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT |= {"num_key_value_heads": 1, "vocab_size": 280, "initializer_range": 0.2, "pad_token_id": 256}
TEXT |= {"bos_token_id": None, "eos_token_id": 256}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
TOWER |= {"image_size": 28, "patch_size": 7, "initializer_range": 0.2}
WINDOWS = {"head_dim": 16, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
LINEAR = {"head_dim": 64, "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8}
LINEAR |= {"linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
TEXT_ONLY = {
    "Llama": {"tie_word_embeddings": True},
    "Mistral": {"sliding_window": 4},
    "Qwen2": {},
    "Qwen3": {"head_dim": 16},
    "Qwen3Moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "Qwen3_5Text": LINEAR,
    "Gemma2": WINDOWS | {"final_logit_softcapping": 3.0},
    "Phi3": {},
    "Granite": {"logits_scaling": 8.0},
    "Cohere": {"logit_scale": 0.25},
    "Olmo2": {},
    "Lfm2": {"layer_types": ["conv", "full_attention"]},
}


def tokenizer(**named):
    """nano's, with a family's own names for the tokens of a picture."""
    backend = nano.make_processor([]).tokenizer.backend_tokenizer
    ends = {"eos_token": "<|end|>", "pad_token": "<|end|>", "chat_template": nano.TEMPLATE}
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=named, **ends)


def template(mark):
    return nano.TEMPLATE.replace("<|vision_start|><|image_pad|><|vision_end|>", mark)


def qwen(family, text, vision):
    processor = nano.make_processor([])
    ids = nano.make_config(processor, nano.TEXT, nano.VISION).to_dict()
    ids = {name: value for name, value in ids.items() if name.endswith("_token_id")}
    vision = {"depth": 2, "num_heads": 1, "patch_size": 14, "initializer_range": 0.2} | vision
    if family.startswith("Qwen3"):
        parts = processor.image_processor, processor.tokenizer, hf.Qwen3VLVideoProcessor()
        processor = hf.Qwen3VLProcessor(*parts, chat_template=nano.TEMPLATE)
    return getattr(hf, f"{family}Config")(text_config=TEXT | text, vision_config=vision, **ids), processor


def llava(family, **more):
    pictures = getattr(hf, f"{family}ImageProcessor")(size={"shortest_edge": 28}, crop_size=28, **more)
    words, sizes = tokenizer(image_token="<|image_pad|>"), {"patch_size": 7, "num_additional_image_tokens": 1}
    options = sizes | {"vision_feature_select_strategy": "default", "chat_template": template("<|image_pad|>")}
    parts = {"text_config": hf.LlamaConfig(**TEXT), "vision_config": hf.CLIPVisionConfig(**TOWER)}
    shapes = getattr(hf, f"{family}Config")(**parts, image_token_index=words.image_token_id, **more)
    return shapes, getattr(hf, f"{family}Processor")(pictures, words, **options)


def gemma3():
    words = tokenizer(image_token="<|image_pad|>", boi_token="<|vision_start|>", eoi_token="<|vision_end|>")
    ids = {f"{name}_token_index": getattr(words, f"{name}_token_id") for name in ("image", "boi", "eoi")}
    shapes = hf.Gemma3Config(text_config=TEXT | WINDOWS, vision_config=TOWER, mm_tokens_per_image=4, **ids)
    pictures = hf.Gemma3ImageProcessor(size={"height": 28, "width": 28})
    return shapes, hf.Gemma3Processor(pictures, words, template("<|vision_start|>"), image_seq_length=4)


def idefics3():
    pictures = hf.Idefics3ImageProcessor(size={"longest_edge": 56}, max_image_size={"longest_edge": 28})
    processor = hf.Idefics3Processor(pictures, tokenizer(), image_seq_len=4, chat_template=template("<image>"))
    parts = {"text_config": TEXT | {"model_type": "llama"}, "vision_config": TOWER, "pad_token_id": 256}
    return hf.Idefics3Config(**parts, image_token_id=processor.image_token_id, scale_factor=2), processor


QWEN3 = {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 32, "num_position_embeddings": 16}
WITH_PICTURES = {
    "Qwen2VL": lambda: qwen("Qwen2VL", MROPE, {"embed_dim": 16, "hidden_size": 32}),
    "Qwen2_5_VL": lambda: qwen("Qwen2_5_VL", MROPE, nano.VISION | {"out_hidden_size": 32}),
    "Qwen3VL": lambda: qwen("Qwen3VL", MROPE | {"head_dim": 16}, QWEN3 | {"deepstack_visual_indexes": [0, 1]}),
    "Qwen3_5": lambda: qwen("Qwen3_5", LINEAR | MROPE, QWEN3),
    "Gemma3": gemma3,
    "Idefics3": idefics3,
    "Llava": lambda: llava("Llava"),
}
REFUSED = {"LlavaNext": lambda: llava("LlavaNext", image_grid_pinpoints=[[28, 56], [56, 28]])}


def loader(family):
    return hf.AutoModelForImageTextToText if family in WITH_PICTURES | REFUSED else hf.AutoModelForCausalLM


def build(family, folder, **changes):
    if family in WITH_PICTURES | REFUSED:
        shapes, processor = (WITH_PICTURES | REFUSED)[family]()
    else:
        shapes, processor = getattr(hf, f"{family}Config")(**TEXT | TEXT_ONLY.get(family, {}) | changes), tokenizer()
    torch.manual_seed(0)
    net = loader(family).from_config(shapes)
    for param in net.parameters():  # some start at zero, and would hide what passes through them
        param.data += 0.05 * torch.randn_like(param)
    net.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder
