"""Decides where partial sums are all-reduced.

A partial sum may pass through linear ops, so the gradients that queries, keys and values send back are added up before
one all-reduce, and so are the outputs of a token's experts. Once an op needs the true value, the all-reduce is put at
the smallest tensor on the way there, and at the earliest of equal ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dryfit._ir.trace import Storage


class Reduction(NamedTuple):
    """An all-reduce of `storages[0]` once it is made. The other storages are computed from it, and so are whole too."""

    makers: Sequence[int]  # the op that made each storage. With none, it comes just before the op that needs it
    storages: Sequence[int]


@dataclass
class _Chain:
    """Partial storages, each computed from the one before. The first is the best one to all-reduce."""

    makers: list[int]
    storages: list[int]


class PartialSums:
    def __init__(self, storages: Sequence[Storage]) -> None:
        self._storages = storages
        self._chains: dict[int, _Chain] = {}

    def record(self, index: int, output: int, sources: Sequence[int] = ()) -> None:
        """Note that op `index` made a partial output, from these partial inputs or from sharded ones."""
        chain = self._chains.get(sources[0]) if len(sources) == 1 else None
        if chain is not None and self._storages[output].nbytes >= self._storages[chain.storages[0]].nbytes:
            chain.makers.append(index)
            chain.storages.append(output)
        else:
            for source in sources:
                self._close(source)
            chain = _Chain([index], [output])
        self._chains[output] = chain

    def reduce(self, storage: int) -> Reduction:
        """Return the cheapest all-reduce that makes a partial storage whole."""
        chain = self._close(storage)
        return Reduction((), (storage,)) if chain is None else Reduction(chain.makers, chain.storages)

    def _close(self, storage: int) -> _Chain | None:
        chain = self._chains.get(storage)
        for member in chain.storages if chain else ():
            self._chains.pop(member, None)
        return chain
