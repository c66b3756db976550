"""The `setup` stage: the ranks must start as the reference does."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from gradparity._findings import Finding
from gradparity._judge.assemble import Gathered
from gradparity._judge.bits import same_bits
from gradparity._judge.compare import compare
from gradparity._judge.setup import Expected, structure_findings
from gradparity._judge.tolerance import exactly
from gradparity._judge.verdict import eps
from gradparity._randomness import derive_seed
from gradparity._referee.match import Match
from gradparity._shards.snapshot import Snapshot
from gradparity._train.step import build_model
from gradparity._wording import some


def judge_setup(match: Match, snapshots: Sequence[Snapshot]) -> list[Finding]:
    plain, facts = match.reference.plain, [s.setup for s in snapshots if s.setup is not None]
    match.overrides = frozenset().union(*(setup.overrides for setup in facts))
    match.buffers = [snapshot.buffers for snapshot in snapshots]
    match.attributes = [plain.attributes()] * match.plan.layout.dp_size
    got = match.gathered({**(s.tensors or {}), **s.buffers} for s in snapshots)
    own = plain.values() | plain.buffers()
    dtypes = {name: tensor.dtype for name, tensor in own.items()}
    expected = Expected(match.reference.facts(), dtypes, match.plan.precision.optimizer)
    _require_own_init_on_meta(match)
    found = structure_findings(expected, facts, got)
    want = _starts(match, got, {n: t for n, t in own.items() if n not in found})
    results = compare(got, want, partial(exactly, want))
    found |= {f.name: f for f in match.conclude("setup", 0, results, got, want, match.clues())}
    if not found:
        match.follow(match.gathered(snapshot.tensors for snapshot in snapshots))
    return [found[name] for name in dict.fromkeys([*own, *found]) if name in found]


def _require_own_init_on_meta(match: Match) -> None:
    if match.reference.on_meta and "own_init" not in match.overrides:
        raise ValueError(
            f"ref_builder left tensors on the meta device ({some(match.reference.on_meta)}), so "
            "the reference has no weights. Initialise them in the wrapper and return "
            "Setup(model, own_init=True), or build real weights and move them to meta there."
        )


def _starts(match: Match, got: Gathered, own: dict[str, Tensor]) -> dict[str, Tensor]:
    """What each tensor should be on the ranks: its own value, unless the wrapper may choose one."""
    plain, ranks = match.reference.plain, got.tensors()
    chosen = [name for name in own if name in ranks] if "own_init" in match.overrides else []
    constants = _constant_buffers(match, got, own) if chosen else set()
    for name in chosen:
        if name not in constants and got[name].copies and ranks[name].shape == own[name].shape:
            own[name].copy_(ranks[name])
    match.card.note(
        "The wrapper initialised the model, so these buffers, which no checkpoint restores, were "
        "taken on trust: {}.",
        (name for name in chosen if name in plain.transient_buffers() - constants),
    )
    if (storage := match.plan.precision.optimizer) is not None:
        for name in own:
            if any(p.data is not None and p.data.dtype == storage for _, p in got[name].pieces):
                own[name], match.storage_grain = own[name].to(storage), eps(storage)
    return own


def _constant_buffers(match: Match, got: Gathered, own: dict[str, Tensor]) -> set[str]:
    """Buffers that no checkpoint holds and no seed changes: an initialisation must keep these."""
    reference, options = match.reference, match.plan.options
    names = (reference.plain.transient_buffers() & own.keys()) - set(reference.on_meta)
    changed = [
        name
        for name in names
        if not all(same_bits(copy.tensor, own[name].cpu()) for copy in got[name].copies)
    ]
    if not changed:
        return names
    seed = derive_seed(options.seed, "another")
    other = dict(build_model(reference.recipe, seed, reference.device, move=True).named_buffers())
    return names - {n for n in changed if n in other and not same_bits(other[n], own[n])}
