"""Keeps the reference's work from touching the caller's global state, and the other way round."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from gradparity._randomness import random_state, set_random_state

# The generators are global, so checks in different threads take turns with them.
_TURN = threading.RLock()


class Isolation:
    """Settings that a builder changes hold in later blocks, as they do on the ranks."""

    def __init__(self, device: torch.device, threads: int | None = None) -> None:
        self._device = device
        self._threads = threads or torch.get_num_threads()
        self._dtype = torch.get_default_dtype()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with _TURN, self._own_random_state(), self._own_settings(), _training_mode(self._device):
            yield

    @contextmanager
    def _own_random_state(self) -> Iterator[None]:
        # A builder that calls `torch.manual_seed` reseeds the caller's GPU even in a CPU check.
        uses_gpu = self._device.type == "cuda" or torch.cuda.is_initialized()
        device = torch.device("cuda") if uses_gpu else self._device
        state = random_state(device)
        try:
            yield
        finally:
            set_random_state(state, device)

    @contextmanager
    def _own_settings(self) -> Iterator[None]:
        dtype, threads = torch.get_default_dtype(), torch.get_num_threads()
        torch.set_default_dtype(self._dtype)
        # Sums are cut by the number of threads: with the ranks' number, results match to the bit.
        torch.set_num_threads(self._threads)
        try:
            yield
        finally:
            self._dtype = torch.get_default_dtype()
            torch.set_default_dtype(dtype)
            torch.set_num_threads(threads)


@contextmanager
def _training_mode(device: torch.device) -> Iterator[None]:
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
    ):
        yield


@contextmanager
def keeping_environment() -> Iterator[None]:
    """Some of torch's own imports set variables, as may the user's builder."""
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            os.environ.pop(name, None)
        os.environ.update({k: v for k, v in before.items() if os.environ.get(k) != v})
