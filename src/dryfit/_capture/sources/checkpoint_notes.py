"""Says where a checkpoint and the model that was built from its config disagree."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from dryfit._capture.sources.stored_tensors import Match, absent_parameters, listed, match_tensors, skipped_on_purpose
from dryfit._models.headers import Headers
from dryfit._models.weight_file import StoredTensor

# Shares of a checkpoint. Below the first, what transformers skips on purpose is not worth a word. Below the second, a
# pretraining head that is left out, or a weight that starts at random, is usual.
_NOTABLE_SHARE, _USUAL_SHARE = 0.001, 0.01


def checkpoint_notes(
    model: Any, headers: Headers, match: Match, relatives: Callable[[], Iterable[Any]]
) -> tuple[list[str], list[str]]:
    """Return assumptions and warnings. `relatives` builds the model's other forms: bare, and for pretraining."""
    stored, kind = headers.tensors, type(model).__name__
    assumptions, warnings = list[str](), list[str]()
    total_bytes = _nbytes(stored, stored)
    skipped = skipped_on_purpose(model, match.unused)
    if unused := [name for name in match.unused if name not in skipped]:
        is_usual = _nbytes(stored, unused) < _USUAL_SHARE * total_bytes and _belong_to(relatives(), stored, unused)
        note = f"The checkpoint holds {_described(stored, unused)} that {kind} lacks, and that are not counted"
        (assumptions if is_usual else warnings).append(f"{note}: {listed(unused)}")
    layers = [name for name in match.unused if name in skipped and name.endswith("weight")]
    if layers and _nbytes(stored, layers) >= _NOTABLE_SHARE * total_bytes:
        warnings.append(
            f"The checkpoint holds {_described(stored, layers)} that transformers skips on purpose, and that are not "
            f"counted: {listed(layers)}. An engine that loads them needs that much more"
        )
    if match.misshapen:
        warnings.append(
            f"Shapes in the checkpoint disagree with config.json, which the figures follow: {listed(match.misshapen)}"
        )
    if headers.is_whole and (absent := absent_parameters(model, match)):
        is_usual = sum(absent.values()) < _USUAL_SHARE * model.num_parameters()
        note = f"The checkpoint has no {listed(absent)}. Those weights are counted, and start at random"
        (assumptions if is_usual else warnings).append(note)
    return assumptions, warnings


def _belong_to(models: Iterable[Any], stored: Mapping[str, StoredTensor], names: list[str]) -> bool:
    for model in models:
        names = match_tensors(model, {name: stored[name] for name in names}, is_quantized=False).unused
        if not names:
            return True
    return False


def _nbytes(stored: Mapping[str, StoredTensor], names: Iterable[str]) -> int:
    return sum(stored[name].nbytes for name in names)


def _described(stored: Mapping[str, StoredTensor], names: list[str]) -> str:
    return f"tensors of {_nbytes(stored, names):,} bytes"
