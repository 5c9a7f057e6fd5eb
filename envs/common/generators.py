"""The global generators of `random` and `np.random`, lent to one episode at a time.

Episodes are stepped side by side. Without this, those of an env that seeds or draws globally would
disturb each other, and the episodes of a group would differ.
"""

import random

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator


class Generators:
    """Inside its `with`, the global generators are this episode's."""

    def __init__(self) -> None:
        self.python = random.getstate()
        self.numpy: np.random.BitGenerator = np.random.MT19937()
        self.seed(0)

    def seed(self, seed: int | None) -> int:
        """Start an episode. Returns a seed of 32 bits, which is all that NumPy's global one takes."""
        small = random.Random(seed).getrandbits(32)
        with self:
            random.seed(small)
            np.random.seed(small)
        return small

    def __enter__(self) -> None:
        self.swap()

    def __exit__(self, *_: object) -> None:
        self.swap()

    def swap(self) -> None:
        outside = random.getstate(), get_bit_generator()
        random.setstate(self.python)
        set_bit_generator(self.numpy)
        self.python, self.numpy = outside
