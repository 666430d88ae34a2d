"""A plugin with the least back end that the kit allows: it only emulates. Its targets have warps of 8 and 16 lanes."""

from functools import cache

from tilecore.backend import Backend, Module
from tilecore.hookspecs import hookimpl
from tilecore.simt import Dialect
from tilecore.simt.emulator import emulate, is_strict
from tilecore.simt.printer import print_program
from tilecore.target import Target

API_VERSION = 1
FEATURES = frozenset({"atomics", "fp8", "fp4", "print", "random", "named_barriers", "redux", "sync_grid"})


class NoDevice(Dialect):
    """The emulator runs the kit's models, so the device's bodies can be empty."""

    def instruction(self, name, lanes):
        return ""

    def cast(self, source, dtype):
        return "return {};" if "bfloat16" not in (source, dtype) else None

    def atomic(self, access, use):
        return []

    def arithmetic(self, name, dtype):
        return "return {};" if name.endswith("_rn") else None


class Emulated(Module):
    source = ""

    def __init__(self, lowered, dialect, intrinsics):
        self.source = print_program(lowered.program, dialect, intrinsics).text
        self.emulation = cache(lambda strict: emulate(lowered, dialect, intrinsics, strict))

    def run(self, bindings, device):
        self.emulation(is_strict()).run(bindings)


class Narrow(Backend):
    name = "narrow"

    def build(self, lowered, target, options, intrinsics):
        return Emulated(lowered, NoDevice(target, options), intrinsics)

    def emulates(self, target, device):
        return True


@hookimpl
def tilecore_targets():
    return [Target(f"lanes{n}", "narrow", (1, 0), FEATURES, shared_bytes=1 << 17, warp_size=n) for n in (16, 8)]


@hookimpl
def tilecore_backends():
    return [Narrow()]
