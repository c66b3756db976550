"""The frozen option classes that users pass to a check."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal

import torch
from torch import nn

from gradparity._mesh import require_count

HEALTH_CHECKS = (
    "nothing_compared",
    "zero_gradients",
    "non_finite_reference",
    "equal_data",
    "unrepeatable_reference",
    "no_movement",
    "too_noisy",
)
CAVEATS = (
    "depends_on_split",
    "shared_randomness",
    "repeated_randomness",
    "repeated_data",
    "nothing_distributed",
    "blunt_update",
    "skipped_steps",
    "unseen_gradients",
    "unseen_loss",
    "unseen_data",
    "unseen_state",
    "unseen_rate",
    "dropout_off",
    "equal_shards",
)
CAUSES = (
    "collective_mismatch",
    "depends_on_split",
    "duplicated_data",
    "first_values",
    "hyperparameter",
    "local_norm",
    "localized",
    "missing",
    "no_process_group",
    "non_finite",
    "not_accumulated",
    "not_in_optimizer",
    "not_reduced",
    "not_restored",
    "not_zeroed",
    "offset",
    "optimizer_state",
    "other_data",
    "permuted",
    "precision",
    "replicas_differ",
    "requires_grad",
    "scaled",
    "training_mode",
    "unexpected",
    "unknown",
    "untied",
    "weight_decay",
)
_BATCHES = ("auto", "per_rank", "global", "across_ranks")


@dataclass(frozen=True)
class Split:
    """Says that a plain local tensor is a shard: the ranks along `axis` cut it along `dim`.

    `axis` is a name in the mesh, or a process group. With `fused`, the tensor is that many equal
    parts, each of which is cut apart, as query, key and value are. Parts that are not equal are
    given by their sizes in the plain tensor.
    """

    axis: Any
    dim: int
    _: KW_ONLY
    fused: int | Sequence[int] = 1

    def __post_init__(self) -> None:
        if not isinstance(self.axis, str | torch.distributed.ProcessGroup):
            raise TypeError(f"Split takes an axis's name or a process group; got {self.axis!r}.")
        counts = self.fused if isinstance(self.fused, tuple | list) and self.fused else [self.fused]
        if not isinstance(self.dim, int) or not all(isinstance(n, int) and n > 0 for n in counts):
            raise TypeError(
                "Split takes a whole dim, and as fused a count of 1 or more, or the sizes of the "
                f"parts; got {self!r}."
            )


@dataclass(frozen=True)
class Setup:
    """A wrapped model, and the parts of the step that the ranks do in their own way."""

    model: nn.Module
    _: KW_ONLY
    loss_fn: Callable[..., Any] | None = None
    after_backward: Callable[..., Any] | None = None
    after_step: Callable[..., Any] | None = None
    optimizer: Any = None
    backward: Callable[[torch.Tensor], Any] | None = None
    forward_backward: Callable[[Any, Any], Any] | None = None
    step: Callable[[Any, Any], Any] | None = None
    grad_scale: Callable[[], Any] | None = None
    read_params: Callable[[Any], Any] | None = None
    read_grads: Callable[[Any], Any] | None = None
    rename: Callable[[str], str] | None = None
    own_init: bool = False
    layouts: Mapping[str, Split] = field(default_factory=dict)
    scaler: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.model, nn.Module):
            raise TypeError(f"Setup takes the wrapped nn.Module first; got {self.model!r}.")
        if self.backward is not None and self.forward_backward is not None:
            raise TypeError(
                "Setup(forward_backward=...) runs the whole pass, so backward=... would never be "
                "called. Pass only one of them."
            )
        if not _maps_names_to(self.layouts, Split):
            raise TypeError(
                "Setup(layouts=...) must map name patterns to gradparity.Split(axis, dim); got "
                f"{self.layouts!r}."
            )
        if self.scaler is not None and not hasattr(self.scaler, "get_scale"):
            raise TypeError(f"Setup(scaler=...) must be a GradScaler; got {self.scaler!r}.")
        hooks = ("loss_fn", "after_backward", "after_step", "backward", "forward_backward", "step")
        for name in (*hooks, "grad_scale", "read_params", "read_grads", "rename"):
            require_callable(f"Setup({name}=...)", getattr(self, name), optional=True)


@dataclass(frozen=True)
class Reference:
    """How the plain model is run.

    `wrapper(model)` gives it the ranks' arithmetic, such as float8 layers. `batch="per_rank"`
    replays each data rank's batch and averages, `"global"` runs once on the joined batch, and
    `"across_ranks"` joins the ranks but not the micro-batches. `"auto"` accepts each of these, and
    warns if one process would get another result than the ranks.

    `param_dtype` makes it a mixed-precision reference: forward and backward use a working copy of
    the master weights in that dtype (but for those that match `keep_dtype`), and the ranks'
    gradients are summed in `reduce_dtype`.
    """

    wrapper: Callable[[Any], Any] | None = None
    batch: Literal["auto", "per_rank", "global", "across_ranks"] = "auto"
    _: KW_ONLY
    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    keep_dtype: Collection[str] = ()

    def __post_init__(self) -> None:
        require_callable("Reference(wrapper=...)", self.wrapper, optional=True)
        _require_choice("Reference(batch=...)", self.batch, _BATCHES)
        _require_dtype("Reference(param_dtype=...)", self.param_dtype, float8=False)
        _require_dtype("Reference(reduce_dtype=...)", self.reduce_dtype, float8=False)
        _freeze_names(self, "keep_dtype")


@dataclass(frozen=True)
class Precision:
    """Where the ranks may round more coarsely than the reference."""

    compute: torch.dtype | None = None
    reduce: torch.dtype | None = None
    optimizer: torch.dtype | None = None

    def __post_init__(self) -> None:
        _require_dtype("Precision(compute=...)", self.compute, float8=False)
        _require_dtype("Precision(reduce=...)", self.reduce, float8=True)
        _require_dtype("Precision(optimizer=...)", self.optimizer, float8=True)


@dataclass(frozen=True, kw_only=True)
class Options:
    """What is rarely touched. The API page of the manual describes each field."""

    seed: int = 0
    timeout: float = 120.0
    backend: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    fresh_interpreters: bool = False
    reuse_ranks: bool | None = None
    data_axes: Sequence[str] | None = None
    split: Callable[[Any, int], Sequence[Any]] | None = None
    init: Literal["same", "per_rank"] = "same"
    move_model: bool = True
    move_inputs: bool = True
    sync_each_micro_batch: bool = False
    set_to_none: bool = True
    replicated_buffers: Collection[str] = ()
    tolerances: Mapping[str, float] = field(default_factory=dict)
    waive: Collection[str] = ()
    writable: Collection[str | os.PathLike[str]] = ()
    verbose: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.seed, int) or not 0 <= self.seed < 2**63:
            raise ValueError(f"Options(seed=...) must be a whole number, 0 or more: {self.seed!r}.")
        if not isinstance(self.timeout, int | float) or not self.timeout > 0:
            raise ValueError(f"Options(timeout=...) must be seconds above 0: {self.timeout!r}.")
        if not _maps_names_to(self.env, str):
            raise TypeError(f"Options(env=...) must map strings to strings; got {self.env!r}.")
        if not _maps_names_to(self.tolerances, int, float) or not all(
            bound >= 0 for bound in self.tolerances.values()
        ):
            raise TypeError(
                "Options(tolerances=...) must map name patterns to relative errors of 0 or more, "
                f"as in {{'head.*': 1e-3}}; got {self.tolerances!r}."
            )
        require_callable("Options(split=...)", self.split, optional=True)
        _require_choice("Options(init=...)", self.init, ("same", "per_rank"))
        for name in ("data_axes", "replicated_buffers", "waive", "writable"):
            _freeze_names(self, name)
        if not all(isinstance(path, str | os.PathLike) and path != "" for path in self.writable):
            raise TypeError(f"Options(writable=...) must list paths; got {self.writable!r}.")
        for name in self.waive:
            _require_waivable(name)


def _require_waivable(waiver: object) -> None:
    name, colon, pattern = str(waiver).partition(":")
    if name == "unknown" and not pattern.strip("*"):
        raise ValueError(
            "To waive 'unknown' everywhere would hide nearly any fault. Name the tensors too, as "
            "in 'unknown:head.*'."
        )
    if colon and name in HEALTH_CHECKS + CAVEATS and name not in CAUSES:
        raise ValueError(f"Only a cause can be waived with a pattern, and {name!r} is none.")
    known = tuple(dict.fromkeys(HEALTH_CHECKS + CAVEATS + CAUSES))
    _require_choice("Each name in Options(waive=...)", name, known)


def reuses_ranks(options: Options) -> bool:
    if options.reuse_ranks is not None:
        return options.reuse_ranks
    return os.environ.get("GRADPARITY_REUSE_RANKS", "") not in ("", "0")


def require_callable(argument: str, value: object, *, optional: bool = False) -> None:
    if not callable(value) and not (optional and value is None):
        raise TypeError(f"{argument} must be a function; got {type(value).__name__}.")


def _maps_names_to(mapping: object, *kinds: type) -> bool:
    return isinstance(mapping, Mapping) and all(
        isinstance(key, str) and isinstance(value, kinds) for key, value in mapping.items()
    )


def _require_choice(argument: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{argument} must be one of {listed}; got {value!r}.")


def _require_dtype(argument: str, dtype: object, *, float8: bool) -> None:
    if dtype is None:
        return
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise TypeError(f"{argument} must be a floating dtype, such as torch.bfloat16: {dtype!r}.")
    if dtype.itemsize == 1 and not float8:
        raise ValueError(
            f"{argument} cannot be {dtype}. For float8 layers, give the reference the same "
            "layers with Reference(wrapper=...)."
        )


def _freeze_names(record: object, name: str) -> None:
    """Stores a field as a tuple. A lone string is one name, not a sequence of letters."""
    value = getattr(record, name)
    if isinstance(value, str | os.PathLike):
        value = [value]
    if value is not None:
        object.__setattr__(record, name, tuple(value))


def as_setup(wrapped: object, model: nn.Module) -> Setup:
    if isinstance(wrapped, Setup):
        return wrapped if wrapped.scaler is None else _with_scaler(wrapped)
    if wrapped is None or isinstance(wrapped, nn.Module):
        return Setup(model if wrapped is None else wrapped)
    raise TypeError(
        "dist_wrapper must return a module, a gradparity.Setup, or None if it works in place; "
        f"got {type(wrapped).__name__}."
    )


def _with_scaler(setup: Setup) -> Setup:
    """Fills in the parts of the step that the user has left to `setup.scaler`."""
    scaler = setup.scaler

    def backward(loss: torch.Tensor) -> None:
        scaler.scale(loss).backward()

    def step(model: nn.Module, given: Any) -> None:
        for optimizer in given if isinstance(given, list) else [given]:
            scaler.step(optimizer)
        scaler.update()

    return replace(
        setup,
        backward=setup.backward or (None if setup.forward_backward else backward),
        step=setup.step or step,
        grad_scale=setup.grad_scale or scaler.get_scale,
    )


@dataclass(frozen=True)
class Restart:
    """Kills the ranks as they reach update number `after`, counting from 0, and starts new ones.

    `world_size` is that of the new ranks, by default the same. The rest is for `check_parity`:
    another `mesh`, and `save(model, ctx)` and `load(model, ctx)` in place of
    `torch.distributed.checkpoint`.
    """

    after: int
    _: KW_ONLY
    world_size: int | None = None
    mesh: Mapping[str, int] | None = None
    save: Callable[..., Any] | None = None
    load: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "after", require_count("Restart(after=...)", self.after))
        if self.world_size is not None:
            size = require_count("Restart(world_size=...)", self.world_size)
            object.__setattr__(self, "world_size", size)
        require_callable("Restart(save=...)", self.save, optional=True)
        require_callable("Restart(load=...)", self.load, optional=True)
        if (self.save is None) != (self.load is None):
            raise TypeError(
                "Restart takes save and load together, since one reads what the other wrote."
            )


def as_restart(restart: object, steps: int | None) -> Restart | None:
    if restart is None:
        return None
    if not isinstance(restart, Restart):
        raise TypeError(f"restart must be a gradparity.Restart(after=...); got {restart!r}.")
    if steps is not None and restart.after >= steps:
        raise ValueError(
            f"Restart(after={restart.after}) leaves no update to check after the restart, with "
            f"steps={steps}. Make steps at least {restart.after + 1}."
        )
    return restart
