"""Runs the operators behind torch.distributed's collectives, so that none of them reaches a backend."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _create_work_from_future, _resolve_process_group

from dryfit._base.errors import ModelError
from dryfit._capture import torch_private
from dryfit._capture.operators import by_name, describe, tensors_of
from dryfit._capture.values import cell_of
from dryfit._dry_run.ranks import received
from dryfit._dry_run.ranks.links import Links
from dryfit._dry_run.ranks.streams import NO_TOKEN
from dryfit._dry_run.script_log import META, ScriptLog
from dryfit._ir.collectives import CollectiveName
from dryfit._ir.trace import LIFETIME

_KINDS: dict[CollectiveName, str] = {
    "all_reduce": "allreduce allreduce_coalesced all_reduce all_reduce_coalesced",
    "all_gather": "allgather allgather_base allgather_coalesced allgather_into_tensor_coalesced gather "
    "gather_into_tensor all_gather_into_tensor all_gather_into_tensor_out all_gather_into_tensor_coalesced",
    "reduce_scatter": "reduce_scatter reduce_scatter_base reduce_scatter_tensor reduce_scatter_tensor_out "
    "reduce_scatter_tensor_coalesced scatter",
    "all_to_all": "alltoall alltoall_base all_to_all_single shard_dim_alltoall",
    "broadcast": "broadcast",
    "reduce": "reduce",
}
_KIND_OF = {operator: kind for kind, operators in _KINDS.items() for operator in operators.split()}
_POINT_TO_POINT = ("send", "isend", "recv", "irecv", "recv_any_source")
_INPUTS = ("input", "inputs", "input_tensor", "input_tensors", "input_list", "tensors", "tensor")
_OUTPUTS = ("out", "output", "outputs", "output_tensor", "output_tensors", "output_lists")
_Named = dict[str, Any]


class _Work(dist.Work):
    """The handle of an asynchronous collective."""

    def __init__(self, wait: Callable[[], None], future: Any) -> None:
        super().__init__()
        self._wait, self._future = wait, future

    def wait(self, timeout: Any = None) -> bool:
        self._wait()
        return True

    def get_future(self) -> Any:
        return self._future


class Collectives:
    """A handler for the operators in `NAMESPACES`."""

    NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor")

    def __init__(self, log: ScriptLog, links: Links) -> None:
        self.peers: set[int] = set()  # the ranks that this one sends tensors to, or receives them from
        self.latest_token = NO_TOKEN
        self._log, self._links = log, links
        self._tokens: dict[int, int] = {}  # by storage, of the functional collectives that have yet to be waited for

    def __call__(self, op: Any, args: tuple[Any, ...], kwargs: _Named) -> Any:
        name, named = describe(op).short_name.strip("_"), by_name(op, args, kwargs)
        if name == "wait_tensor":
            self._links.wait(self._tokens.pop(self._log.storage_of(args[0]), NO_TOKEN))
            return args[0]
        if name == "wrap_tensor_autograd":  # its meta kernel would wrap a new tensor
            return sys.modules["torch.distributed._functional_collectives"].AsyncCollectiveTensor(args[0])
        if "process_group" in named:
            return self._run_with_work(op, name, named)
        if "group_name" in named:
            return self._run_functional(op, name, named, args, kwargs)
        return op(*args, **kwargs)

    def _run_with_work(self, op: Any, name: str, named: _Named) -> Any:
        group = dist.ProcessGroup.unbox(named["process_group"])
        outputs = _operands(named, _OUTPUTS)
        token = self._exchange(name, group, named, outputs, is_async=named.get("async_op", True))
        future: Any = torch.futures.Future()
        future.set_result(outputs or _operands(named, _INPUTS))
        work = _create_work_from_future(future).boxed()
        self.latest_token = max(token, self.latest_token)
        if name == "allreduce" and named.get("async_op", True) and torch._C._current_graph_task_id() != -1:
            # DDP waits for its buckets in C++, when backward ends.
            torch.autograd.Variable._execution_engine.queue_callback(partial(self._links.streams.wait_for, token))
        returned = len(torch_private.schema_of(op).returns)
        return (next(iter(named.values())), work) if returned == 2 else work if returned else None

    def _run_functional(self, op: Any, name: str, named: _Named, args: tuple[Any, ...], kwargs: _Named) -> Any:
        group = named["group_name"]
        group = _resolve_process_group(named["group_name"]) if isinstance(group, str) else group
        inputs = _operands(named, _INPUTS)
        if describe(op).mutated or name in _POINT_TO_POINT:
            result = named.get("out", args[0])
        elif all(tensor.is_meta for tensor in inputs):
            result = op(*args, **kwargs)
            self._log.append(LIFETIME, tuple(map(self._log.storage_of, inputs)), tensors_of(result))
        else:
            shapes = op(*torch_private.tree_map_only(Tensor, lambda tensor: tensor.to(META), args), **kwargs)
            result = torch_private.tree_map_only(Tensor, lambda each: torch.zeros_like(each, device="cpu"), shapes)
        outputs = tensors_of(result)
        token = self._exchange(name, group, named, outputs, is_async=name != "shard_dim_alltoall")
        self._tokens |= {cell_of(tensor).storage: token for tensor in outputs if tensor.is_meta}
        return result

    def _exchange(self, name: str, group: Any, named: _Named, outputs: list[Tensor], *, is_async: bool) -> int:
        """Fill the outputs and record the collective. Return its token."""
        ranks, inputs = dist.get_process_group_ranks(group), _operands(named, _INPUTS)
        if name in ("barrier", "monitored_barrier"):
            if name == "barrier" and "nccl" in dist.get_backend_config(group) and self._log.storage_bytes:
                self._links.exchange("all_reduce", 4, ranks)
                self._log.synchronize()
            return NO_TOKEN
        if name in _POINT_TO_POINT:
            peer = ranks[named.get("dst", named.get("src", group.rank() - 1))]
            self.peers.add(peer)
            ranks = [ranks[group.rank()], peer]
            for tensor in inputs if "recv" in name else ():
                received.fill_from_peer(tensor)
        elif name in _KIND_OF:
            _fill(_KIND_OF[name], group.rank(), len(ranks), named, inputs, outputs or inputs)
        else:
            raise ModelError(f"The collective {name} is not known")
        if max(map(self._log.storage_of, inputs + outputs), default=-1) < 0:
            return NO_TOKEN
        nbytes = max(sum(tensor.nbytes for tensor in tensors) for tensors in (inputs, outputs))
        if name in ("gather", "gather_into_tensor", "scatter") and not (inputs and outputs):  # this is not the root
            nbytes *= len(ranks)
        return self._links.exchange(_KIND_OF.get(name, "broadcast"), nbytes, ranks, is_async=is_async)

    def with_waiting(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a process group's method, and return a handle whose `wait` is recorded."""
        earlier = self.latest_token
        work = method(*args, **kwargs)
        if work is None or self.latest_token == earlier:
            return work
        return _Work(partial(self._links.wait, self.latest_token), work.get_future())


def _operands(named: _Named, names: tuple[str, ...]) -> list[Tensor]:
    return tensors_of([named.get(name) for name in names])


def _fill(
    kind: CollectiveName, rank: int, ranks: int, named: _Named, inputs: list[Tensor], outputs: list[Tensor]
) -> None:
    is_divided = kind in ("reduce_scatter", "all_to_all")
    for index, output in enumerate(outputs if inputs else ()):
        source = inputs[index % len(inputs)]
        if is_divided and "input_tensors" in named:  # a list with a tensor for each rank
            source = inputs[rank]
        elif is_divided:
            source = received.share_of(source, rank, ranks, named.get("input_split_sizes", ()))
        if output is not source:
            received.copy(output, source)
        if "reduce_op" in named:
            received.reduce(output, _name_of(named["reduce_op"]), ranks)


def _name_of(operation: Any) -> str:
    return operation if isinstance(operation, str) else dist.ReduceOp.RedOpType(operation.op()).name.lower()
