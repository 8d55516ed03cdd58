"""Simulates PyTorch's CUDA caching allocator, with its default settings or with expandable segments."""

import math
from bisect import bisect_left, bisect_right, insort
from collections import defaultdict

from dryfit._base.rounding import rounded_up

MIB = 2**20
_MIN_BLOCK_BYTES = 512
_LARGEST_SMALL_REQUEST = MIB
_SMALL_SEGMENT = 2 * MIB
_MEDIUM_SEGMENT = 20 * MIB
_SMALLEST_OWN_SEGMENT = 10 * MIB
_ADDRESS_RANGE = 2**80  # of an expandable segment: more than any run can ask for


class OutOfMemory(Exception):
    """Raised when a request cannot be met within the capacity, even after the cache is emptied."""

    pass


def rounded_bytes(nbytes: int) -> int:
    """Return the size that a request is rounded up to."""
    return nbytes + -nbytes % _MIN_BLOCK_BYTES


def unsplit_bytes(nbytes: int) -> int:
    """Return the rest of a large request's own segment, where that is too small to be split off for another."""
    rest = -nbytes % _SMALL_SEGMENT
    return rest if nbytes >= _SMALLEST_OWN_SEGMENT and rest <= _LARGEST_SMALL_REQUEST else 0


class Pool:
    """The free blocks of one size class on one stream, ordered by size and then by address."""

    def __init__(self, is_small: bool, min_split_bytes: int) -> None:
        self.is_small = is_small
        self.min_split_bytes = min_split_bytes  # the smallest rest that is split off a block
        self.free: list[tuple[int, int, Block]] = []

    def add(self, block: "Block") -> None:
        insort(self.free, (block.size, block.address, block))


class Block:
    """A contiguous part of one segment, linked to its neighbours in that segment."""

    __slots__ = ("address", "following", "is_free", "pool", "preceding", "size")

    def __init__(self, address: int, size: int, pool: Pool) -> None:
        self.address = address
        self.size = size
        self.pool = pool
        self.is_free = True
        self.preceding: Block | None = None
        self.following: Block | None = None

    def split_off(self, size: int) -> "Block":
        """Keep `size` bytes, and return the rest."""
        rest = Block(self.address + size, self.size - size, self.pool)
        rest.preceding, rest.following = self, self.following
        if self.following is not None:
            self.following.preceding = rest
        self.following, self.size = rest, size
        return rest

    def absorb(self, following: "Block") -> None:
        """Merge the following block into this one."""
        self.size += following.size
        self.following = following.following
        if self.following is not None:
            self.following.preceding = self


class Allocator:
    """The default allocator. Ties between equal blocks go to the oldest segment, which has the lowest address."""

    def __init__(self, capacity_bytes: float = math.inf) -> None:
        self.capacity_bytes = capacity_bytes
        self.allocated_bytes = 0
        self.reserved_bytes = 0
        self.peak_reserved_bytes = 0
        self.retries = 0
        self._pools: dict[tuple[bool, int], Pool] = {}
        self._next_address = 0

    def allocate(self, nbytes: int, stream: int = 0) -> Block:
        """Take the smallest free block that is large enough, or else a new segment."""
        size = nbytes + -nbytes % _MIN_BLOCK_BYTES
        is_small = size <= _LARGEST_SMALL_REQUEST
        pool = self._pools.get((is_small, stream)) or self.pool(is_small, stream)
        position = bisect_left(pool.free, (size,))
        block = pool.free.pop(position)[2] if position < len(pool.free) else self._new_segment(pool, size)
        if block.size - size >= pool.min_split_bytes:  # a leftover that is not split off counts as allocated
            pool.add(block.split_off(size))
        block.is_free = False
        self.allocated_bytes += block.size
        return block

    def free(self, block: Block) -> None:
        """Return a block to its pool, merged with any free neighbours."""
        self.allocated_bytes -= block.size
        block.is_free = True
        free, following, preceding = block.pool.free, block.following, block.preceding
        if following is not None and following.is_free:
            del free[bisect_left(free, (following.size, following.address))]
            block.absorb(following)
        if preceding is not None and preceding.is_free:
            del free[bisect_left(free, (preceding.size, preceding.address))]
            preceding.absorb(block)
            block = preceding
        insort(free, (block.size, block.address, block))

    def pool(self, is_small: bool, stream: int = 0) -> Pool:
        """Return the pool for a size class and a stream, creating it on first use."""
        if (is_small, stream) not in self._pools:
            self._pools[is_small, stream] = Pool(is_small, self._min_split_bytes(is_small))
        return self._pools[is_small, stream]

    def empty_cache(self) -> None:
        """Release the segments that are wholly free."""
        for pool in self._pools.values():
            self.reserved_bytes -= sum(size for size, _, block in pool.free if _is_whole_segment(block))
            pool.free = [entry for entry in pool.free if not _is_whole_segment(entry[2])]

    def _min_split_bytes(self, is_small: bool) -> int:
        return _MIN_BLOCK_BYTES if is_small else _LARGEST_SMALL_REQUEST + 1

    def _new_segment(self, pool: Pool, size: int) -> Block:
        if pool.is_small:
            size = _SMALL_SEGMENT
        else:
            size = _MEDIUM_SEGMENT if size < _SMALLEST_OWN_SEGMENT else rounded_up(size, 2 * MIB)
        if self.reserved_bytes + size > self.capacity_bytes:
            self._retry()
        self._reserve(size)
        return Block(self.place_segment(size), size, pool)

    def place_segment(self, size: int) -> int:
        """Return the address of a new segment."""
        self._next_address += size
        return self._next_address - size

    def _retry(self) -> None:
        self.retries += 1
        self.empty_cache()

    def _reserve(self, size: int) -> None:
        if self.reserved_bytes + size > self.capacity_bytes:
            raise OutOfMemory
        self.reserved_bytes += size
        self.peak_reserved_bytes = max(self.peak_reserved_bytes, self.reserved_bytes)


class PageSet:
    """A set of page numbers. It is stored as intervals, since a model that does not fit may ask for petabytes."""

    def __init__(self) -> None:
        self._edges: list[int] = []  # each run's first page, and the page after its last

    def count(self, first: int, end: int) -> int:
        """Return how many pages from `first` up to `end` are in the set."""
        start, stop = bisect_right(self._edges, first), bisect_left(self._edges, end)
        # An odd position lies inside a run, which is then clipped to the range.
        edges = ([first] if start % 2 else []) + self._edges[start:stop] + ([end] if stop % 2 else [])
        return sum(edges[1::2]) - sum(edges[::2])

    def put(self, first: int, end: int, is_mapped: bool) -> None:
        """Add the pages from `first` up to `end` if `is_mapped`, and otherwise remove them."""
        start, stop = bisect_left(self._edges, first), bisect_right(self._edges, end)
        opening = [first] if start % 2 != is_mapped else []
        closing = [end] if stop % 2 != is_mapped else []
        self._edges[start:stop] = opening + closing


class ExpandableAllocator(Allocator):
    """The allocator with expandable segments: each pool is one address range, with pages only where blocks were."""

    def __init__(self, capacity_bytes: float = math.inf) -> None:
        super().__init__(capacity_bytes)
        self._mapped: defaultdict[Pool, PageSet] = defaultdict(PageSet)

    def allocate(self, nbytes: int, stream: int = 0) -> Block:
        block = super().allocate(nbytes, stream)
        page_bytes, mapped = _page_bytes(block.pool), self._mapped[block.pool]
        first, end = block.address // page_bytes, rounded_up(block.address + block.size, page_bytes) // page_bytes
        try:
            if block.size > self.capacity_bytes:
                raise OutOfMemory
            missing_bytes = (end - first - mapped.count(first, end)) * page_bytes
            if self.reserved_bytes + missing_bytes > self.capacity_bytes:
                self._retry()
            self._reserve(missing_bytes)
        except OutOfMemory:
            self.free(block)
            raise
        mapped.put(first, end, True)
        return block

    def empty_cache(self) -> None:
        """Unmap the pages that lie wholly inside a free block."""
        for pool, mapped in self._mapped.items():
            page_bytes = _page_bytes(pool)
            for size, address, _ in pool.free:
                first, end = rounded_up(address, page_bytes) // page_bytes, (address + size) // page_bytes
                if first < end:
                    self.reserved_bytes -= mapped.count(first, end) * page_bytes
                    mapped.put(first, end, False)

    def _min_split_bytes(self, is_small: bool) -> int:
        return _MIN_BLOCK_BYTES

    def _new_segment(self, pool: Pool, size: int) -> Block:
        return Block(0, _ADDRESS_RANGE, pool)


def _page_bytes(pool: Pool) -> int:
    return _SMALL_SEGMENT if pool.is_small else _MEDIUM_SEGMENT


def _is_whole_segment(block: Block) -> bool:
    return block.preceding is None and block.following is None
