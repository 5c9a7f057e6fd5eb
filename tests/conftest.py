import pytest
import torch
from helpers import LEVER, stage
from hypothesis import settings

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
