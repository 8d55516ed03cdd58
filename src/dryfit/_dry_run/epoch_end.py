"""Cuts a script's epoch short, so that what it does between epochs, such as evaluation, is seen."""

from typing import Any
from weakref import WeakSet

from dryfit._dry_run import torch_internals

_MAX_UPDATES_TO_END = 5  # a loop may have fetched batches ahead. One that goes on longer has no DataLoader


class EpochEnd:
    def __init__(self) -> None:
        self.was_reached = False
        self._open: WeakSet[Any] = WeakSet()
        self._cut: WeakSet[Any] = WeakSet()
        self._has_begun_another = False
        self._updates = 0
        torch_internals.around_next_batch(self._next_batch)

    def is_past(self) -> bool:
        """Call it after each update beyond the steps that were asked for. The first call ends the open DataLoaders."""
        if not self._updates:
            self._cut |= self._open
        self._updates += 1
        return self._has_begun_another or self._updates > _MAX_UPDATES_TO_END

    def _next_batch(self, fetch: Any, batches: Any) -> Any:
        if batches in self._cut:
            self._cut.remove(batches)  # persistent workers use one iterator for every epoch
            self.was_reached = True
            raise StopIteration
        self._open.add(batches)
        self._has_begun_another |= self.was_reached
        try:
            return fetch(batches)
        except StopIteration:
            self._open.discard(batches)
            raise
