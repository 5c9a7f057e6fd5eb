import gc
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
import transformers
from helpers import KEY, LEVER, nudged_copy, stage
from hypothesis import settings

from gtr_turbo import corrector, nano

torch.set_num_threads(1)
settings.register_profile("quick", derandomize=True, database=None, deadline=None, max_examples=150)
settings.register_profile("fuzz", database=None, deadline=None, max_examples=20_000)
settings.load_profile("quick")


def pytest_runtest_setup():
    """As parallel.launch does for a command. Otherwise, each run's gc.collect() scans all that the imports made."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """nano, warm-started on the lever task."""
    out = tmp_path_factory.mktemp("lever") / "base"
    stage("sft", task=LEVER, model="nano", out=out)
    return out


@pytest.fixture(scope="session")
def teacher(base, tmp_path_factory):
    """The base, with its weights moved at random."""
    return nudged_copy(base, tmp_path_factory.mktemp("nudged") / "teacher")


@pytest.fixture(scope="session")
def rollouts(base, tmp_path_factory):
    """What rollout.py --train writes for the base. Copy it before you change it."""
    out = tmp_path_factory.mktemp("rollouts") / "played"
    stage("rollout", task=LEVER, model=base, train=True, out=out)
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


@pytest.fixture
def own_datasets_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")


@pytest.fixture
def server(monkeypatch):
    """A local chat-completions server. `answer(body)` gives a message, or an HTTP status."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            probe = httpd.probing
            httpd.requests += [] if probe else [body]
            answer = {"content": "ok"} if probe else httpd.answer(body)
            if self.path != "/v1/chat/completions" or self.headers["Authorization"] != f"Bearer {KEY}":
                answer = 401
            usage = {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10}
            self.send_response(answer if isinstance(answer, int) else 200)
            self.send_header("Content-Type", "application/json")
            self.send_header("retry-after-ms", "1")
            self.send_header("retry-after", "30")
            self.end_headers()
            refusal = {"error": {"message": "Unsupported value: 'temperature'"}} if answer == 400 else {}
            self.wfile.write(json.dumps({"choices": [{"message": answer}], "usage": usage} | refusal).encode())

        def log_message(self, *_):
            pass

    httpd = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    httpd.requests, httpd.probing, httpd.handle_error = [], False, lambda *_: None
    connect = corrector.Endpoint.__init__

    def probe(*arguments):
        httpd.probing = True
        connect(*arguments)
        httpd.probing = False

    monkeypatch.setattr(corrector.Endpoint, "__init__", probe)
    threading.Thread(target=httpd.serve_forever, args=[0.01], daemon=True).start()  # shutdown waits for a poll
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{httpd.server_port}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    yield httpd
    httpd.shutdown()
    httpd.server_close()
