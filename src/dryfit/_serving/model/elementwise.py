"""Fuses the glue before each of a layer's anchors into one kernel, and counts what that reads and writes."""

from collections import Counter
from collections.abc import Collection, Sequence

from dryfit._ir.kinds import kind_of
from dryfit._ir.trace import HOST
from dryfit._serving.model.dataflow import Dataflow, Node, operands
from dryfit._serving.model.projections import Placements
from dryfit._serving.model.served_model import Elementwise


def fused_elementwise(flow: Dataflow, places: Placements) -> tuple[Elementwise, ...]:
    stream = flow.stream()
    groups = _by_first_reader(flow, stream)
    # The last residual add runs with the next layer's first norm, which is taken to be like this layer's own.
    last_adds = [node for node in groups.pop(None, []) if node in stream]
    carried = max(_elements(flow, last_adds) + _last_output(flow, last_adds) - flow.hidden_size, 0)
    kernels = []
    for anchor, nodes in groups.items():
        assert anchor is not None
        is_on_stream = not stream.isdisjoint(nodes)
        only_copies = all(kind_of(node.op.kernel) == "copy" for node in nodes)
        if only_copies or anchor.role == "experts" or not (is_on_stream or _is_kernel_of_its_own(anchor, nodes)):
            continue
        is_split = not is_on_stream and any(_is_split(source, places) for node in nodes for source in node.sources)
        kernels.append(Elementwise(_elements(flow, nodes) + carried, is_split))
        carried = 0
    return tuple(kernels)


def _by_first_reader(flow: Dataflow, stream: Collection[Node]) -> dict[Node | None, list[Node]]:
    """Group the glue by the first anchor that needs it. Work on the whole cache is a part of attention or a scan."""
    place = {node: index for index, node in enumerate(flow.nodes)}
    first_reader: dict[Node, Node | None] = {}
    for node in reversed(flow.nodes):
        readers = (first_reader[reader] for reader in node.readers)
        first = min(filter(None, readers), key=place.__getitem__, default=None)
        first_reader[node] = first if node.is_glue else node
    on_cache: set[Node] = set()
    groups: dict[Node | None, list[Node]] = {}
    for node in flow.nodes:
        is_on_cache = node.reads_cache or not on_cache.isdisjoint(node.sources)
        if is_on_cache and node.role in ("glue", "projection") and node not in stream:
            on_cache.add(node)
        elif node.role in ("glue", "mixing") and flow.weights.keys().isdisjoint(node.op.writes):
            groups.setdefault(first_reader[node], []).append(node)
    return groups


def _is_kernel_of_its_own(anchor: Node, nodes: Sequence[Node]) -> bool:
    """Return whether this glue runs outside the kernels of attention, scans, routing and experts."""
    follows = {source.role for node in nodes for source in node.sources}
    if anchor.role in ("attention", "index"):
        return "projection" in follows and anchor.role not in follows
    return anchor.role == "projection"


def _is_split(source: Node, places: Placements) -> bool:
    return source.role in ("attention", "scan") or (source in places.of and places.of[source].split == "outputs")


def _last_output(flow: Dataflow, nodes: Sequence[Node]) -> int:
    return nodes[-1].op.kernel.outputs[0].numel // flow.batch if nodes else 0


def _elements(flow: Dataflow, nodes: Sequence[Node]) -> int:
    """Return the numbers that these ops read from others and write for others, for one token."""
    inside = set(nodes)
    made = {storage for node in nodes for storage in node.op.allocates}
    read: Counter[int] = Counter()
    for node in nodes:
        of_token = {storage for source in node.sources for storage in source.op.writes}
        for storage, spec in operands(node.op):
            is_input = node.reads_input and spec.numel % flow.hidden_size == 0 and storage not in flow.weights
            if storage != HOST and storage not in made and (storage in of_token or is_input):
                whole = flow.trace.storages[storage].nbytes // spec.item_bytes
                read[storage] = min(read[storage] + spec.numel, whole)
    written = sum(node.op.kernel.outputs[0].numel for node in nodes if not inside.issuperset(node.readers))
    return (read.total() + written) // flow.batch
