"""What `dryfit run` tells the process that runs a script, and what that process hands back beside its trace."""

from typing import Literal, NamedTuple

from pydantic import BaseModel

JOB_FILE, RECORD_FILE, TRACE_FILE = "job.json", "record.json", "trace.json"
NO_LINE = -1

# Why the script stopped. "limit" is dryfit's inability to go on, and "error" is the script's own fault.
Ending = Literal["steps", "epoch", "finished", "timeout", "error", "limit"]


class ScriptJob(BaseModel):
    script: str  # a path, or with `is_module` a module's name
    is_module: bool
    argv: list[str]
    gpu: str  # the GPU's specification, as JSON
    gpus: int
    gpus_per_node: int = 8
    network: float | None = None
    rank: int
    torchrun: bool
    mailbox: str = ""  # the folder in which ranks leave the objects that they send
    steps: int
    through_epoch: bool = False
    debug: bool = False


class Line(NamedTuple):
    file: str
    number: int


class Branch(NamedTuple):
    """A line of the script at which a value from the GPU decided what ran next."""

    line: Line
    value: str


class Keeper(NamedTuple):
    """A variable that holds on to the tensors of earlier steps, and the line that adds to it."""

    variable: str
    line: Line


class Repeat(NamedTuple):
    """A span of the trace's ops that stands for several like it, such as a model's pass for each of some tokens."""

    start: int
    end: int
    times: int


class ScriptRecord(BaseModel):
    ending: Ending
    cause: str = ""  # of an error or a limit; at a timeout, what the script failed to do
    stopped_at: Line | None = None
    step_ends: list[int] = []  # for each step, how many of the trace's ops had run by its end
    lines: list[Line] = []
    storage_lines: list[int] = []  # for each storage, the index of the line that allocated it
    sync_lines: dict[int, int] = {}  # for each op that waits for the GPU, the index of its line
    communicating_ops: list[int] = []  # those that run on the communication stream
    early_starts: dict[int, int] = {}  # for a collective that need not wait for all earlier ops, how many it waits for
    repeats: list[Repeat] = []
    branches: list[Branch] = []
    keepers: list[Keeper] = []
    expandable_segments: bool = False
    params: int = 0
    trainable_params: int = 0
