"""The base classes of results. A result's attributes are the keys of its JSON."""

import json
from collections.abc import Iterable
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from dryfit._results.lengths import Lengths
from dryfit._workload.workload import Workload

RESULT_FORMAT_VERSION = 1

Basis = Literal["counted", "predicted", "measured"]


class Record(BaseModel):
    """A frozen pydantic model that converts to a dict and to JSON."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)


class Answer(Record):
    """The base class of every command's result. `workload` is None if it is not about one model."""

    format: str
    format_version: int = Field(default=RESULT_FORMAT_VERSION, ge=1)
    workload: Workload | None = None
    assumptions: list[str] = Field(default_factory=list)
    warnings: list[str] = Field(default_factory=list)
    basis: dict[str, Basis] = Field(default_factory=dict)


class Result(Answer):
    """A result that is about one workload."""

    workload: Workload
    lengths: Lengths | None = None  # with --data or --mean-seq


def basis_of(
    *, counted: Iterable[str] = (), predicted: Iterable[str] = (), measured: Iterable[str] = ()
) -> dict[str, Basis]:
    """Map each figure's key to how it was obtained."""
    basis: dict[str, Basis] = dict.fromkeys(counted, "counted")
    basis.update(dict.fromkeys(predicted, "predicted"))
    basis.update(dict.fromkeys(measured, "measured"))
    return basis
