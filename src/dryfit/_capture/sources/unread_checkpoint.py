"""Makes transformers' `from_pretrained` load tensors that have no content. The checkpoint's headers describe them.

All else is transformers' own: the dtypes, the device map, conversions, quantization and the heads that it adds.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from dryfit._base.errors import DryfitError
from dryfit._capture.quantization import stated_quantization
from dryfit._capture.scans.recording import blank
from dryfit._capture.sources.dtypes import DTYPES, loaded_dtype
from dryfit._capture.sources.stored_tensors import match_tensors
from dryfit._capture.sources.ties import untied_by_checkpoint, untied_by_config
from dryfit._ir.quantization_facts import Pretrained
from dryfit._models.headers import WEIGHTS_FILE, Headers, read_headers
from dryfit._models.repository import Repository

TensorMaker = Callable[[Sequence[int], torch.dtype], Tensor]


class _Checkpoint(str):
    """Takes the place of a checkpoint's file on its way through transformers."""

    headers: Headers
    settings: dict[str, Any]


@contextmanager
def unread_checkpoints(
    library: Any, make: TensorMaker, is_read: Callable[[Path], bool] = lambda _: False
) -> Iterator[None]:
    """Patch transformers.modeling_utils. `is_read` says whether a local safetensors file is opened after all."""
    replacements: list[tuple[Any, str, Any]] = [
        (library, "_get_resolved_checkpoint_files", partial(_find_checkpoint, is_read)),
        (library, "_get_dtype", _dtype),
        (library.PreTrainedModel, "_load_pretrained_model", partial(_load, make)),
    ]
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"))  # threads would shuffle the ops
        for owner, name, around in replacements:
            stack.enter_context(patch.object(owner, name, staticmethod(partial(around, getattr(owner, name)))))
        yield


@contextmanager
def pretrained_on_meta(library: Any) -> Iterator[None]:
    """Let `from_pretrained` run while a model is built without weights. Its device map is ignored."""
    get_hf_quantizer = library.get_hf_quantizer

    def only_bitsandbytes(config: Any, quantization: Any, *args: Any, **kwargs: Any) -> Any:
        if not quantization and Pretrained(quantization=stated_quantization(config)).method != "bitsandbytes":
            return None, config, None  # the trace is quantized as the config says, like that of a folder
        quantizer, config, _ = get_hf_quantizer(config, quantization, *args, **kwargs)
        if quantizer and quantizer.quantization_config.quant_method != "bitsandbytes":
            raise DryfitError("a quantizer needs real weights")
        return quantizer, config, None

    with (
        unread_checkpoints(library, lambda shape, dtype: blank(*shape, dtype=dtype)),
        patch.multiple(library, check_and_set_device_map=lambda _: None, get_hf_quantizer=only_bitsandbytes),
        patch.object(library.PreTrainedModel, "set_use_kernels", lambda *_, **__: None),
    ):
        yield


def _find_checkpoint(
    is_read: Callable[[Path], bool], real: Any, pretrained_model_name_or_path: Any, **options: Any
) -> Any:
    place, download = pretrained_model_name_or_path, options.get("download_kwargs") or {}
    if place is None or options.get("gguf_file") or Path(place).is_file():
        return real(place, **options)
    is_local, subfolder = Path(place).is_dir(), Path(download.get("subfolder") or "")
    if is_local and any(map(is_read, Path(place, subfolder).glob("*.safetensors"))):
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
    if files and isinstance(files[0], _Checkpoint):
        metadata = {"dtype": loaded_dtype(config, files[0].settings, files[0].headers) or torch.float32}
    return real(dtype, files, config, metadata, *args, **kwargs)


def _load(
    make: TensorMaker,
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
    is_left_whole = not quantizer and stated_quantization(model.config)
    if checkpoint.headers.is_whole and not (quantizes_again or is_left_whole):
        return real(model, _as_stored(make, model, checkpoint.headers, load_config), None, load_config, **kwargs)
    if quantizes_again:
        quantizer.pre_quantized = False
    as_built = type(load_config)(**vars(load_config) | {"weight_mapping": []})
    return real(model, _as_built(make, model, checkpoint.settings, load_config), None, as_built, **kwargs)


def _as_stored(make: TensorMaker, model: Any, headers: Headers, load_config: Any) -> dict[str, Tensor]:
    """Return the checkpoint's tensors, without second copies of tied ones, which transformers would compare."""
    copies = set()
    if tied := model.all_tied_weights_keys:
        match = match_tensors(model, headers.tensors, is_quantized=load_config.hf_quantizer is not None)
        apart = untied_by_checkpoint(model, headers, match)
        same = [] if apart is None else [name for name in tied if name not in apart and tied[name] in match.sources]
        copies = {key for name in same for key in match.sources.get(name, ())}
    stored = {name: tensor for name, tensor in headers.tensors.items() if name not in copies}
    return {name: make(tensor.shape, DTYPES[tensor.dtype]) for name, tensor in stored.items()}


def _as_built(make: TensorMaker, model: Any, settings: dict[str, Any], load_config: Any) -> dict[str, Tensor]:
    """Return a tensor for each of the model's own, as it is before any quantization on the way in."""
    tied, quantizer = model.all_tied_weights_keys.keys() - untied_by_config(model, settings), load_config.hf_quantizer
    tensors = {}
    for name, tensor in model.state_dict().items():
        if isinstance(tensor, Tensor) and name not in tied:
            shape, dtype = tensor.shape, tensor.dtype
            if quantizer and not quantizer.pre_quantized and quantizer.param_needs_quantization(model, name):
                source = getattr(model.get_submodule(name.rpartition(".")[0]), "source_cls", type(None))
                shape, dtype = shape[::-1] if source.__name__ == "Conv1D" else shape, load_config.dtype
            tensors[name] = make(shape, dtype)
    return tensors
