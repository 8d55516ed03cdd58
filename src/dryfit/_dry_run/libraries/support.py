"""Prepares each library for the dry run, at the moment when the script imports it."""

import importlib
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING

from dryfit._containment.imports import when_imported
from dryfit._dry_run.libraries import addresses, extensions, torch_files, url_weights

if TYPE_CHECKING:
    from dryfit._dry_run.script_session import ScriptSession

# For each library's module, the function here that takes the session and that module.
_ON_IMPORT = (
    ("safetensors", "safetensors_files.replace_reader"),
    ("safetensors.torch", "safetensors_files.replace_writer"),
    ("huggingface_hub.file_download", "downloads.replace_file_download"),
    ("huggingface_hub._snapshot_download", "downloads.replace_snapshot_download"),
    ("transformers.modeling_utils", "transformers_weights.replace_loading"),
    ("transformers.modeling_utils", "transformers_kernels.replace_kernels"),
    ("transformers.modeling_utils", "flash_attention.offer_to_transformers"),
    ("transformers.generation.utils", "generation.replace_generate"),
    ("transformers.trainer", "accumulation.skip_repeats"),
    ("kernels", "transformers_kernels.refuse_downloads"),
    ("flash_attn.flash_attn_interface", "flash_attention.replace_in_package"),
    ("diffusers.models.modeling_utils", "diffusers_weights.replace_loading"),
    ("timm.models._builder", "url_weights.replace_in_timm"),
    ("bitsandbytes", "bitsandbytes_kernels.replace_kernels"),
    ("triton", "triton_kernels.catch_launches"),
    ("torch.utils.cpp_extension", "extensions.replace_builders"),
)


def support_libraries(session: "ScriptSession") -> None:
    addresses.give_addresses(session)
    torch_files.replace_pickling(session)
    url_weights.replace_in_torch(session)
    extensions.catch_calls(session)
    for library, function in _ON_IMPORT:
        when_imported(library, partial(_prepare, session, function))


def _prepare(session: "ScriptSession", function: str, library: ModuleType) -> None:
    file, _, name = function.partition(".")
    getattr(importlib.import_module(f"{__package__}.{file}"), name)(session, library)
