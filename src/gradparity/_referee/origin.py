"""After a wrong loss or gradient, runs that step again to find the module where it starts."""

from collections.abc import Mapping, Sequence

from gradparity._findings import Finding, Origin
from gradparity._judge.assemble import Gathered
from gradparity._judge.distance import measure
from gradparity._judge.noise import Shake
from gradparity._judge.verdict import MARGIN, eps, first_bound
from gradparity._referee.match import Match
from gradparity._referee.replay import StepReplay
from gradparity._shards.snapshot import Piece, Pieces
from gradparity._train.tracing import Trace


class OriginFinder:
    """The reference must still stand where the failing step began."""

    def __init__(self, match: Match, replay: StepReplay, findings: Sequence[Finding]) -> None:
        self._match, self._replay, self._findings = match, replay, findings
        self._is_loss = findings[0].stage == "loss"

    def obstacle(self) -> str:
        """Why the ranks' modules cannot be watched, if they cannot."""
        if self._replay.is_compiled:
            return "hooks would change what is compiled"
        if "forward_backward" in self._match.overrides and not self._is_loss:
            return "Setup.forward_backward may scale or cut the backward pass in its own way"
        return ""

    def without_ranks(self, obstacle: str) -> Origin:
        if self._is_loss:
            return Origin(None, f"The modules' outputs could not be compared: {obstacle}.")
        origin = self._in_backward(self._replay.traced(0), wrong_outputs=set())
        detail = f"{origin.detail} Gradients between modules were not compared: {obstacle}."
        return Origin(origin.module, detail)

    def with_ranks(self, traces: Sequence[Trace]) -> Origin:
        layout, side = self._match.plan.layout, "outputs" if self._is_loss else "grads"
        wrong: set[str] = set()
        compared: set[str] = set()
        for dp_rank in reversed(range(layout.dp_size)):
            ranks = [r for r in range(len(traces)) if layout.dp_rank(r) == dp_rank]
            got = Gathered({rank: getattr(traces[rank], side) for rank in ranks}, layout)
            own = self._replay.traced(dp_rank)
            shaken = [getattr(self._replay.traced(dp_rank, Shake(0, s)), side) for s in (1, -1)]
            verdicts = self._differences(got, getattr(own, side), shaken)
            compared |= verdicts.keys()
            wrong |= {name for name, differs in verdicts.items() if differs}
        if self._is_loss:
            return _in_forward(own, wrong, compared)
        return self._in_backward(own, wrong, compared)

    def _differences(self, got: Gathered, own: Pieces, shaken: Sequence[Pieces]) -> dict[str, bool]:
        """Leaves out what cannot be lined up, such as a local shard of an activation."""
        verdicts = {}
        for name, piece in own.items():
            copies, want = got[name].copies if name in got else (), piece.data
            if (
                copies
                and want is not None
                and want.numel()
                and copies[0].tensor.shape == want.shape
            ):
                errors = [measure(copy.tensor, want) for copy in copies]
                floor = max(first_bound(want.dtype), eps(want.dtype)) * errors[0].size
                allowed = MARGIN * max(floor, *(_moved(trace, name, piece) for trace in shaken))
                verdicts[name] = any(not distance.error <= allowed for distance in errors)
        return verdicts

    def _in_backward(
        self, own: Trace, wrong_outputs: set[str], compared: frozenset[str] | set[str] = frozenset()
    ) -> Origin:
        wrong_params = {finding.name for finding in self._findings}
        last_right = None
        for kind, name in own.backward:
            if kind == "param" and name in wrong_params:
                module = name.rpartition(".")[0]
                return Origin(module, f"In backward order, the first wrong gradient is {name}.")
            if kind == "output" and name in wrong_outputs:
                return _between(last_right, name)
            last_right = name if kind == "output" and name in compared else last_right
        name = self._findings[0].name
        return Origin(name.rpartition(".")[0], f"The reference's backward never reaches {name}.")


def _moved(trace: Mapping[str, Piece], name: str, clean: Piece) -> float:
    moved = trace[name].data if name in trace else None
    if moved is None or clean.data is None or moved.shape != clean.data.shape:
        return 0.0
    return measure(moved, clean.data).error


def _in_forward(own: Trace, wrong: set[str], compared: set[str]) -> Origin:
    skipped = 0
    for name in own.outputs:
        if name in wrong:
            caveat = f" ({skipped} before it are sharded or cut, and were not compared)"
            detail = f"The first module whose output differs is {_called(name)}"
            return Origin(name, f"{detail}{caveat if skipped else ''}.")
        skipped += name not in compared
    if "" not in compared:
        return Origin(None, "The modules' outputs could not be compared: they are sharded or cut.")
    return Origin(
        None,
        "On each rank's first micro-batch the model's output is right, so look at the loss "
        "function and at how the losses of batches are combined.",
    )


def _between(last_right: str | None, first_wrong: str) -> Origin:
    if last_right is None:
        return Origin(
            None,
            f"The gradient is already wrong where backward starts, at the output of "
            f"{_called(first_wrong)}, so look at the loss and at how it is scaled.",
        )
    return Origin(
        last_right,
        f"In backward order, the gradient is right as it enters {_called(last_right)}, and wrong "
        f"as it reaches the output of {_called(first_wrong)}.",
    )


def _called(module: str) -> str:
    return repr(module) if module else "the model itself"
