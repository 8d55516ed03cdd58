"""Assigns each module and tensor to a pipeline stage."""

from collections.abc import Iterator

from dryfit._ir.module_tree import children_of
from dryfit._pipeline.pipeline import Pipeline


class Placement:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, pieces = pipeline, pipeline.chain.pieces
        self._modules = modules = pieces.trace.modules
        self._children = children_of(modules)
        self._homes = [pipeline.chunk_of_piece[piece] for piece in pieces.piece_of_module]
        self._chunks = [{home} for home in self._homes]  # that run any part of each module
        for module, visits in pieces.of_module.items():
            self._chunks[module].update(pipeline.chunk_of_piece[piece] for piece in visits)
        for index in range(len(modules) - 1, 0, -1):
            self._chunks[modules[index].parent] |= self._chunks[index]

    def modules_by_chunk(self) -> list[list[str]]:
        """Return each chunk's largest whole modules, in running order.

        A shared layer is in every chunk that calls it.
        """
        found: list[list[int]] = [[] for _ in self._pipeline.chunks]
        for module in self._largest(0, [len(chunks) == 1 for chunks in self._chunks]):
            for chunk in self._chunks[module]:
                found[chunk].append(module)
        home = self._pipeline.chain.pieces.piece_of_module
        return [[self._modules[module].name for module in sorted(own, key=home.__getitem__)] for own in found]

    def _largest(self, module: int, is_whole: list[bool]) -> Iterator[int]:
        if module and (is_whole[module] or not self._children[module]):
            yield module
        else:
            for child in self._children[module]:
                yield from self._largest(child, is_whole)

    def device_map(self) -> tuple[dict[str, int], list[str]]:
        """Return a device map for accelerate, and the modules that were moved to join a tied weight's single copy."""
        pipeline, modules, pieces = self._pipeline, self._modules, self._pipeline.chain.pieces
        stages = pipeline.chain.schedule.stages
        of_parameter = [pipeline.stages_of(pieces.holders[p.storage][:1])[0] for p in pieces.trace.parameters]
        leaves = [module for module, inner in zip(modules, self._children, strict=True) if not inner]
        for leaf in leaves * 2:  # a leaf is on one device, and takes all its weights there, tied ones too
            for number in leaf.parameters:
                of_parameter[number] = min(of_parameter[other] for other in leaf.parameters)
        homes = [home % stages for home in self._homes]
        devices = [{of_parameter[number] for number in module.parameters} for module in modules]
        moved = [
            m.name
            for m, own, home, inner in zip(modules, devices, homes, self._children, strict=True)
            if own - {home} and not inner
        ]
        for index in reversed(range(len(modules))):
            devices[index] = devices[index] or {homes[index]}
            if index:
                devices[modules[index].parent] |= devices[index]
        mapping = {}
        whole = set(self._largest(0, [len(own) == 1 for own in devices]))
        is_covered = [False] * len(modules)
        for index, module in enumerate(modules):
            is_covered[index] = index in whole or (index > 0 and is_covered[module.parent])
            if index in whole:
                mapping[module.name] = min(devices[index])
            elif not is_covered[index]:  # it spans stages, so the tensors that it holds itself are named one by one
                own = [of_parameter[number] for number in module.parameters] + [homes[index]] * len(module.tensor_names)
                names = (f"{module.name}.{name}".lstrip(".") for name in module.tensor_names)
                mapping.update(zip(names, own, strict=False))
        return mapping, moved
