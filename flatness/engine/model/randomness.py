"""The global generators that a model may draw from: torch's and, in a live module, Python's and NumPy's."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

CALLS = 24  # that show what a model does with its random numbers, as a single draw may often change nothing


def reseed(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def random_state(device: torch.device) -> bytes:
    """It changes when any of them is drawn from."""
    torchs = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    return pickle.dumps(([state.numpy() for state in torchs], random.getstate(), np.random.get_state()))


def calls_to_see(device: torch.device) -> Iterator[int]:
    """For a loop that calls a model: one turn, or `CALLS` if the first drew random numbers."""
    before = random_state(device)
    yield 0
    if random_state(device) != before:
        yield from range(1, CALLS)


@contextmanager
def borrowed_generators() -> Iterator[None]:
    """Python's and NumPy's are put back after. Every job does that for torch's."""
    pythons, numpys = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)
