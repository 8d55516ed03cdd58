"""Makes transformers' `from_pretrained` load hollow tensors, which the checkpoint's headers or else the model describe.

All else is transformers' own: the dtypes, the device map, conversions, quantization and the heads that it adds.
"""

import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dryfit._base.errors import DryfitError
from dryfit._dry_run.libraries.hollow import WEIGHTS_NOTE, hollow_tensor
from dryfit._dry_run.libraries.replacing import replace
from dryfit._dry_run.libraries.safetensors_files import DTYPES, is_hollow_file
from dryfit._models.headers import WEIGHTS_FILE, Headers, read_headers
from dryfit._models.repository import Repository

if TYPE_CHECKING:
    from dryfit._dry_run.script_session import ScriptSession


class _Checkpoint(str):
    """Takes the place of a checkpoint's file on its way through transformers."""

    headers: Headers
    settings: dict[str, Any]


def replace_loading(session: "ScriptSession", library: Any) -> None:
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # the ops of other threads are not recorded
    replace(library, "_get_resolved_checkpoint_files", _find_checkpoint)
    replace(library, "_get_dtype", _dtype)
    replace(library.PreTrainedModel, "_load_pretrained_model", partial(_load, session))


def _find_checkpoint(real: Any, pretrained_model_name_or_path: Any, **options: Any) -> Any:
    place, download = pretrained_model_name_or_path, options.get("download_kwargs") or {}
    if place is None or options.get("gguf_file") or Path(place).is_file():
        return real(place, **options)
    is_local, subfolder = Path(place).is_dir(), Path(download.get("subfolder") or "")
    if is_local and any(map(is_hollow_file, Path(place, subfolder).glob("*.safetensors"))):
        return real(place, **options)
    name = options.get("transformers_explicit_filename") or WEIGHTS_FILE
    if variant := options.get("variant"):
        name = name.replace(".safetensors", f".{variant}.safetensors")
    checkpoint = _Checkpoint(place)
    checkpoint.headers, checkpoint.settings = Headers(), {}
    repository = Repository(Path(place) if is_local else str(place), download.get("revision"))
    try:
        checkpoint.settings = repository.settings(str(subfolder / "config.json")) or {}
        checkpoint.headers = read_headers(repository, str(subfolder / name))
    except DryfitError:  # the model, which transformers has the config of, then says what a checkpoint would hold
        pass
    return [checkpoint], None


def _dtype(real: Any, dtype: Any, files: Any, config: Any, metadata: Any, *args: Any, **kwargs: Any) -> Any:
    from dryfit._capture.sources.dtypes import loaded_dtype

    if files and isinstance(files[0], _Checkpoint):
        metadata = {"dtype": loaded_dtype(config, files[0].settings, files[0].headers) or torch.float32}
    return real(dtype, files, config, metadata, *args, **kwargs)


def _load(
    session: "ScriptSession",
    real: Any,
    model: Any,
    state_dict: Any,
    checkpoint_files: Any,
    load_config: Any,
    **kwargs: Any,
) -> Any:
    quantizer = load_config.hf_quantizer
    # Its scales are described by bytes in the checkpoint, and quantizing again gives the same tensors.
    quantizes_again = (
        quantizer and quantizer.pre_quantized and quantizer.quantization_config.quant_method == "bitsandbytes"
    )
    checkpoint = checkpoint_files[0] if checkpoint_files else None
    if state_dict is not None or not isinstance(checkpoint, _Checkpoint):
        return real(model, state_dict, checkpoint_files, load_config, **kwargs)
    session.log.assumptions.append(WEIGHTS_NOTE)
    if checkpoint.headers.is_whole and not quantizes_again:
        return real(model, _as_stored(model, checkpoint.headers, load_config), None, load_config, **kwargs)
    if quantizes_again:
        quantizer.pre_quantized = False
    as_built = type(load_config)(**vars(load_config) | {"weight_mapping": []})
    return real(model, _as_built(model, checkpoint.settings, load_config), None, as_built, **kwargs)


def _as_stored(model: Any, headers: Headers, load_config: Any) -> dict[str, Tensor]:
    """Return the checkpoint's tensors, without second copies of tied ones, which transformers would compare."""
    from dryfit._capture.sources.stored_tensors import match_tensors
    from dryfit._capture.sources.ties import untied_by_checkpoint

    copies = set()
    if tied := model.all_tied_weights_keys:
        match = match_tensors(model, headers.tensors, is_quantized=load_config.hf_quantizer is not None)
        apart = untied_by_checkpoint(model, headers, match)
        same = [] if apart is None else [name for name in tied if name not in apart and tied[name] in match.sources]
        copies = {key for name in same for key in match.sources.get(name, ())}
    stored = {name: tensor for name, tensor in headers.tensors.items() if name not in copies}
    return {name: hollow_tensor(tensor.shape, DTYPES[tensor.dtype]) for name, tensor in stored.items()}


def _as_built(model: Any, settings: dict[str, Any], load_config: Any) -> dict[str, Tensor]:
    """Return a tensor for each of the model's own, as it is before any quantization on the way in."""
    from dryfit._capture.sources.ties import untied_by_config

    tied, quantizer = model.all_tied_weights_keys.keys() - untied_by_config(model, settings), load_config.hf_quantizer
    tensors = {}
    for name, tensor in model.state_dict().items():
        if isinstance(tensor, Tensor) and name not in tied:
            shape, dtype = tensor.shape, tensor.dtype
            if quantizer and not quantizer.pre_quantized and quantizer.param_needs_quantization(model, name):
                source = getattr(model.get_submodule(name.rpartition(".")[0]), "source_cls", type(None))
                shape, dtype = shape[::-1] if source.__name__ == "Conv1D" else shape, load_config.dtype
            tensors[name] = hollow_tensor(shape, dtype)
    return tensors
