"""The habits of peft's adapters."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from dryfit._workload.habits.group import Habits
from dryfit._workload.option import Option


@dataclass(frozen=True)
class AdapterHabits(Habits):
    title = "Adapters"
    modules_to_save: Annotated[
        str | None,
        Field(pattern=r"^[\w.]+(,[\w.]+)*$"),
        Option("Modules of which peft trains a whole copy beside LoRA, named with commas, such as lm_head."),
    ] = None
