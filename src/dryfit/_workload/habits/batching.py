"""The habits that decide how samples of uneven length become a batch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from dryfit._workload.habits.group import Habits
from dryfit._workload.option import Option
from dryfit._workload.workload import Trainer


@dataclass(frozen=True)
class BatchingHabits(Habits):
    title = "Batching"
    pad_to: Annotated[
        Literal["longest", "cap", "none"],
        Option("What a micro-batch is padded to: its longest sample, --seq, or nothing, as when it is padding-free."),
    ] = "longest"
    pad_multiple: Annotated[int, Field(ge=1, le=2**20), Option("Padded lengths are rounded up to a multiple.")] = 1
    group_by_length: Annotated[bool, Option("Samples of like length are batched together.")] = False
    overlong: Annotated[Literal["truncate", "drop"], Option("What happens to a sample beyond --seq.")] = "truncate"
    packer: Annotated[
        Literal["wrapped", "best-fit"],
        Option("How --packing fills rows: by cutting one stream of tokens, or with whole samples."),
    ] = "wrapped"
    varlen_attention: Annotated[
        bool, Option("Attention skips padding and stays within each packed sample, as flash_attention_2 lets it.")
    ] = False
    padding_mask: Annotated[
        bool, Option("Attention is given a mask for padding. Uneven lengths turn this on where it applies.")
    ] = False

    by_trainer: ClassVar[Mapping[Trainer, Mapping[str, Any]]] = {
        "trl": {"packer": "best-fit"},
        "axolotl": {"packer": "best-fit", "pad_multiple": 64, "overlong": "drop"},
        "llamafactory": {"packer": "best-fit", "pad_multiple": 8},
    }
