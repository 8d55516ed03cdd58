"""Finds the served model of a command's MODEL: in the cache, in a saved trace, or in a short trace that is made now."""

from contextlib import suppress
from dataclasses import replace

from pydantic import TypeAdapter, ValidationError

from dryfit._base.errors import ModelError, WorkloadError
from dryfit._hardware.gpus import DEFAULT_GPU, find_gpu
from dryfit._ir.decoder_facts import decoder_of
from dryfit._ir.folding import NotFoldable
from dryfit._ir.trace import Trace
from dryfit._models.model_spec import ModelSpec
from dryfit._predict.session import ModelSession
from dryfit._predict.traces import Traces
from dryfit._serving.model.served_model import ServedModel
from dryfit._serving.model.unreadable import Unreadable
from dryfit._serving.model.whole_model import model_in
from dryfit._workload.workload import Workload

_PROMPT_TOKENS = 22  # the decode step then attends to 23, which is no layer's size
_CACHE_KEY = "served model"
_STORED = TypeAdapter(ServedModel)
_NO_DECODERS = {
    **dict.fromkeys(("sentence", "uniskip"), "an embedding model"),
    "diffusers": "a diffusion model",
    **dict.fromkeys(("timm", "torchvision"), "an image model"),
}


def served_model(session: ModelSession) -> ServedModel:
    """Return the model as engines run it. It depends on no option, and a model that was read before needs no torch."""
    spec = session.spec
    try:
        model = _of_saved_trace(session.saved) if session.saved else _cached(session) or _traced(session)
    except Unreadable as error:
        raise ModelError(
            f"{spec.name} cannot be served: {error}. `dryfit speed` and `dryfit memory` estimate it in plain PyTorch."
        ) from None
    return replace(model, name=spec.name, assumptions=(*model.assumptions, *_assumptions(model, spec)))


def _cached(session: ModelSession) -> ServedModel | None:
    text = session.cache.get(_CACHE_KEY) if session.cache else None
    with suppress(ValidationError):
        return _STORED.validate_json(text or "")
    return None


def _traced(session: ModelSession) -> ServedModel:
    spec = session.spec
    if spec.kind in _NO_DECODERS:
        raise Unreadable(f"it is {_NO_DECODERS[spec.kind]}, and generates no tokens")
    if spec.kind == "config":
        if spec.content.get("is_encoder_decoder"):
            raise Unreadable("it is an encoder-decoder")
        # An engine decodes one sequence with a cache, whatever the checkpoint's own settings are.
        spec = replace(
            spec, adapter=None, side_files={**spec.side_files, "generation_config.json": {"use_cache": True}}
        )
    traces, gpu = Traces(spec, uses_cache=False), find_gpu(DEFAULT_GPU)
    workload = Workload(model=spec.name, mode="generate", seq=_PROMPT_TOKENS, new_tokens=2, images=0, audio=0)
    try:
        try:
            model = _read(traces.get(workload, gpu, folded=True))
        except NotFoldable:
            model = _read(traces.get(workload, gpu))
    except WorkloadError as error:
        raise Unreadable("it is no language model that generates tokens") from error
    if session.cache:
        session.cache.put(_CACHE_KEY, _STORED.dump_json(model).decode())
    return model


def _of_saved_trace(trace: Trace) -> ServedModel:
    is_decoding = decoder_of(trace) and any(op.phase == "first_decode" for op in trace.ops)
    if not is_decoding or trace.has_adapters:
        raise WorkloadError(
            f"The trace of {trace.workload.model} does not show how an engine would decode. "
            "Pass the model itself, or trace it again with --mode generate and no adapter."
        )
    return _read(trace)


def _read(trace: Trace) -> ServedModel:
    decoder = decoder_of(trace)
    if decoder is None:
        raise Unreadable("it is no language model of transformers")
    if decoder.is_encoder_decoder:
        raise Unreadable("it is an encoder-decoder")
    return model_in(trace, decoder)


def _assumptions(model: ServedModel, spec: ModelSpec) -> list[str]:
    notes = []
    if model.tower_params:
        notes.append(f"Requests are text alone; {model.tower_params:,} parameters for other inputs are only loaded")
    if spec.adapter:
        notes.append("The adapter is merged into its base before it is served, and so costs nothing")
    return notes
