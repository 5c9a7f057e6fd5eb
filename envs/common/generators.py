"""The global generators of `random` and `np.random`, lent to one episode at a time.

Episodes are stepped side by side, so those of an env that draws globally would disturb each other.
"""

import contextlib
import random
from collections.abc import Iterator

import numpy as np


def seed_globally(seed: int | None) -> int:
    """Returns a seed of 32 bits, which is all that NumPy's global generator takes."""
    small = random.Random(seed).getrandbits(32)
    random.seed(small)
    np.random.seed(small)
    return small


@contextlib.contextmanager
def own_generators(owner: object) -> Iterator[None]:
    """Inside, the global generators resume from where this owner left them."""
    outside = random.getstate(), np.random.get_bit_generator()  # type: ignore[attr-defined]
    python, numpy = vars(owner).get("_generators") or (outside[0], np.random.MT19937(0))
    random.setstate(python)
    np.random.set_bit_generator(numpy)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        vars(owner)["_generators"] = random.getstate(), numpy
        random.setstate(outside[0])
        np.random.set_bit_generator(outside[1])  # type: ignore[attr-defined]
