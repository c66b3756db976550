"""Gives the modules and tensors of a wrapped model the names they have in the plain one."""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from weakref import ref

from torch import nn
from torch.nn.parameter import is_lazy

from gradparity._shards import compat
from gradparity._wording import some


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


def plain_name(path: str) -> str:
    """Drops the segments that wrappers add to a dotted path (but for DDP's ambiguous `module`)."""
    return ".".join(part for part in path.split(".") if part not in compat.WRAPPER_SEGMENTS)


def module_names(model: nn.Module) -> dict[nn.Module, str]:
    """The name of each module with torch's wrappers left out. A wrapper is named as its content."""
    return Names().of_modules(model)


class Names:
    """Made from the plain model before it is wrapped, so that it knows its modules by identity.

    That carries names through wrappers that we have never heard of, and into pipeline stages.
    """

    def __init__(self, plain: nn.Module | None = None) -> None:
        # Weakly, or a module that the wrapper replaces would keep its whole weight in memory.
        self._known: dict[int, tuple[ref[nn.Module], list[str]]] = {}
        self._rename: Callable[[str], str] | None = None
        self._paths: dict[str, str] = {}
        self._plain_paths: set[str] = set()
        self.shapes: dict[str, tuple[int, ...]] = {}
        """Of the plain model's parameters and buffers."""
        if plain is None:
            return
        for _, name, module in list(self.walk(plain)):  # a list, since `walk` reads `_known`
            tensors = compat.own_parameters(module) | compat.own_buffers(module)
            for leaf, tensor in tensors.items():
                if not is_lazy(tensor):
                    self.shapes[join(name, leaf)] = tuple(tensor.shape)
            self._known.setdefault(id(module), (ref(module), []))[1].append(name)
            self._plain_paths.add(name)

    def pin(self, module: nn.Module, name: str) -> None:
        """Gives a module this name, and its parts the names below that."""
        self._known[id(module)] = ref(module), [name]

    def adopt(self, wrapped: nn.Module, rename: Callable[[str], str] | None = None) -> None:
        """Learns the paths in the wrapped model, and the user's `rename` if there is one."""
        self._rename = rename
        if rename:  # It is written against the wrapped model's own structure.
            self._known = {}
        self._paths = {path: name for path, name, _ in self.walk(wrapped)}

    def walk(
        self, module: nn.Module, path: str = "", name: str = ""
    ) -> Iterator[tuple[str, str, nn.Module]]:
        """Yields `(path in the wrapped model, name before any rename, module)`, parents first."""
        original, known = self._known.get(id(module), (None, []))
        if original is not None and original() is module and name not in known:
            name = known[0]
        yield path, name, module
        for edge, child in compat.children(module):
            inner = name if compat.is_wrapper_edge(module, edge) else join(name, edge)
            yield from self.walk(child, join(path, edge), inner)

    def of_modules(self, model: nn.Module) -> dict[nn.Module, str]:
        names: dict[nn.Module, str] = {}
        for _, name, module in self.walk(model):
            names.setdefault(module, self._renamed_module(name))
        return names

    def of_tensor(self, name: str) -> str:
        """The reference's name for a tensor whose name came from `walk`."""
        return self._rename(name) if self._rename else name

    def of_path(self, path: str) -> str:
        """The reference's name for a tensor that the user named, with or without prefixes."""
        owner, _, leaf = path.rpartition(".")
        if owner in self._paths and (self._rename or owner not in self._plain_paths):
            return self.of_tensor(join(self._paths[owner], leaf))
        return self.of_tensor(plain_name(path))

    def _renamed_module(self, name: str) -> str:
        # `rename` is about tensors' names, so ask it what it would call a weight of this module.
        try:
            return self.of_tensor(join(name, "weight")).rpartition(".")[0]
        except LookupError:
            return name


def matching(argument: str, pattern: str, names: Collection[str]) -> list[str]:
    """The names that a shell-style pattern matches or, if there are none, a regular expression."""
    found = [name for name in names if fnmatchcase(name, pattern)]
    if not found:
        with suppress(re.error):
            found = [name for name in names if re.fullmatch(pattern, name)]
    if not found:
        raise ValueError(
            f"The pattern {pattern!r} in {argument} matches nothing. It must match whole names of "
            f"the plain model, with * for any text. The names are: {some(names, 8) or 'none'}."
        )
    return found
