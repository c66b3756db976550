"""Process-wide state: what a new process takes from the caller, and what the caller gets back."""

from __future__ import annotations

import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from gradparity._launch import compat
from gradparity._launch.processes import import_path
from gradparity._randomness import random_state, set_random_state

# The generators and flags are global, so checks in different threads take turns with them.
_TURN = threading.RLock()


@dataclass(frozen=True)
class TorchSettings:
    """What a builder or a wrapper can switch in torch."""

    flags: Mapping[str, Any]
    default_device: str | None
    compiler: Mapping[str, list[object]]

    @classmethod
    def read(cls) -> TorchSettings:
        return cls(
            compat.read_flags(), compat.read_default_device(), compat.read_compiler_settings()
        )

    def replace_present(self) -> TorchSettings:
        """Puts these settings in force, and returns those that were."""
        present = TorchSettings.read()
        if present.flags != self.flags:
            compat.write_flags(self.flags)
        if present.compiler != self.compiler:
            compat.write_compiler_settings(self.compiler)
        compat.write_default_device(self.default_device)
        return present


@dataclass(frozen=True)
class Surroundings:
    """The caller's process-wide state, which a fork server that started earlier does not have."""

    environment: Mapping[str, str]
    path: list[str]
    directory: str
    flags: Mapping[str, Any]
    default_device: str | None

    @classmethod
    def capture(cls, env: Mapping[str, str]) -> Surroundings:
        flags = compat.read_flags()
        default_device = compat.read_default_device()
        # Under torchrun these would have a new process wait for the store of the caller's agent.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("TORCHELASTIC_")}
        return cls({**inherited, **env}, import_path(), os.getcwd(), flags, default_device)

    def adopt(self, variables: Mapping[str, str]) -> None:
        wanted = {**self.environment, **variables}
        for name in os.environ.keys() - wanted.keys():
            del os.environ[name]
        os.environ.update(wanted.items() - os.environ.items())
        tempfile.tempdir = None
        sys.path[:] = self.path
        # A folder that did not exist when the fork server looked is remembered as `None`.
        for entry in self.path:
            if sys.path_importer_cache.get(entry) is None:
                sys.path_importer_cache.pop(entry, None)
        os.chdir(self.directory)
        compat.write_flags(self.flags)


class Isolation:
    """Blocks in which the reference works, without touching the caller's state.

    TorchSettings that a builder changes hold in later blocks, as they do on the ranks.
    """

    def __init__(self, device: torch.device, threads: int | None = None) -> None:
        self._device = device
        self._threads = threads
        self._settings: TorchSettings | None = None

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with (
            _TURN,
            on_device(self._device),
            keeping_generators(self._device),
            self._own_settings(),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(self._device.type, enabled=False),
        ):
            yield

    @contextmanager
    def _own_settings(self) -> Iterator[None]:
        callers = self._settings.replace_present() if self._settings else TorchSettings.read()
        threads = torch.get_num_threads()
        # Sums are cut by the number of threads: with the ranks' number, results match to the bit.
        torch.set_num_threads(self._threads or threads)
        try:
            yield
        finally:
            self._settings = callers.replace_present()
            torch.set_num_threads(threads)


@contextmanager
def on_device(device: torch.device) -> Iterator[None]:
    """A block in which a bare "cuda" means `device`, and in which torch's flags can be read."""
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device):
        compat.settle_attention_order(device)
        yield


@contextmanager
def keeping_generators(device: torch.device) -> Iterator[None]:
    state = random_state(device)
    try:
        with compat.keeping_gpu_generators():
            yield
    finally:
        set_random_state(state, device)


@contextmanager
def keeping_environment() -> Iterator[None]:
    """Undoes what this thread sets: torch's own imports set variables, as may a builder."""
    before: dict[str, str | None] = {}

    def remember(name: str, is_write: bool) -> None:
        if is_write and name not in before:
            before[name] = os.environ.get(name)

    try:
        with watching_environment(remember):
            yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


Watcher = Callable[[str, bool], None]
_watchers: list[tuple[int, Watcher]] = []
_watchers_lock = threading.Lock()
_Environ: Any = type(os.environ)


class _WatchedEnviron(_Environ):  # type: ignore[misc]
    def __getitem__(self, name: str) -> Any:
        _tell_watchers(name, is_write=False)
        return super().__getitem__(name)

    def __setitem__(self, name: str, value: str) -> None:
        _tell_watchers(name, is_write=True)
        super().__setitem__(name, value)

    def __delitem__(self, name: str) -> None:
        _tell_watchers(name, is_write=True)
        super().__delitem__(name)


def _tell_watchers(name: str, is_write: bool) -> None:
    for thread, watcher in tuple(_watchers):
        if thread == threading.get_ident():
            watcher(name, is_write)


@contextmanager
def watching_environment(watcher: Watcher) -> Iterator[None]:
    """Calls `watcher(name, is_write)` before this thread reads or writes a variable."""
    entry = threading.get_ident(), watcher
    with _watchers_lock:
        _watchers.append(entry)
        os.environ.__class__ = _WatchedEnviron
    try:
        yield
    finally:
        with _watchers_lock:
            _watchers.remove(entry)
            if not _watchers:
                os.environ.__class__ = _Environ
