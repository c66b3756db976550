"""Cuts a plain model into pipeline stages that keep its names."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from gradparity._shards.compat import children
from gradparity._wording import some


class Stage(nn.Module):
    """Runs some of a model's submodules in turn, and holds them under their plain names."""

    def __init__(self, model: nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self._names = tuple(names)
        self.recomputes = False
        for name in names:
            self._hold(name, _submodule(model, name))

    def forward(self, *inputs: Any) -> Any:
        if self.recomputes:
            return checkpoint(self._run, *inputs, use_reentrant=False)
        return self._run(*inputs)

    def _run(self, *inputs: Any) -> Any:
        for name in self._names:
            # Looked up on each call, since a wrapper may have replaced the submodule.
            output = self.get_submodule(name)(*inputs)
            inputs = as_arguments(output)
        return output

    def _hold(self, name: str, module: nn.Module) -> None:
        *parents, leaf = name.split(".")
        holder: nn.Module = self
        for parent in parents:
            if not hasattr(holder, parent):
                holder.add_module(parent, nn.Module())
            holder = holder.get_submodule(parent)
        holder.add_module(leaf, module)


def as_arguments(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def split_model(model: nn.Module, names: Sequence[Sequence[str]]) -> list[Stage]:
    stages = [Stage(model, own) for own in names]
    held = {param for stage in stages for param in stage.parameters()}
    if left_out := [name for name, param in model.named_parameters() if param not in held]:
        raise ValueError(f"No stage holds {some(left_out)}. Add their modules to stages=.")
    return stages


def even_split(model: nn.Module, count: int) -> list[list[str]]:
    if not isinstance(model, nn.Sequential):
        raise TypeError(
            f"Only an nn.Sequential is split by default, not a {type(model).__name__}. Name each "
            "stage's submodules, as in stages=[['embed', 'blocks.0'], ['blocks.1', 'head']]."
        )
    names = [name for name, _ in children(model)]
    if len(names) < count:
        raise ValueError(f"{len(names)} layers cannot fill {count} stages. Use fewer stages.")
    return [names[len(names) * i // count : len(names) * (i + 1) // count] for i in range(count)]


def read_stage_names(stages: Iterable[Iterable[str]]) -> list[list[str]]:
    given = stages if isinstance(stages, Iterable) else ()
    listed = [[stage] if isinstance(stage, str) else stage for stage in given]
    names = [list(stage) if isinstance(stage, Iterable) else [] for stage in listed]
    if not names or not all(own and all(isinstance(n, str) and n for n in own) for own in names):
        raise TypeError(
            "stages must list the names of each stage's submodules, as in "
            f"[['embed', 'blocks.0'], ['blocks.1', 'head']]; got {stages!r}."
        )
    return names


def _submodule(model: nn.Module, name: str) -> nn.Module:
    try:
        return model.get_submodule(name)
    except AttributeError:
        raise ValueError(
            f"stages names {name!r}, which is no submodule of the model. Take the names from "
            "model.named_modules()."
        ) from None
