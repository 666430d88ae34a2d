"""Native launch stubs without a compiler: *scripts*, and the small interpreter (the *machine*) that runs them.

A script is a list of operations on 64-bit registers, some of which call C functions. Python calls it as a built-in
function. The machine is the same for every kernel: TVM's LLVM builds it once per process, so a kernel's own launch stub
costs only the building of a list, and is freed with the kernel.

The registers are contiguous in a frame on the C stack, which each call fills from the script's *image* of initial
values. So consecutive registers can serve as a C struct or array, and any number of threads can run one script at once.
"""

from __future__ import annotations

import ctypes
import struct
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import tvm_ffi

from tilecore import ir

_MOST_ARGUMENTS = 12  # every call passes this many; the C calling conventions let a function ignore the rest
_METH_FASTCALL = 0x80
_WORDS = range(_MOST_ARGUMENTS)


def _compare(predicate: str) -> str:
    return f"%$.bit = icmp {predicate} i64 %a, %b\n %$ = zext i1 %$.bit to i64"


# Each operation computes %$ from %a and %b, the values of its two operands.
_OPERATIONS = {
    **{name: f"%$ = {name} i64 %a, %b" for name in ("add", "sub", "mul", "sdiv", "srem", "and", "or", "xor")},
    **{name: f"%$.count = and i64 %b, 63\n %$ = {name} i64 %a, %$.count" for name in ("shl", "ashr")},
    **{name: _compare(name) for name in ("eq", "ne", "slt", "sle", "ule")},
    "load": "%$.at = getelementptr i8, ptr %pointer, i64 %b\n %$ = load i64, ptr %$.at, align 1",
    "store": "store i64 %b, ptr %pointer\n %$ = add i64 %b, 0",
    # The arguments are the registers from the second operand on.
    "call": "".join(f"%$.p{n} = getelementptr i64, ptr %b.at, i32 {n}\n " for n in _WORDS)
    + "".join(f"%$.{n} = load i64, ptr %$.p{n}\n " for n in _WORDS)
    + f"%$ = call i64 %pointer({', '.join(f'i64 %$.{n}' for n in _WORDS)})",
    "call_double": "%$.real = call double %pointer(i64 %b)\n %$ = bitcast double %$.real to i64",
    "narrow": "%$.wide = bitcast i64 %a to double\n %$.real = fptrunc double %$.wide to float\n"
    " %$.bits = bitcast float %$.real to i32\n %$ = zext i32 %$.bits to i64",
}  # fmt: skip
_CODES = {name: code for code, name in enumerate((*_OPERATIONS, "jump_unless", "return"))}

# `self` is a bytes object: the number of registers, their initial values, and four int32 for each operation.
_MACHINE = """
define i64 @run(ptr %self, i64 %arguments, i64 %count) {{
start:
 %header = getelementptr i8, ptr %self, i32 {payload}
 %size = load i64, ptr %header
 %image = getelementptr i64, ptr %header, i32 1
 %code = getelementptr i64, ptr %image, i64 %size
 %frame = alloca i64, i64 %size, align 128
 %bytes = mul i64 %size, 8
 call void @llvm.memcpy.p0.p0.i64(ptr %frame, ptr %image, i64 %bytes, i1 false)
 store ptr %frame, ptr %frame
 %arguments.at = getelementptr i64, ptr %frame, i32 1
 store i64 %arguments, ptr %arguments.at
 %count.at = getelementptr i64, ptr %frame, i32 2
 store i64 %count, ptr %count.at
 br label %step
step:
 %here = phi i64 [0, %start], [%next, %keep], [%next, %do_jump_unless], [%b, %jump]
 %next = add i64 %here, 1
{fields}
 %result.at = getelementptr i64, ptr %frame, i32 %field1
 %a.at = getelementptr i64, ptr %frame, i32 %field2
 %b.at = getelementptr i64, ptr %frame, i32 %field3
 %a = load i64, ptr %a.at
 %b = load i64, ptr %b.at
 %pointer = inttoptr i64 %a to ptr
 switch i32 %field0, label %do_return [{cases}]
{operations}
keep:
 %result = phi i64 {results}
 store i64 %result, ptr %result.at
 br label %step
do_jump_unless:
 %fails = icmp eq i64 %a, 0
 br i1 %fails, label %jump, label %step
jump:
 br label %step
do_return:
 ret i64 %a
}}

; Gives the address of @run as an integer, in TVM's calling convention.
define i32 @__tvm_ffi_address(ptr %self, ptr %arguments, i32 %count, ptr %result) {{
 store i64 1, ptr %result
 %value = getelementptr i64, ptr %result, i32 1
 store ptr @run, ptr %value
 ret i32 0
}}

declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
"""


class _MethodDef(ctypes.Structure):
    _fields_ = [("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p)]


@cache
def _machine() -> _MethodDef:
    field = " %field$.at = getelementptr [4 x i32], ptr %code, i64 %here, i32 $\n %field$ = load i32, ptr %field$.at"
    text = _MACHINE.format(
        payload=bytes.__basicsize__ - 1,
        fields="\n".join(field.replace("$", str(n)) for n in range(4)),
        cases=" ".join(f"i32 {code}, label %do_{name}" for name, code in _CODES.items()),
        operations="\n".join(
            f"do_$:\n {code}\n br label %keep".replace("$", name) for name, code in _OPERATIONS.items()
        ),
        results=", ".join(f"[%{name}, %do_{name}]" for name in _OPERATIONS),
    )
    # An empty module's text states this machine's triple and data layout.
    header = tvm_ffi.get_global_func("codegen.LLVMModuleCreate")("llvm", "launch").inspect_source("ll")
    with tempfile.NamedTemporaryFile("w", suffix=".ll") as file:
        file.write(header + text)
        file.flush()
        module = tvm_ffi.load_module(file.name)
    method = _MethodDef(b"launch", module.get_function("address")(), _METH_FASTCALL, None)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((method, module)))  # built-in functions point to both, and own neither
    return method


def address_of(function: Any) -> int:
    """The address of a ctypes function."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@dataclass(frozen=True)
class Register:
    number: int

    def __add__(self, words: int) -> Register:
        return Register(self.number + words)


Value = Register | int
_FRAME, _ARGUMENTS, _COUNT = map(Register, range(3))
_DIRECT = {"bitand": "and", "bitor": "or", "bitxor": "xor", "shr": "ashr", "lt": "slt", "le": "sle"}


class Script:
    """Records a function of `count` Python arguments. A call returns False at the first `require` that fails."""

    def __init__(self, count: int) -> None:
        self._image = [0, 0, 0]
        self._code: list[int] = []
        self._constants: dict[int, Register] = {}
        self._computed: dict[tuple[Any, ...], Value] = {}  # by `evaluate`, on every path to the current operation
        self._kept: list[object] = []
        self._declined = self.block([0])
        self.require(self.op("eq", _COUNT, count))

    def _register(self, value: Value) -> Register:
        if isinstance(value, Register):
            return value
        if value not in self._constants:
            self._constants[value] = self.block([value])
        return self._constants[value]

    def block(self, values: Sequence[Value], alignment: int = 8) -> Register:
        """Allocates consecutive registers that hold the values, and returns the first."""
        self._image += [0] * (-len(self._image) % (alignment // 8))
        first = Register(len(self._image))
        self._image += [0 if isinstance(value, Register) else value % 2**64 for value in values]
        for offset, value in enumerate(values):
            if isinstance(value, Register):
                self.op("or", value, 0, into=first + offset)
        return first

    def address(self, register: Register) -> Register:
        return self.op("add", _FRAME, 8 * register.number)

    def op(self, name: str, a: Value, b: Value = 0, into: Register | None = None) -> Register:
        result = into or self.block([0])
        self._code += (_CODES[name], result.number, self._register(a).number, self._register(b).number)
        return result

    def call(self, function: int, *arguments: Value) -> Register:
        """Call the C function at an address. All of its parameters and its result are integers or pointers."""
        return self.op("call", function, self.block(arguments))

    def call_int(self, function: int, *arguments: Value, into: Register | None = None) -> Register:
        """`call`, for a function that returns a 32-bit int: the result's upper bits are cleared."""
        return self.op("and", self.call(function, *arguments), 0xFFFFFFFF, into)

    def python(self, function: str, *arguments: Value) -> Register:
        """Call a function of Python's C API."""
        return self.call(address_of(ctypes.pythonapi[function]), *arguments)

    def argument(self, position: int) -> Register:
        return self.op("load", _ARGUMENTS, 8 * position)

    def keep(self, anything: object) -> int:
        """The address of a Python object, which will live as long as the finished function."""
        self._kept.append(anything)
        return id(anything)

    def require(self, condition: Value) -> None:
        self.op("jump_unless", condition, self._declined)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        end, before = self.block([0]), dict(self._computed)
        self.op("jump_unless", condition, end)
        yield
        self._computed = before
        self._image[end.number] = len(self._code) // 4

    def evaluate(self, expr: ir.Expr | int, values: Mapping[Any, Value]) -> Value:
        """Records the computation of `expr`, as `ir.evaluate` would do it. A division by zero declines the call.

        What was computed before is not computed again, so the registers in `values` must not change afterwards.
        """
        if (constant := ir.value_of(expr)) is not None:
            return int(constant)
        name = ir.op_of(expr)
        if name == "var":
            return values[expr]
        operands = [self.evaluate(child, values) for child in ir.operands(expr)]
        if (key := (name, *operands)) not in self._computed:
            result = self._compute(name, *operands)
            self._computed[key] = result
        return self._computed[key]

    def _compute(self, name: str, a: Value, *others: Value) -> Value:
        if name in ("cast", "not", "bitnot"):
            return a if name == "cast" else self.op("eq", a, 0) if name == "not" else self.op("xor", a, -1)
        b = others[0]
        if name == "select":
            return self._select(a, b, others[1])
        if name in ("min", "max"):
            return self._select(self.op("slt", a, b), *((a, b) if name == "min" else (b, a)))
        if name in ("gt", "ge"):
            return self.op("slt" if name == "gt" else "sle", b, a)
        if name in ("div", "mod", "floordiv", "floormod"):
            return self._divide(name, a, b)
        return self.op(_DIRECT.get(name, name), a, b)

    def _select(self, condition: Value, chosen: Value, otherwise: Value) -> Register:
        result = self.block([otherwise])
        with self.when(condition):
            self.op("or", chosen, 0, into=result)
        return result

    def _divide(self, name: str, a: Value, b: Value) -> Register:
        if isinstance(b, Register) or b in (0, -1):  # the two divisions that trap
            self.require(b)
            self.require(self.op("ne", a, -(2**63)))
        result, remainder = self.op("sdiv" if name.endswith("div") else "srem", a, b), self.op("srem", a, b)
        if name.startswith("floor"):
            with self.when(remainder), self.when(self.op("slt", self.op("xor", remainder, b), 0)):
                self.op("add", result, -1 if name == "floordiv" else b, into=result)
        return result

    def finish(self) -> Callable[..., bool]:
        """Builds the Python function. It returns True if no `require` fails."""
        self.op("return", self.python("PyBool_FromLong", 1))
        self._image[self._declined.number] = len(self._code) // 4
        self.python("PyErr_Clear")
        self.op("return", self.python("PyBool_FromLong", 0))
        image = [*self._image, *[0] * _MOST_ARGUMENTS]
        packed = struct.pack(f"={1 + len(image)}Q{len(self._code)}i", len(image), *image, *self._code)
        make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.py_object)
        # The last parameter is meant for the function's module, and takes any object.
        function: Callable[..., bool] = make(("PyCFunction_NewEx", ctypes.pythonapi))(
            ctypes.addressof(_machine()), packed, tuple(self._kept)
        )
        return function
