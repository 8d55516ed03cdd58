"""Makes `torch.save` and `torch.load` keep the devices of tensors that have no storage, and read no large weights."""

import os
import zipfile
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from dryfit._capture import torch_private
from dryfit._capture.values import Recipe, cell_in, cell_of, view_of
from dryfit._dry_run import torch_internals
from dryfit._dry_run.hollow_weights import REAL_WEIGHT_BYTES
from dryfit._dry_run.libraries.hollow import hollow_tensor
from dryfit._dry_run.libraries.replacing import replace
from dryfit._dry_run.script_log import CPU, META

if TYPE_CHECKING:
    from dryfit._dry_run.script_session import ScriptSession

_MAX_SAVED_BYTES = 2**12  # of values that are computed to be saved: counters, scales and the like
_MAP_LOCATION: ContextVar[Any] = ContextVar("map_location", default=None)  # of the running torch.load


def replace_pickling(session: "ScriptSession") -> None:
    replace(Tensor, torch_internals.PLAIN_REDUCTION, partial(_reduce, session))
    replace(torch.serialization, "load", _load)
    torch.serialization.add_safe_globals([_restored_bytes, _restored_tensor])


def small_content(tensor: Tensor) -> Tensor | None:
    """Return the values of a small tensor that has no storage, unless the weights decide them."""
    with torch_private.without_function_modes(), torch_private.unrecorded():
        is_cheap = tensor.nbytes <= _MAX_SAVED_BYTES and (tensor.numel() == 1 or not tensor.is_floating_point())
        view = view_of(tensor) if is_cheap else None
        return view and view.evaluate().clone(memory_format=torch.contiguous_format)


class _SavedStorage:
    """It is pickled once for all the tensors that share a storage."""

    def __init__(self, nbytes: int, device: str) -> None:
        self._arguments = nbytes, device

    def __reduce__(self) -> Any:
        return _restored_bytes, self._arguments


def _reduce(session: "ScriptSession", real: Any, tensor: Tensor, protocol: int) -> Any:
    with torch_private.without_function_modes():
        is_plain = tensor.is_meta and torch_internals.local_tensor(tensor) is tensor
        if not is_plain or (device := session.calls.device_of(tensor)) == META:
            return real(tensor, protocol)
        if (content := small_content(tensor)) is not None:
            return _restored_tensor, (
                content.tolist(),
                tensor.dtype,
                (tuple(tensor.shape), str(device)),
                tensor.requires_grad,
            )
        storage = tensor.untyped_storage()
        saved = vars(storage).setdefault("dryfit_saved", _SavedStorage(storage.nbytes(), str(device)))
        layout = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
        return _restored_tensor, (saved, tensor.dtype, layout, tensor.requires_grad)


def _restored_bytes(nbytes: int, location: str) -> Tensor:
    return hollow_tensor([nbytes], torch.uint8).to(_destination(location))


def _restored_tensor(content: Any, dtype: torch.dtype, layout: tuple[Any, ...], requires_grad: bool) -> Tensor:
    """Return a tensor from the bytes of its storage, or else from its values."""
    if isinstance(content, Tensor):
        tensor = content.view(dtype).as_strided(*layout)
    else:
        tensor = torch.tensor(content, dtype=dtype, device=CPU).view(layout[0]).to(_destination(layout[1]))
    return tensor.detach().requires_grad_(requires_grad)


class _Probe:
    """Stands for a storage before a `map_location` function, to learn where that puts it."""

    def __init__(self, device: Any) -> None:
        self.device = torch.device(device)

    def to(self, device: Any, non_blocking: bool = False) -> "_Probe":
        return _Probe(device)

    def cpu(self) -> "_Probe":
        return _Probe(CPU)

    def cuda(self, device: Any = None, non_blocking: bool = False) -> "_Probe":
        return _Probe(f"cuda:{device}" if isinstance(device, int) else device or "cuda")


def _destination(location: str) -> torch.device:
    """Return where the running `torch.load` puts what was saved from a device."""
    wanted = _MAP_LOCATION.get()
    if callable(wanted):
        wanted = getattr(wanted(_Probe(CPU), location), "device", None)
    elif isinstance(wanted, Mapping):
        wanted = wanted.get(location)
    return torch.device(location if wanted is None else wanted)


def _placed(storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage:
    if (device := _destination(location)) == CPU:
        return storage
    placed = hollow_tensor([storage.nbytes()], torch.uint8).to(device).untyped_storage()
    cell_in(placed).recipe = Recipe(lambda _: storage)
    return placed


def _load(real: Any, f: Any, map_location: Any = None, *args: Any, **options: Any) -> Any:
    if not torch_internals.is_recording() or str(map_location) == "meta":
        return real(f, map_location, *args, **options)
    path = f if isinstance(f, str | os.PathLike) else getattr(f, "name", None)
    is_large = (
        isinstance(path, str | os.PathLike) and Path(path).is_file() and Path(path).stat().st_size > REAL_WEIGHT_BYTES
    )
    if is_large and zipfile.is_zipfile(path):  # type: ignore[arg-type]
        f, options["mmap"] = path, True
    earlier = _MAP_LOCATION.set(map_location)
    try:
        loaded = real(f, _placed, *args, **options)
    finally:
        _MAP_LOCATION.reset(earlier)
    with torch_private.without_function_modes():
        _forget_weights(loaded, is_large)
    return loaded


def _forget_weights(loaded: Any, is_large: bool) -> None:
    """Drop the values of the weights among what was loaded, so that nothing is ever computed from them."""
    twins: dict[int, Tensor] = {}
    for weight in list(_weights_in(loaded, is_weight=False)):
        if weight.is_meta:
            cell_of(weight).recipe = None
        elif is_large and weight.layout == torch.strided:
            storage = weight.untyped_storage()
            whole = twins.setdefault(storage.data_ptr(), hollow_tensor([storage.nbytes()], torch.uint8))
            layout = weight.shape, weight.stride(), weight.storage_offset()
            torch_internals.replace_content(weight, _restored_tensor(whole, weight.dtype, layout, False))


def _weights_in(value: Any, *, is_weight: bool) -> Iterator[Tensor]:
    """Yield the floats of modules, of state dicts, whose keys have dots, and of optimizers' states. Data has none."""
    if isinstance(value, Tensor):
        if is_weight and value.is_floating_point() and value.dim():
            yield value
    elif isinstance(value, nn.Module):
        yield from _weights_in(dict(value.named_parameters()), is_weight=True)
    elif isinstance(value, dict):
        is_weight = (
            is_weight or "param_groups" in value or any(".weight" in key for key in value if isinstance(key, str))
        )
        for item in value.values():
            yield from _weights_in(item, is_weight=is_weight)
    elif isinstance(value, list | tuple) and value and isinstance(value[0], dict | nn.Module):
        for item in value:
            yield from _weights_in(item, is_weight=is_weight)
