"""The records that a report is made of."""

from dataclasses import dataclass

STAGES = (
    "setup",
    "restart",
    "collectives",
    "data",
    "forward",
    "loss",
    "grad",
    "after_backward",
    "update",
    "after_step",
    "buffer",
    "result",
    "replicas",
)


@dataclass(frozen=True)
class Finding:
    """One tensor that fails.

    `error` and `tolerance` are relative to the size of the reference's tensor. In the `update`
    stage they are those of the worst element, in last places of its dtype.
    """

    stage: str
    step: int
    name: str
    ranks: tuple[int, ...]
    error: float
    tolerance: float
    cause: str
    factor: float | None = None
    detail: str = ""


@dataclass(frozen=True)
class Comparison:
    """One tensor that was compared, whether it passed or not. `digest` is of the ranks' value."""

    stage: str
    step: int
    name: str
    error: float
    tolerance: float
    digest: str
    resolution: float | None = None
    """The largest error of any shape that could have passed, relative to the tensor's norm or,
    in an update, to the norm of its change. `None` where that is zero, or was not recorded."""

    @property
    def ratio(self) -> float:
        """Error ÷ tolerance. Above 1, the tensor fails."""
        if not self.error:
            return 0.0
        return self.error / self.tolerance if self.tolerance else float("inf")


@dataclass(frozen=True)
class Sharpness:
    """The smallest wrong factor, as `|factor - 1|`, that the gradients would have shown.

    `best` holds for a fault in all of them, `worst` for a fault in the `bluntest` one alone.
    """

    best: float
    worst: float
    bluntest: str


@dataclass(frozen=True)
class Exemption:
    """Tensors that were not held to the usual rule in one stage, and the evidence for that."""

    kind: str
    stage: str
    steps: tuple[int, ...]
    names: tuple[str, ...]
    evidence: str


@dataclass(frozen=True)
class Origin:
    """Where a wrong loss or gradient starts. `module` is `None` if none can be named."""

    module: str | None
    detail: str
