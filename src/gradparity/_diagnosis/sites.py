"""Judges each site of the reference's trace against the ranks that had the same data.

[Note: Doubtful sites]
A local tensor may rightly be unlike the reference's: a part of a sum, the tokens of one expert, a
gradient that is divided later. A fault spreads, and such a difference does not. So where the layout
is in doubt, a site counts as wrong only if something that is computed from it is wrong too.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor

from gradparity._diagnosis import alignment
from gradparity._diagnosis.alignment import Match, Parts
from gradparity._diagnosis.trace import Site, Trace, is_within
from gradparity._mesh import Layout
from gradparity._shards.shard import Shard
from gradparity._tolerance.compare import MARGIN, eps, first_bound

FIRST_BOUND = MARGIN * first_bound(torch.float32)
_ALL_CALLS = 1 << 30  # so many that `join_last_calls` leaves none out


@dataclass(frozen=True, kw_only=True)
class Sides:
    """One pass of the reference, and the ranks that together should have made the same."""

    reference: Trace
    """The reference's trace."""
    ranks: Mapping[int, Trace]
    perturbed: Callable[[], Iterable[Trace]]
    layout: Layout
    micro_batches: int
    is_cut: bool
    """Whether the ranks may split, stage or scale the pass in a way of their own."""
    ranks_exchange_rows: bool
    _allowed: dict[tuple[Site, bool], float] = field(default_factory=dict)

    @cached_property
    def values(self) -> dict[Site, Match]:
        return self._matches(False, 1.0)

    @cached_property
    def grads(self) -> dict[Site, Match]:
        return self._matches(True, self.grad_factor)

    @cached_property
    def grad_factor(self) -> float:
        """The ratio of the ranks' gradient to the reference's, where backward starts.

        It need not be 1: a pipeline, for one, divides only at the end.
        """
        if not self.is_cut:
            return 1.0
        for site in reversed(self.reference.values):
            pair = self.pair(site, True)
            if pair is None:
                continue
            fits = []
            for guess in (1.0, alignment.typical_ratio(*pair)):
                found = self._match(*pair, guess)
                if found is None:
                    continue
                factor = guess
                if found.form != "replicas":
                    factor *= 1 + found.distance.offset
                fits.append((min(found.error, found.as_sum), factor))
            if fits:
                _, factor = min(fits)
                return factor if 0 < factor < math.inf else 1.0
        return 1.0

    @cached_property
    def consumers(self) -> dict[Site, list[Site]]:
        found: dict[Site, list[Site]] = {site: [] for site in self.reference.values}
        for site, sources in self.reference.sources.items():
            for source in sources:
                found[source].append(site)
        return found

    def is_off(self, site: Site, is_grad: bool, error: float | None = None) -> bool:
        """Whether `error`, by default the site's, is more than rounding explains."""
        matches = self.grads if is_grad else self.values
        if error is None:
            error = matches[site].error if site in matches else 0.0
        # The first test spares the perturbed passes for most sites.
        return error > FIRST_BOUND and error > self._allowed_error(site, is_grad)

    def _allowed_error(self, site: Site, is_grad: bool) -> float:
        if not self._allowed:
            for trace in self.perturbed():
                self._measure_noise(trace)
                del trace  # before the next pass runs
        return self._allowed.get((site, is_grad), FIRST_BOUND)

    def wrong_values(self, all_doubtful: bool) -> list[Site]:
        """The sites with a wrong value, in the order of forward. See [Note: Doubtful sites]."""
        spreads: dict[Site, bool] = {}
        for site in reversed(self.reference.values):
            later = [spreads.get(consumer, True) for consumer in self.consumers[site]]
            if site not in self.values:
                spreads[site] = any(later) or not later
            else:
                is_sure = not (later and (all_doubtful or self._is_doubtful(site)))
                spreads[site] = self.is_off(site, False) and (is_sure or any(later))
        return [site for site in self.values if spreads[site]]

    def wrong_grads(self, wrong_params: Set[str]) -> set[Site]:
        """The sites whose gradient is wrong, and reaches one of `wrong_params`."""
        spreads: dict[Site, bool] = {}
        for site in self.reference.values:
            params = set(self.reference.params[site])
            # A wrong gradient here would have spoilt those of the parameters just before it.
            reaches = bool(params & wrong_params) or (
                not (self.is_cut and params) and any(map(spreads.get, self.reference.sources[site]))
            )
            spreads[site] = reaches and (site not in self.grads or self.is_off(site, True))
        return {site for site in self.grads if spreads[site]}

    def unseen_outputs(self) -> list[str]:
        """The modules with an output that was not shown to be right."""
        sites = (site for site in self.reference.values if site.side == "output")
        return list(dict.fromkeys(s.module for s in sites if not self._is_shown_right(s)))

    def only_passes_on(self, site: Site) -> bool:
        """Whether no rank has this container's output, and it is just that of its last child."""
        values = self.reference.values
        sources = self.reference.sources[site]
        is_made = any(self._has_all_of(trace, site) for trace in self.ranks.values())
        return not is_made and any(values[s] is values[site] for s in sources)

    def pair(self, site: Site, is_grad: bool) -> tuple[Parts, Tensor] | None:
        """The ranks' parts and the reference's tensor at a site, if both sides have it."""
        count = self.reference.calls[site.module]
        ranks = {r: trace for r, trace in self.ranks.items() if self._has_all_of(trace, site)}
        expected = _tensor(self.reference, site, is_grad)
        if expected is None or not ranks:
            return None
        if any(trace.calls[site.module] != count for trace in ranks.values()):
            return self._pair_over_calls(ranks, site, is_grad, expected)
        parts = self._parts(ranks, site._replace(call=site.call - count), is_grad, expected)
        return (parts, expected) if parts else None

    def _pair_over_calls(
        self, ranks: Mapping[int, Trace], site: Site, is_grad: bool, like: Tensor
    ) -> tuple[Parts, Tensor] | None:
        """Joins each side's tensors of all micro-batches, where the ranks make other calls."""
        count = self.reference.calls[site.module]
        per_forward = max(count // self.micro_batches, 1)
        first = site.call % per_forward
        fewest = min(trace.calls[site.module] for trace in ranks.values())
        rank_calls = [
            self._parts(ranks, site._replace(call=from_end), is_grad, like)
            for from_end in reversed(range(first - per_forward, -fewest - 1, -per_forward))
        ]
        if not rank_calls or not rank_calls[-1]:
            return None
        expected_calls = []
        for call in range(first, count, per_forward):
            tensor = _tensor(self.reference, site._replace(call=call), is_grad)
            if tensor is not None:
                expected_calls.append(tensor)
        some_part = next(iter(rank_calls[-1].values()))
        expected = alignment.join_last_calls(expected_calls, some_part, _ALL_CALLS)
        parts = {}
        for rank in rank_calls[-1]:
            calls = [by_rank[rank] for by_rank in rank_calls if rank in by_rank]
            joined = alignment.join_last_calls(calls, like, len(expected_calls))
            if joined is not None:
                parts[rank] = joined
        return (parts, expected) if parts and expected is not None else None

    def _parts(
        self, ranks: Mapping[int, Trace], from_end: Site, is_grad: bool, like: Tensor
    ) -> Parts:
        """The ranks' parts of one call. `from_end.call` is negative, as an index from the end."""
        shards: dict[int, Shard] = {}
        for rank, trace in ranks.items():
            call = from_end.call + trace.calls[from_end.module]
            site = from_end._replace(call=self._with_same_input(trace, from_end.module, call))
            if shard := (trace.grads if is_grad else trace.values).get(site):
                shards[rank] = shard
        return alignment.parts_of(shards, self.layout, like.device)

    def _with_same_input(self, trace: Trace, module: str, call: int) -> int:
        """The rank's call that has the input of the reference's `call`, or else `call` itself.

        The order of the calls may differ, as in a loop over a set.
        """
        count = self.reference.calls[module]
        expected = _tensor(self.reference, Site("input", module, call, 0), False)
        if count == 1 or trace.calls[module] != count or expected is None:
            return call
        for other in (call, *range(count)):
            actual = _tensor(trace, Site("input", module, other, 0), False)
            if actual is not None and actual.shape == expected.shape and expected.numel():
                distance = alignment.distance_of(actual.to(expected.device), expected)
                if alignment.relative(distance) <= max(FIRST_BOUND, eps(expected.dtype)):
                    return other
        return call

    def _has_all_of(self, trace: Trace, site: Site) -> bool:
        """Whether this rank's tensor at the site is the one that the reference has there.

        A container that is cut into stages has its input on one rank, and its output on another.
        """
        inner = self._ends.get((site.side, site.module), site.module)
        is_elsewhere = not trace.calls[inner] and any(t.calls[inner] for t in self.ranks.values())
        return bool(trace.calls[site.module]) and not is_elsewhere

    @cached_property
    def _ends(self) -> dict[tuple[str, str], str]:
        """For each container, the first module that it calls and the last."""
        ends: dict[tuple[str, str], str] = {}
        for first, second in pairwise(self.reference.values):
            if first.side == second.side and first.module != second.module:
                outer, inner = (first, second) if first.side == "input" else (second, first)
                if is_within(inner.module, outer.module):
                    ends[first.side, outer.module] = inner.module
        return ends

    def _matches(self, is_grad: bool, factor: float) -> dict[Site, Match]:
        matches = {}
        for site in self.reference.values:
            pair = self.pair(site, is_grad)
            if pair is None:
                continue
            if found := self._match(*pair, factor):
                matches[site] = found
        return matches

    def _match(self, parts: Parts, expected: Tensor, factor: float) -> Match | None:
        if factor != 1:
            parts = {rank: part / factor for rank, part in parts.items()}
        return alignment.match(parts, expected, self.layout)

    def _is_doubtful(self, site: Site) -> bool:
        counts = {trace.calls[site.module] for trace in self.ranks.values()} - {0}
        is_alike = self.values[site].form == "whole" and counts == {
            self.reference.calls[site.module]
        }
        return site.side == "input" or not is_alike or self.ranks_exchange_rows

    def _is_shown_right(self, site: Site) -> bool:
        if (found := self.values.get(site)) is None:
            data = self.reference.values[site].data
            return self.only_passes_on(site) or data is None or not data.numel()
        return not self.is_off(site, False, min(found.error, found.as_sum))

    def _measure_noise(self, moved: Trace) -> None:
        for site in self.reference.values:
            for is_grad in (False, True):
                clean = _tensor(self.reference, site, is_grad)
                other = _tensor(moved, site, is_grad)
                if clean is None or not clean.numel():
                    continue
                # Another shape means that rounding has sent a token to another expert.
                noise = math.inf
                if other is not None and other.shape == clean.shape:
                    noise = alignment.relative(alignment.distance_of(other, clean))
                least = max(FIRST_BOUND, self._allowed.get((site, is_grad), 0.0))
                self._allowed[site, is_grad] = max(least, MARGIN * noise, 2 * eps(clean.dtype))


def _tensor(trace: Trace, site: Site, is_grad: bool) -> Tensor | None:
    shard = (trace.grads if is_grad else trace.values).get(site)
    return None if shard is None else shard.data
