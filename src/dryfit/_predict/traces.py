"""The traces of one model: from this run, from the cache, or made now."""

import json
from contextlib import suppress
from typing import Any

from pydantic import ConfigDict, TypeAdapter

from dryfit._base.cache import Cache
from dryfit._base.collector import collector_paused
from dryfit._base.errors import DryfitError, WorkloadError
from dryfit._hardware.gpus import Gpu
from dryfit._ir.context_share import as_share_of, local_length
from dryfit._ir.folding import REPEATS_FACT
from dryfit._ir.trace import KernelChoice, Trace
from dryfit._ir.trace_file import load_trace, trace_text
from dryfit._models.model_spec import ModelSpec
from dryfit._workload.mesh import gathers_in_16_bits, mesh_of
from dryfit._workload.objectives import rollout_shape
from dryfit._workload.pass_dtypes import dependence_on_later_stages
from dryfit._workload.workload import CAPTURE_FIELDS, Workload

_NAMED_KINDS = ("config", "sentence", "diffusers", "timm", "torchvision", "uniskip")
_CHOICES = TypeAdapter(list[KernelChoice], config=ConfigDict(defer_build=True))


def holds_for(choice: KernelChoice, gpu: Gpu) -> bool:
    return gpu.kernel_family in choice.same_on and choice.bandwidth_gbs in (None, gpu.bandwidth_gbs)


class Traces:
    def __init__(self, spec: ModelSpec, *, uses_cache: bool) -> None:
        # A module, a factory, inputs and a loss are code or data that no key can describe.
        is_described = spec.kind in _NAMED_KINDS and spec.args is None and spec.kwargs is None and spec.loss is None
        self.cache = Cache(spec.description()) if uses_cache and is_described else None
        self._spec = spec
        self._made: dict[tuple[Any, ...], list[Trace]] = {}
        self._tracer: Any = None

    def get(self, workload: Workload, gpu: Gpu, *, folded: bool = False) -> Trace:
        if mesh_of(workload).context == 1:
            return self._get(workload, gpu, folded)
        if workload.seq is None:  # the model decides it
            workload = workload.replace(seq=self._get(workload, gpu, folded=True).workload.seq)
        length = local_length(workload)
        try:
            return as_share_of(self._get(workload.replace(seq=length), gpu, folded), workload)
        except WorkloadError as error:
            raise WorkloadError(f"Context parallelism runs the model with --seq {length}. {error}") from error

    def _get(self, workload: Workload, gpu: Gpu, folded: bool) -> Trace:
        key = _key(workload, folded)
        trace = next((trace for trace in self._made.get(key, ()) if holds_for(trace.kernel_choice, gpu)), None)
        if trace is None:
            trace = self._cached(key, gpu) or self._capture(key, workload, gpu, folded)
            is_folded = REPEATS_FACT in trace.facts
            for known_as in {key, _key(trace.workload, folded), _key(trace.workload, is_folded)}:
                self._made.setdefault(known_as, []).append(trace)
        return trace

    def _cached(self, key: tuple[Any, ...], gpu: Gpu) -> Trace | None:
        if self.cache is None:
            return None
        for choice in _choices(self.cache, key):
            if holds_for(choice, gpu):
                with suppress(DryfitError):
                    return load_trace("in the cache", self.cache.get((key, choice)) or "")
        return None

    def _capture(self, key: tuple[Any, ...], workload: Workload, gpu: Gpu, folded: bool) -> Trace:
        if self._tracer is None:
            with collector_paused():  # importing torch makes a great many objects and no garbage
                from dryfit._capture.tracer import Tracer

            self._tracer = Tracer(self._spec)
        trace: Trace = self._tracer(workload, gpu, folded=folded)
        if self.cache:
            choice, text = trace.kernel_choice, trace_text(trace)
            for known_as in {key, _key(trace.workload, REPEATS_FACT in trace.facts)}:
                self.cache.put((known_as, choice), text)
                self.cache.put(known_as, json.dumps(list(dict.fromkeys([choice, *_choices(self.cache, known_as)]))))
        return trace


def _choices(cache: Cache, key: tuple[Any, ...]) -> list[KernelChoice]:
    """The cards that a workload's traces are filed under. Of two runs that add one at once, one may be forgotten."""
    return _CHOICES.validate_json(cache.get(key) or "[]")


def _key(workload: Workload, folded: bool) -> tuple[Any, ...]:
    changes_dtypes = (gathers_in_16_bits(workload), workload.uses_bitsandbytes and workload.dtypes.autocasts)
    by_trainer = (rollout_shape(workload), dependence_on_later_stages(workload))
    return (*(getattr(workload, name) for name in CAPTURE_FIELDS), *changes_dtypes, *by_trainer, folded)
