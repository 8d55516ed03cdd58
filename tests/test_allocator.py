from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dryfit._estimate.allocator import MIB, Allocator, ExpandableAllocator, OutOfMemory, PageSet


@pytest.mark.parametrize(
    ("request_bytes", "allocated", "reserved"),
    [
        (1, 512, 2 * MIB),
        (MIB, MIB, 2 * MIB),
        (MIB + 1, MIB + 512, 20 * MIB),
        (10 * MIB, 10 * MIB, 10 * MIB),
        (11 * MIB, 12 * MIB, 12 * MIB),  # a leftover of 1 MiB is not split off
        (10 * MIB + 512, 10 * MIB + 512, 12 * MIB),
    ],
)
def test_rounding_and_segment_sizes(request_bytes, allocated, reserved):
    allocator = Allocator()
    allocator.allocate(request_bytes)
    assert (allocator.allocated_bytes, allocator.reserved_bytes) == (allocated, reserved)


def test_the_smallest_free_block_is_reused_but_only_on_its_stream():
    allocator = Allocator()
    large, small = allocator.allocate(40 * MIB), allocator.allocate(30 * MIB)
    allocator.free(large), allocator.free(small)
    assert allocator.allocate(25 * MIB).address == small.address
    allocator.allocate(20 * MIB, stream=1)
    assert allocator.reserved_bytes == 90 * MIB


def test_free_segments_are_returned_before_giving_up():
    allocator = Allocator(100 * MIB)
    allocator.free(allocator.allocate(60 * MIB))
    allocator.allocate(80 * MIB)
    assert (allocator.reserved_bytes, allocator.retries) == (80 * MIB, 1)
    with pytest.raises(OutOfMemory):
        allocator.allocate(30 * MIB)


def test_expandable_segments_survive_the_fragmentation_that_the_default_does_not():
    def run(allocator):
        allocator.free(allocator.allocate(160 * MIB))
        allocator.allocate(20 * MIB)  # pins the large segment
        allocator.allocate(160 * MIB)
        return allocator.reserved_bytes

    assert run(ExpandableAllocator(200 * MIB)) == 180 * MIB
    with pytest.raises(OutOfMemory):
        run(Allocator(200 * MIB))


sizes = st.one_of(st.integers(1, 2 * MIB), st.integers(1, 90 * MIB))
actions = st.lists(st.tuples(st.booleans(), sizes, st.integers(0, 1)), max_size=80)


@pytest.mark.parametrize("kind", [Allocator, ExpandableAllocator])
@given(actions, st.integers(2, 600))
def test_invariants(kind, actions, capacity_mib):
    allocator, live = kind(capacity_mib * MIB), []
    for frees, size, stream in actions:
        if frees and live:
            allocator.free(live.pop(size % len(live)))
        else:
            try:
                live.append(allocator.allocate(size, stream))
            except OutOfMemory:
                assert allocator.reserved_bytes + size + 40 * MIB > capacity_mib * MIB
            else:
                assert size <= live[-1].size < size + MIB + 512
        assert sum(block.size for block in live) == allocator.allocated_bytes <= allocator.reserved_bytes
        assert allocator.reserved_bytes <= allocator.peak_reserved_bytes <= capacity_mib * MIB
        for a, b in pairwise(sorted(live, key=lambda block: (id(block.pool), block.address))):
            assert a.pool is not b.pool or a.address + a.size <= b.address
    for block in live:
        allocator.free(block)
    allocator.empty_cache()
    assert allocator.allocated_bytes == allocator.reserved_bytes == 0


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(1, 8), st.booleans())))
def test_runs_of_pages_act_as_a_set_of_them(changes):
    pages, plain = PageSet(), set()
    for first, length, is_mapped in changes:
        changed = set(range(first, first + length))
        assert pages.count(first, first + length) == len(plain & changed)
        pages.put(first, first + length, is_mapped)
        plain = plain | changed if is_mapped else plain - changed
    assert pages.count(0, 99) == len(plain)


def test_expandable_segments_take_no_memory_for_each_page():
    """A long sequence under eager attention asks for this much, and a remedy then tries expandable segments."""
    allocator = ExpandableAllocator()
    allocator.allocate(20 * 2**55)
    assert allocator.reserved_bytes == 20 * 2**55
