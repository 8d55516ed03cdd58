"""Writes and reads the time model's fitted constants, with their features' names and their data's hashes."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from dryfit._base.errors import DryfitError
from dryfit._estimate.timing.features import CARD, SHAPE_FEATURES

_Sections = Mapping[str, Any]


def constants_text(fitted: _Sections, data: Mapping[str, Any]) -> str:
    """Return the file for a fit's constants. `data` says what they were fitted to, with each table's SHA-256."""
    sections = {**fitted, "data": data, "features": _feature_names()}
    sections["checksum"] = _checksum(sections)
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(section)}" for name, section in sorted(sections.items()))
    return f"{{\n{lines}\n}}\n"


def read_constants(text: str) -> _Sections:
    """Return the constants in a file, or raise if they were edited or fitted to other features than today's."""
    constants: _Sections = json.loads(text)
    if problem := next(_problems(constants), None):
        raise DryfitError(
            f"The time model's constants.json cannot be used: {problem}. "
            "Reinstall dryfit, or fit it again with benchmarks/fit_speed.py."
        )
    return constants


def _feature_names() -> dict[str, list[str]]:
    return {"card": list(CARD.names)} | {family: list(each.names) for family, each in SHAPE_FEATURES.items()}


def _checksum(sections: _Sections) -> str:
    """Return the hash that ties the constants to the names and the data's hashes that are stored beside them."""
    covered = {name: section for name, section in sections.items() if name != "checksum"}
    return hashlib.sha256(json.dumps(covered, sort_keys=True).encode()).hexdigest()


def _problems(constants: _Sections) -> Iterator[str]:
    if constants.get("checksum") != _checksum(constants):
        yield "its checksum does not match its constants and its data's hashes"
    for group, names in _feature_names().items():
        if (stored := constants["features"].get(group, [])) != names:
            difference = ", ".join(sorted(set(stored) ^ set(names))) or "their order"
            yield f"it was fitted to other {group} features, which differ in {difference}"
    for family, features in SHAPE_FEATURES.items():
        net = constants["kernels"][family]
        if (len(net["direct"]), len(net["card"])) != (len(features.names), len(CARD.names)):
            yield f"the {family} weights do not have one row for each feature"
