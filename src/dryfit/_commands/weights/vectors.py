"""A thin layer over llvmlite, to write a SIMD kernel as arithmetic and compile it for this processor.

The kernels use only plain float32 and integer instructions, so every processor gives the same bits. They are called
through ctypes, which lets go of the GIL.
"""

import ctypes
import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import binding, ir

LANES = 8
INT8, INT16, INT32, INT64, FLOAT = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
ITEM_TYPES = {"float32": FLOAT, "uint32": INT32, "uint16": INT16, "float16": INT16, "bfloat16": INT16}


class Value:
    """A vector of LANES numbers, or one number. Integers are unsigned."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.ir = builder, value
        self.item = getattr(value.type, "element", value.type)

    def _new(self, value: Any) -> "Value":
        return Value(self.builder, value)

    def like(self, other: Any) -> "Value":
        if isinstance(other, Value):
            return other
        return self._new(self.ir.type([other] * LANES if isinstance(self.ir.type, ir.VectorType) else other))

    def _apply(self, instruction: str, other: Any) -> "Value":
        return self._new(getattr(self.builder, instruction)(self.ir, self.like(other).ir))

    def __add__(self, other: Any) -> "Value":
        return self._apply("fadd" if self.item == FLOAT else "add", other)

    def __sub__(self, other: Any) -> "Value":
        return self._apply("fsub" if self.item == FLOAT else "sub", other)

    def __mul__(self, other: Any) -> "Value":
        return self._apply("fmul" if self.item == FLOAT else "mul", other)

    def __truediv__(self, other: Any) -> "Value":
        return self._apply("fdiv", other)

    def __lshift__(self, other: Any) -> "Value":
        return self._apply("shl", other)

    def __rshift__(self, other: Any) -> "Value":
        return self._apply("lshr", other)

    def __and__(self, other: Any) -> "Value":
        return self._apply("and_", other)

    def __or__(self, other: Any) -> "Value":
        return self._apply("or_", other)

    def _compare(self, relation: str, other: Any) -> "Value":
        compare = self.builder.fcmp_ordered if self.item == FLOAT else self.builder.icmp_unsigned
        return self._new(compare(relation, self.ir, self.like(other).ir))

    def __gt__(self, other: Any) -> "Value":
        return self._compare(">", other)

    def __lt__(self, other: Any) -> "Value":
        return self._compare("<", other)

    def where(self, condition: "Value", otherwise: Any) -> "Value":
        return self._new(self.builder.select(condition.ir, self.ir, self.like(otherwise).ir))

    def at_least(self, floor: Any) -> "Value":
        """Return the greater of the value and `floor`. NaN becomes `floor`."""
        return self.where(self > floor, floor)

    def at_most(self, ceiling: Any) -> "Value":
        return self.where(self < ceiling, ceiling)

    def convert(self, instruction: str, item: Any) -> "Value":
        return self._new(getattr(self.builder, instruction)(self.ir, ir.VectorType(item, LANES)))

    @property
    def bits(self) -> "Value":
        return self.convert("bitcast", INT32)

    @property
    def floats(self) -> "Value":
        return self.convert("bitcast", FLOAT)

    def lane(self, index: int) -> "Value":
        return self._new(self.builder.extract_element(self.ir, INT32(index)))

    def shuffle(self, other: "Value", lanes: Sequence[int]) -> "Value":
        return self._new(self.builder.shuffle_vector(self.ir, other.ir, ir.VectorType(INT32, LANES)(list(lanes))))


def transpose(rows: list[Value]) -> list[Value]:
    """Transpose an 8 by 8 tile with three rounds of shuffles, each of which is a single instruction."""
    rounds = (
        (1, (0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15)),
        (2, (0, 1, 8, 9, 4, 5, 12, 13), (2, 3, 10, 11, 6, 7, 14, 15)),
        (4, (0, 1, 2, 3, 8, 9, 10, 11), (4, 5, 6, 7, 12, 13, 14, 15)),
    )
    for step, *halves in rounds:
        rows = [rows[i & ~step].shuffle(rows[i | step], halves[bool(i & step)]) for i in range(LANES)]
    return [rows[i] for i in (0, 2, 1, 3, 4, 6, 5, 7)]


def host_processor() -> tuple[str, str]:
    try:
        return binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list the features on every system
        return "generic", ""


def built_once(build: Callable[..., Callable[..., None]]) -> Callable[..., Callable[..., None]]:
    """Cache a kernel builder, so that threads that want the same kernel wait for one compilation."""
    cached, building = functools.cache(build), threading.Lock()

    @functools.wraps(build)
    def kernel_for(*variant: Hashable) -> Callable[..., None]:
        with building:
            return cached(*variant)

    return kernel_for


class KernelBuilder:
    """A function under construction. Its arguments are 64-bit integers: addresses, strides in bytes, and counts."""

    def __init__(self, argument_count: int) -> None:
        self._module = ir.Module()
        function = ir.Function(self._module, ir.FunctionType(ir.VoidType(), [INT64] * argument_count), "kernel")
        self._builder = ir.IRBuilder(function.append_basic_block())
        self.arguments = [Value(self._builder, argument) for argument in function.args]

    def floats(self, value: float) -> Value:
        return Value(self._builder, ir.VectorType(FLOAT, LANES)([value] * LANES))

    def scratch(self, nbytes: int) -> Value:
        """Allocate stack space and return its address. Call it before any loop."""
        room = self._builder.alloca(INT8, nbytes)
        room.align = 64
        return Value(self._builder, self._builder.ptrtoint(room, INT64))

    def load(self, address: Value, dtype: str = "float32") -> Value:
        pointer = self._builder.inttoptr(address.ir, ir.VectorType(ITEM_TYPES[dtype], LANES).as_pointer())
        return Value(self._builder, self._builder.load(pointer, align=1))

    def store(self, address: Value, value: Value) -> None:
        self._builder.store(value.ir, self._builder.inttoptr(address.ir, value.ir.type.as_pointer()), align=1)

    @contextmanager
    def repeat(self, count: Value | int) -> Iterator[Value]:
        """Emit a loop and yield its index. The body runs at least once."""
        builder, before = self._builder, self._builder.block
        body = builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        index = Value(builder, builder.phi(INT64))
        index.ir.add_incoming(INT64(0), before)
        yield index
        following, after = index + 1, builder.append_basic_block()
        index.ir.add_incoming(following.ir, builder.block)
        builder.cbranch((following < count).ir, body, after)
        builder.position_at_end(after)

    def compile(self) -> Callable[..., None]:
        self._builder.ret_void()
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        cpu, features = host_processor()
        target = binding.Target.from_triple(binding.get_process_triple())
        machine = target.create_target_machine(cpu=cpu, features=features, jit=True)
        engine = binding.create_mcjit_compiler(binding.parse_assembly(str(self._module)), machine)
        engine.finalize_object()
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(self.arguments))
        function: Any = signature(engine.get_function_address("kernel"))
        function.engine = engine  # which owns the machine code
        return function  # type: ignore[no-any-return]
