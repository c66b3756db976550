"""Where a running program stands within an update.

[Note: Updates]
An *update* is one outermost `step` of any optimizer, or one that a `GradScaler` skips. Its *pass*
begins at the first call of a model after the update before. It begins again if the program changes
a weight before the first backward, as it does if it loads a checkpoint after a dry run, and with
each further batch of an evaluation. What changes before the pass is the update before's business.
"""

from dataclasses import dataclass, field
from enum import Enum, auto

from torch import Tensor

from gradparity._events import Call
from gradparity._shards.shard import Shard


class Phase(Enum):
    BETWEEN = auto()
    """After an update, and before the next pass."""
    FORWARD = auto()
    """Before the pass's first backward."""
    ACCUMULATING = auto()
    STEPPING = auto()


@dataclass
class Window:
    """What has been seen since the update before."""

    phase: Phase = Phase.BETWEEN
    changed: dict[str, Shard] = field(default_factory=dict)
    """The weights and buffers that were new, or had changed, when the pass began."""
    evaluated: dict[str, Shard] = field(default_factory=dict)
    """Statistics that calls between the updates have changed since. The pass starts from these."""
    calls: dict[int, Call] = field(default_factory=dict)
    reached: set[int] = field(default_factory=set)
    """The calls that have got a gradient."""
    penalised: set[int] = field(default_factory=set)
    """Those whose gradient is a part of the loss, so that no replay gives that of their inputs."""
    backwards: int = 0
    backward_line: str = ""
    losses: list[Tensor] = field(default_factory=list)
    drew_in_loop: bool = False
