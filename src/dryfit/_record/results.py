"""What every result has. A result's attributes are the keys of its JSON."""

import json
from collections.abc import Iterable
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from dryfit._record.workload import Workload

RESULT_FORMAT_VERSION = 1

Basis = Literal["counted", "predicted", "measured"]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)


class Result(Record):
    format: str
    format_version: int = RESULT_FORMAT_VERSION
    workload: Workload
    assumptions: list[str]
    warnings: list[str]
    basis: dict[str, Basis]


def basis_of(
    *, counted: Iterable[str] = (), predicted: Iterable[str] = (), measured: Iterable[str] = ()
) -> dict[str, Basis]:
    basis: dict[str, Basis] = dict.fromkeys(counted, "counted")
    basis.update(dict.fromkeys(predicted, "predicted"))
    basis.update(dict.fromkeys(measured, "measured"))
    return basis
