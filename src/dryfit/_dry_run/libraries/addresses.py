"""Gives each storage that has no memory an address of its own, since libraries find tied weights by comparing them."""

from itertools import count
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dryfit._capture import torch_private
from dryfit._capture.values import cell_in
from dryfit._dry_run.libraries.replacing import replace
from dryfit._dry_run.script_log import META

if TYPE_CHECKING:
    from dryfit._dry_run.script_session import ScriptSession

_SPACING_BYTES = 2**38
_addresses = count(2**56, _SPACING_BYTES)  # no real memory lies so high


def give_addresses(session: "ScriptSession") -> None:
    replace(torch.UntypedStorage, "data_ptr", _storage_address)
    session.calls.handle(Tensor.data_ptr, _tensor_address)


def _storage_address(real: Any, storage: torch.UntypedStorage) -> Any:
    if storage.device != META or not storage.nbytes() or cell_in(storage).device == META:
        return real(storage)
    return vars(storage).get("dryfit_address") or vars(storage).setdefault("dryfit_address", next(_addresses))


def _tensor_address(real: Any, args: tuple[Any, ...], _: Any) -> Any:
    with torch_private.without_function_modes():
        tensor = args[0]
        start = tensor.is_meta and not hasattr(tensor, "__tensor_flatten__") and tensor.untyped_storage().data_ptr()
        return start + tensor.storage_offset() * tensor.element_size() if start else real(tensor)
