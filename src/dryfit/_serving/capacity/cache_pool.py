"""The paged cache of one replica, as its scheduler sees it."""

from typing import Literal, NamedTuple


class CacheGroup(NamedTuple):
    """Layers that share their blocks. A request takes blocks from the pool for each group."""

    kind: Literal["full", "sliding", "state"]  # a state takes one block, however long the request is
    window_tokens: int | None = None


class CachePool(NamedTuple):
    blocks: int
    block_tokens: int
    groups: tuple[CacheGroup, ...] = (CacheGroup("full"),)
    max_requests: int | None = None  # where states or windows have a fixed pool of their own, and so no group
