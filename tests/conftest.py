import pytest
import torch
import transformers
from helpers import LEVER, stage
from hypothesis import settings

from gtr_turbo import nano

torch.set_num_threads(1)
settings.register_profile("quick", derandomize=True, database=None, deadline=None, max_examples=150)
settings.register_profile("fuzz", database=None, deadline=None, max_examples=20_000)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """nano, warm-started on the lever task."""
    out = tmp_path_factory.mktemp("lever") / "base"
    stage("sft", task=LEVER, model="nano", out=out)
    return out


@pytest.fixture(scope="session")
def text_model(tmp_path_factory):
    """A small random Llama with tied embeddings, and nano's tokenizer."""
    out, processor = tmp_path_factory.mktemp("llama"), nano.make_processor([])
    processor.tokenizer.chat_template = processor.chat_template
    processor.tokenizer.save_pretrained(out)
    torch.manual_seed(0)
    shapes = transformers.LlamaConfig(**nano.TEXT, vocab_size=272, tie_word_embeddings=True)
    transformers.LlamaForCausalLM(shapes).save_pretrained(out)
    return out
