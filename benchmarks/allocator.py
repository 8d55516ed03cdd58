"""Replays real CUDA allocator traces through dryfit's allocator, and compares every address and segment.

./run python benchmarks/allocator.py MEASUREMENTS
"""

import argparse
import json
from collections import deque
from pathlib import Path

from dryfit._estimate.allocator import MIB, Allocator, Block


class RecordedAddresses(Allocator):
    """An allocator that gives new segments their recorded addresses, since ties between blocks go by address."""

    def __init__(self, trace: dict) -> None:
        super().__init__()
        self.expected = deque((address, size) for kind, address, size in trace["events"] if kind == "S")
        self.segments = {tuple(segment) for segment in trace["initial_segments"]}
        self.live: dict[int, Block] = {}
        for address, size in trace["initial_segments"]:
            self._restore(address, size, sorted(b for b in trace["initial_blocks"] if address <= b[0] < address + size))

    def place_segment(self, size: int) -> int:
        address = self.expected.popleft()[0] if self.expected else 2**60 + super().place_segment(size)
        self.segments.add((address, size))
        return address

    def _restore(self, address: int, size: int, blocks: list[list]) -> None:
        pool = self.pool(is_small=size == 2 * MIB and all(requested <= MIB for _, requested, _ in blocks))
        rest: Block | None = Block(address, size, pool)
        starts = [block[0] for block in blocks] + [address + size]
        for (start, requested, block_size), following in zip(blocks, starts[1:], strict=True):
            if start > rest.address:
                gap, rest = rest, rest.split_off(start - rest.address)
                pool.add(gap)
            if block_size is None:  # in the large pool, a leftover of up to 1 MiB was never split off
                block_size = -(-requested // 512) * 512
                if not pool.is_small and following - start - block_size <= MIB:
                    block_size = following - start
            self.live[start], rest.is_free = rest, False
            rest = rest.split_off(block_size) if block_size < rest.size else None
        if rest is not None:
            pool.add(rest)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurements", type=Path)
    for path in sorted((parser.parse_args().measurements / "memory/allocator-traces").glob("*.json")):
        trace = json.loads(path.read_text())
        allocator = RecordedAddresses(trace)
        requests = matches = 0
        for kind, address, size in trace["events"]:
            if kind == "a":
                allocator.live[address] = allocator.allocate(size)
                requests += 1
                matches += allocator.live[address].address == address
            elif kind == "f":
                allocator.free(allocator.live.pop(address))
        same = allocator.segments == {tuple(segment) for segment in trace["final_segments"]}
        print(f"{path.stem}: {matches} of {requests} addresses; {len(allocator.segments)} segments, same: {same}")


if __name__ == "__main__":
    main()
