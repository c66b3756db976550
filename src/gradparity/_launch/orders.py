"""What the caller and a rank that it started say to each other."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from gradparity._launch.compat import read_flags, write_flags
from gradparity._launch.folders import Folders
from gradparity._launch.placement import import_path
from gradparity._launch.shipping import Shipment
from gradparity._mesh import Layout

ACKNOWLEDGEMENT = b"."
"""Sent to each rank when the caller has taken one of its messages."""


@dataclass(frozen=True)
class Surroundings:
    """The caller's process-wide state, which a template that started earlier does not have."""

    environment: Mapping[str, str]
    path: list[str]
    directory: str
    flags: Mapping[str, Any]

    @classmethod
    def capture(cls, env: Mapping[str, str]) -> Surroundings:
        return cls({**os.environ, **env}, import_path(), os.getcwd(), read_flags())

    def adopt(self, variables: Mapping[str, str]) -> None:
        wanted = {**self.environment, **variables}
        for name in os.environ.keys() - wanted.keys():
            del os.environ[name]
        os.environ.update(wanted)
        tempfile.tempdir = None
        sys.path[:] = self.path
        # A folder that did not exist when the template looked is remembered as `None`.
        for entry in self.path:
            if sys.path_importer_cache.get(entry) is None:
                sys.path_importer_cache.pop(entry, None)
        os.chdir(self.directory)
        write_flags(self.flags)


@dataclass(frozen=True)
class Order:
    """All that a rank needs. What refers to user code stays pickled until the rank is set up."""

    rank: int
    layout: Layout
    device: torch.device
    backend: str
    threads: int
    folders: Folders
    surroundings: Surroundings
    variables: Mapping[str, str]
    arguments: bytes
    task: Shipment
    diverts_warnings: bool


class Ready(NamedTuple):
    """The rank has joined the process group and is about to run its program."""


class Done(NamedTuple):
    """The program has returned. `imported` lists the modules that the template could have had."""

    imported: list[str]
