"""Folders with real chat templates, which TRL's package ships, over tiny tokenizers that know their markup."""

import functools
import importlib.util
import re
from pathlib import Path

import families
import transformers as hf
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
PUBLISHED = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
MARKUP = r"<[|\uff5c][^<>\s'\"]+>|<\w+\|>|</?think>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|\[gMASK\]|<sop>"
MARKUP += r"|</?(?:system|user|assistant)>"
WITH_PICTURES = ["idefics2", "idefics3", "llava_next", "smolvlm", "smolvlm_v2"]  # they take no plain texts
CORPUS = ["You are brief. Yes. What do you see? Red, then blue.\n\nBlue. It is dark.\n\nuser assistant system"] * 4


@functools.cache
def trained(kind):
    """Byte-level BPE as Qwen has it, or SentencePiece's as Llama 2 has: it begins each run of text with a space."""
    backend = Tokenizer(models.BPE(byte_fallback=kind == "pieces"))
    if kind == "bytes":
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")])
        backend.decoder = decoders.Sequence([decoders.Replace("\u2581", " "), decoders.Fuse(), decoders.Strip(" ", 1)])
        alphabet = [chr(i) for i in range(10, 127)] + ["\u200b"]
    words = CORPUS if kind == "bytes" else re.findall(r"\w+", CORPUS[0])
    backend.train_from_iterator(
        words, trainers.BpeTrainer(vocab_size=330, initial_alphabet=alphabet, show_progress=False)
    )
    return backend.to_str()


def build(name, folder, kind="bytes"):
    template = (FOLDER / f"{name}.jinja").read_text()
    if name in WITH_PICTURES:
        shapes, processor = families.idefics3()
        processor.chat_template = template
        for part in (shapes, processor):
            part.save_pretrained(folder)
        return folder
    backend = Tokenizer.from_str(trained(kind))
    markup = dict.fromkeys(["<s>", "</s>", *re.findall(MARKUP, template)])
    backend.add_tokens([AddedToken(token, normalized=False, special="think" not in token) for token in markup])
    words = hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    words.save_pretrained(folder)
    ids = {"vocab_size": len(words), "eos_token_id": words.eos_token_id, "pad_token_id": None}
    shapes = hf.LlamaConfig(**families.TEXT | ids)
    shapes.save_pretrained(folder)
    return folder
