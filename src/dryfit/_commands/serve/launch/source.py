"""Finds the checkpoint that an engine must load to run the model that was predicted."""

from pathlib import Path
from typing import NamedTuple

from dryfit._models.architectures import builtin_models
from dryfit._models.model_spec import ModelSpec
from dryfit._serving.capacity.stage import can_quantize_on_loading
from dryfit._serving.formats import uses_own_checkpoint
from dryfit._serving.model.served_model import ServedModel
from dryfit._serving.replica import Replica


class Source(NamedTuple):
    """Where MODEL comes from."""

    name: str | None  # as dryfit finds it again, without running any code
    checkpoint: str | None  # a Hub id or an absolute folder, with weights
    revision: str | None = None
    is_adapter: bool = False


class Weights(NamedTuple):
    """What an engine is told to load. Where dryfit has no such checkpoint, `wanted` names its kind."""

    place: str
    revision: str | None = None
    is_quantized_on_loading: bool = False
    wanted: str | None = None

    @property
    def is_local(self) -> bool:
        return self.wanted is None and Path(self.place).is_absolute()


def source_of(spec: ModelSpec, revision: str | None = None) -> Source:
    if spec.kind == "trace":  # which keeps only the name that it was made from
        name = spec.content.workload.model
        return (
            Source(name, builtin["source"]) if (builtin := builtin_models().get(name.lower())) else Source(None, None)
        )
    if spec.kind != "config":
        return Source(None, None)
    if spec.adapter:
        return Source(None, None, is_adapter=True)
    has_older_weights = spec.folder is not None and any(Path(spec.folder).glob("pytorch_model*.bin"))
    checkpoint = spec.checkpoint or (spec.folder if has_older_weights else None)
    return Source(spec.folder or spec.name, checkpoint, revision if spec.commit else None)


def weights_for(source: Source, model: ServedModel, replica: Replica) -> Weights:
    """Return the weights that have the replica's format, or a placeholder with which no engine starts."""
    quant = None if uses_own_checkpoint(model, replica) else replica.quant
    # Later releases can make some other formats on loading too, but of other layers than the usual checkpoints have.
    is_on_loading = can_quantize_on_loading(model, replica)
    if quant and not is_on_loading:
        wanted = f"{quant} checkpoint"
    elif source.checkpoint:
        return Weights(source.checkpoint, source.revision, is_on_loading)
    else:
        wanted = "merged checkpoint" if source.is_adapter else "checkpoint with weights"
    return Weights(f"/path/to/{wanted.replace(' ', '-')}", None, is_on_loading, wanted)
