"""CUDA's streams and events, as far as they decide memory and the overlap of collectives.

The allocator keeps a pool for each stream. Kernels on any stream are timed as if on the default one, since they share
the GPU. An overlapping collective writes a token, an empty storage, and the default stream waits by reading it.
Collectives end in the order in which they began, so the highest token stands for all earlier ones.
"""

import threading
from contextlib import AbstractContextManager, nullcontext
from itertools import count
from typing import Any, Self

import torch

from dryfit._capture import cuda_api
from dryfit._dry_run.script_log import ScriptLog
from dryfit._ir.trace import LIFETIME

NO_TOKEN = -1


class Streams:
    def __init__(self, log: ScriptLog) -> None:
        self._log = log
        self._numbers = count()
        self._of_thread = threading.local()
        self.default = self.new_stream()

    @property
    def current(self) -> "_Stream":
        return getattr(self._of_thread, "stream", self.default)

    def start(self) -> None:
        self._log.current_stream = lambda: self.current.number
        answers = {
            "Stream": lambda _: self.new_stream(),
            "Event": lambda _: _Event(self),
            "current_stream": lambda _: self.current,
            "default_stream": lambda _: self.default,
        }
        for owner in (torch.cuda, torch.accelerator):
            for name in answers.keys() & vars(owner).keys():
                setattr(owner, name, cuda_api.stand_in_for(getattr(owner, name), answers[name]))
            vars(owner).update(set_stream=self.switch_to)
        vars(torch.cuda).update(stream=_context_of, StreamContext=_context_of)

    def ready_at(self, stream: Any) -> int:
        """Return how many of the recorded ops must have run before a stream's next work can."""
        return len(self._log.ops) if stream is self.default else getattr(stream, "ready_at", len(self._log.ops))

    def new_stream(self) -> "_Stream":
        stream = _Stream(device="cpu")
        stream.streams, stream.number, stream.entered_from = self, next(self._numbers), []
        return stream

    def switch_to(self, stream: Any) -> None:
        if isinstance(stream, _Stream):
            self._of_thread.stream = stream

    def wait_for(self, token: int, stream: Any = None) -> None:
        """Make a stream, or else the current one, wait for the collective that writes a token."""
        stream = stream if isinstance(stream, _Stream) else self.current
        if token > stream.token:
            stream.token = token
            if stream is self.default:
                self._log.append(LIFETIME, (token,))


def _context_of(stream: Any) -> AbstractContextManager[Any]:
    return stream if isinstance(stream, _Stream) else nullcontext()


class _Stream(cuda_api.Stream):
    streams: Streams
    number: int
    entered_from: list["_Stream"]
    token = NO_TOKEN  # of the latest collective that its work comes after
    ready_at = 0  # how many of the default stream's ops its work comes after
    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__

    def __enter__(self) -> Self:
        self.entered_from.append(self.streams.current)
        self.streams.switch_to(self)
        return self

    def __exit__(self, *_: object) -> None:
        self.streams.switch_to(self.entered_from.pop())

    def wait_event(self, event: Any) -> None:
        self.ready_at = max(self.ready_at, self.streams.ready_at(event))
        self.streams.wait_for(getattr(event, "token", NO_TOKEN), self)

    wait_stream = wait_event

    def record_event(self, event: Any = None) -> Any:
        event = event or _Event(self.streams)
        event.record(self)
        return event


class _Event(cuda_api.Event):
    def __init__(self, streams: Streams) -> None:
        super().__init__()
        self.streams, self.token = streams, NO_TOKEN
        self.ready_at = 0

    def record(self, stream: Any = None) -> None:
        super().record(stream)
        self.ready_at = self.streams.ready_at(stream or self.streams.current)
        self.token = getattr(stream or self.streams.current, "token", NO_TOKEN)

    def wait(self, stream: Any = None) -> None:
        (stream if isinstance(stream, _Stream) else self.streams.current).wait_event(self)
