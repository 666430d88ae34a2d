"""Moves a thread's part of an accumulator to or from global memory in one asm statement, which compiles faster.

Elements have 32 bits. In memory they form 16-byte vectors of four, which are `pitch` bytes apart.
"""

from __future__ import annotations

import textwrap
from collections.abc import Callable
from functools import partial

from tilecore_cuda_common import DeviceFunction


def _move(loads: bool, dtype: str, count: int, pitch: int) -> DeviceFunction:
    """(Ref to `count` local elements, Ref to the first element in global memory)"""
    if dtype not in ("float32", "int32") or count % 4 or pitch % 16:
        raise ValueError(f"{count} elements of {dtype}, at a pitch of {pitch} bytes, are no whole 16-byte vectors")
    kind, ptx, constraint = ("float", "f32", "f") if dtype == "float32" else ("int", "s32", "r")
    lines = []
    for vector in range(count // 4):
        four, place = ", ".join(f"%{4 * vector + i}" for i in range(4)), f"[%{count} + {vector * pitch}]"
        lines.append(
            f"ld.global.v4.{ptx} {{{four}}}, {place};" if loads else f"st.global.v4.{ptx} {place}, {{{four}}};"
        )
    acc = ", ".join(f'"{"=" * loads}{constraint}"(d[{i}])' for i in range(count))
    operands = f"{acc} :" if loads else f": {acc},"
    device = [
        f"auto* d = ({kind}*)acc;",
        "asm volatile(",
        *(f'  "{line}"' for line in lines),
        *(
            f"  {line}"
            for line in textwrap.wrap(f': {operands} "l"(__cvta_generic_to_global(memory)) : "memory");', 110)
        ),
    ]
    held, stored = ("acc + 16 * i", "16"), (f"memory + {pitch} * i", "16, 16")
    source, target = (stored, held) if loads else (held, stored)
    host = f"""
        for (int i = 0; i < {count // 4}; ++i) {{
          unsigned four[4];
          emu::read(four, {source[0]}, {source[1]});
          emu::write({target[0]}, four, {target[1]});
        }}
    """
    name = f"{'load' if loads else 'store'}_{count}_{kind}_accumulator_{pitch}"
    return DeviceFunction.define(f"void {name}(Address acc, Address memory)", "\n".join(device), host)


INSTRUCTIONS: dict[str, Callable[..., DeviceFunction]] = {
    "load_accumulator": partial(_move, True),
    "store_accumulator": partial(_move, False),
}
