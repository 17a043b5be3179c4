"""Which derivatives can be other than zero: the chain rule, over boolean sparse matrices."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse

from caspar.compiler.autodiff.stages import Derivatives
from caspar.compiler.structure.known_values import KnownValues
from caspar.execution.data import Data
from caspar.ir.scalar.node import Node
from caspar.ir.stages import Loop, Source, Stage, stages

Pattern: TypeAlias = Any  # a boolean csr_array, in which + is "or"
#: A derivative in a template, and the two places that it links, each an index into a source.
Link: TypeAlias = tuple[Node, Source, Node, Source, Node]


class Patterns:
    """The patterns of the derivatives of `target` by the step of `derivatives`."""

    def __init__(self, target: Stage, derivatives: Derivatives, data: Data) -> None:
        self.target, self.derivatives, self.step = target, derivatives, derivatives.step
        self._unknowns = KnownValues(data)
        self._stages = [stage for stage in stages([target]) if derivatives.is_active(stage)]
        self._sizes = {source: data.size(source.size) for source in (target, self.step, *self._stages)}
        self._entries = {rule: list(derivatives.entries(rule)) for stage in self._stages for rule in stage.rules}
        #: For each stage, its own Jacobian by each source that it reads.
        self._local: dict[Source, dict[Source, Pattern]] = {}
        for stage in self._stages:
            found: list[Any] = []
            for rule in stage.rules:
                found += self._places(
                    rule.loops, [(s, stage, i, x.value, x.args[0]) for i, x, s in self._entries[rule]]
                )
            self._local[stage] = {source: pattern for (_, source), pattern in self._gathered(found).items()}

    def jacobian(self) -> Pattern:
        """Propagated from the narrower end: the sum of a running sum then has no dense triangle on the way."""
        rows, columns = self._sizes[self.target], self._sizes[self.step]
        if rows <= columns:
            pattern = self._backward(_identity(rows)).get(self.step)
        else:
            pattern = self._forward([self.target]).get(self.target)
        return _empty(rows, columns) if pattern is None else pattern

    def hessian(self) -> Pattern:
        """The union over the target's entries: Σ Jᵀ·H·J, with each rule's own H and the J of what it reads."""
        live = self._backward(sparse.csr_array(np.ones((1, self._sizes[self.target]), bool)))
        found = (pair for stage in self._stages if stage in live for pair in self._second_derivatives(stage, live))
        second_derivatives = self._gathered(found)
        jacobians = self._forward([source for pair in second_derivatives for source in pair])
        pattern = _empty(self._sizes[self.step], self._sizes[self.step])
        for (a, b), local in second_derivatives.items():
            pattern = pattern + jacobians[a].T @ local @ jacobians[b]
        return pattern + pattern.T

    def _second_derivatives(self, stage: Stage, live: dict[Source, Pattern]) -> Iterator[tuple[Any, np.ndarray]]:
        reaches_target = live[stage].toarray()[0]
        for rule in stage.rules:
            entries = self._entries[rule]
            rows = self.derivatives.partials([partial for _, _, partial in entries])
            second = [
                (i, a, b, h) for (i, a, _), row in zip(entries, rows) for b, h in row.items() if a.serial <= b.serial
            ]
            links = [(h, a.value, a.args[0], b.value, b.args[0]) for _, a, b, h in second]
            yield from self._places(rule.loops, links, [i for i, *_ in second], reaches_target)

    def _places(
        self, loops: Sequence[Loop], links: Sequence[Link], written: Sequence[Node] = (), wanted: Any = None
    ) -> Iterator[tuple[tuple[Source, Source], np.ndarray]]:
        """The positions that each link joins, in the rows where it can be nonzero and its entry is wanted."""
        roots = [*(node for link in links for node in link[::2]), *written]
        for values in self._unknowns.rows(roots, loops) if links else ():
            for k, (_, a, _, b, _) in enumerate(links):
                derivative, i, j = values[3 * k : 3 * k + 3]
                keep = derivative != 0
                if written and wanted.size:
                    index = values[3 * len(links) + k]
                    keep &= np.isnan(index) | wanted[np.fmax(index, 0).astype(np.int64)]
                yield (a, b), _anywhere(np.array([i[keep], j[keep]]), self._sizes[a], self._sizes[b])

    def _gathered(self, found: Iterable[tuple[Any, np.ndarray]]) -> dict[tuple[Source, Source], Pattern]:
        pieces: dict[tuple[Source, Source], list[np.ndarray]] = {}
        for pair, places in found:
            pieces.setdefault(pair, []).append(places)
        patterns = {}
        for (a, b), piece in pieces.items():
            i, j = np.concatenate(piece, axis=1)
            patterns[a, b] = sparse.csr_array((np.ones(len(i), bool), (i, j)), (self._sizes[a], self._sizes[b]))
        return patterns

    def _forward(self, wanted: Sequence[Source]) -> dict[Source, Pattern]:
        """The Jacobians by the step."""
        patterns = {self.step: _identity(self._sizes[self.step])}
        for stage in filter(self.derivatives.is_active, stages(wanted)):
            local = self._local[stage]
            products = (partials @ patterns[source] for source, partials in local.items() if source is not stage)
            pattern = sum(products, _empty(self._sizes[stage], self._sizes[self.step]))
            patterns[stage] = _closure(local[stage], pattern) if stage in local else pattern
        return patterns

    def _backward(self, weights: Pattern) -> dict[Source, Pattern]:
        """weights · (the Jacobian of the target by each source)."""
        patterns: dict[Source, Pattern] = {self.target: weights}
        for stage in reversed(self._stages):
            local = self._local[stage]
            if stage in patterns:
                if stage in local:
                    patterns[stage] = _closure(local[stage].T, patterns[stage].T).T
                for source in local.keys() - {stage}:
                    product = patterns[stage] @ local[source]
                    patterns[source] = patterns[source] + product if source in patterns else product
        return patterns


def _anywhere(places: np.ndarray, *sizes: int) -> np.ndarray:
    """Integer positions. An index that depends on a symbol (NaN) may be any."""
    for k, size in enumerate(sizes):
        unknown = np.isnan(places[k])
        if unknown.any():
            spread = np.repeat(places[:, unknown], size, axis=1)
            spread[k] = np.tile(np.arange(size), unknown.sum())
            places = np.hstack([places[:, ~unknown], spread])
    return places.astype(np.int32 if max(sizes) < 2**31 else np.int64)


def _closure(step: Pattern, pattern: Pattern) -> Pattern:
    """(1 + L + L² + ...)·P of a recurrence, as (1 + L)(1 + L²)(1 + L⁴)...·P. L is strictly triangular, so this ends."""
    while step.nnz:
        pattern, step = pattern + step @ pattern, step @ step
    return pattern


def _identity(n: int) -> Pattern:
    return sparse.eye_array(n, dtype=bool, format="csr")


def _empty(rows: int, columns: int) -> Pattern:
    return sparse.csr_array((rows, columns), dtype=bool)
