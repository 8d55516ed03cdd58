"""Records what this rank exchanges with the others, as the collectives that the estimator times."""

from collections.abc import Sequence
from functools import cache
from itertools import takewhile

from dryfit._dry_run.ranks.streams import NO_TOKEN, Streams
from dryfit._dry_run.script_log import ScriptLog
from dryfit._ir.collectives import CollectiveName, storable_collective
from dryfit._ir.trace import Kernel


class Links:
    def __init__(self, log: ScriptLog, streams: Streams) -> None:
        self.is_used = False
        self._log, self.streams = log, streams
        self._awaited: dict[int, int] = {}  # by token, the op of each collective that the default stream began

    def exchange(self, name: CollectiveName, nbytes: int, ranks: Sequence[int], *, is_async: bool = False) -> int:
        """Record a collective among these ranks. Return its token, for `wait`."""
        log, stream = self._log, self.streams.current
        if len(ranks) < 2:
            return NO_TOKEN
        self.is_used = True
        token, is_on_side = log.add_empty_storage(), stream is not self.streams.default
        log.append(_kernel(name, nbytes, len(ranks), (max(ranks) - min(ranks)) // (len(ranks) - 1)), ())
        log.ops[-1].writes = (token,)
        if is_async or is_on_side:
            log.ops[-1].stream = "communication"
        if is_on_side and name == "all_gather":  # as FSDP's, which the host issues long before the GPU gets there
            log.early_starts[len(log.ops) - 1] = max(stream.ready_at, next(reversed(log.sync_lines), 0) + 1)
        if not is_async:
            stream.token = token if is_on_side else stream.token
        elif not is_on_side:
            self._awaited[token] = len(log.ops) - 1
        return token

    def wait(self, token: int) -> None:
        """Make the current stream wait for a collective. One that nothing ran beside did not overlap after all."""
        ops, index = self._log.ops, self._awaited.pop(token, None)
        if index is not None and self.streams.current is self.streams.default:
            idle = takewhile(lambda later: ops[later].kernel.trait in ("marker", "view"), range(index + 1, len(ops)))
            if sum(1 for _ in idle) == len(ops) - index - 1:
                ops[index].stream = "compute"
                return
        self.streams.wait_for(token)


@cache
def _kernel(name: CollectiveName, nbytes: int, ranks: int, stride: int) -> Kernel:
    return storable_collective(name, nbytes, ranks, stride)
