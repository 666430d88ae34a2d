"""What any call of a traced program may do to memory.

A lowering knows only the calls that it is for. One that assumes rows of whole vectors has dropped the store in
`if n % 4: tail[i] = x`.
"""

from __future__ import annotations

from .. import ir
from ..lowered import Lowered


class Uses:
    def __init__(self, program: ir.Program, ordinary: Lowered) -> None:
        body = [stmt for kernel in program.kernels for stmt in kernel.body]
        self.touched = {each.root for each in ir.buffers_in(body) if each.scope == "global"} | ordinary.touched
        self.written = self.touched & ir.roots_written(body) | ordinary.written
        own = {*program.parameters, *ordinary.program.workspaces}
        self.writes_addresses = bool(program.sources or self.written - own)
        # Whether a call matters even if nothing uses the tensors that it is given or returns.
        self.has_effects = self.writes_addresses or any(s.name in ("assert", "print") for s in ir.find(body, ir.Call))
