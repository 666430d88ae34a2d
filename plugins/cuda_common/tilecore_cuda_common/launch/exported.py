"""A module's part of an exported launcher: its cubins and its launches, as C for `exported.h`."""

from __future__ import annotations

import struct
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

from tilecore import ir
from tilecore.backend import HostCode, HostWriter
from tilecore.target import Target

from ..targets import Version, architecture
from ..tensor_map import LARGE_TENSOR_BIT, LAST_FAULTY_DRIVER
from .description import Encoding, Launch, describe, zeros_symbol


def host_code(
    c: HostWriter, cubins: Mapping[Version, bytes], names: Sequence[str], program: ir.Program, target: Target
) -> HostCode:
    launches = [describe(kernel, target) for kernel in program.kernels]
    versions = [(*version, int(architecture(version, target).endswith("a"))) for version in cubins]
    images = [f"{c.symbol}_{architecture(version, target)}" for version in cubins]
    kernels = [_kernel(c, launch, name) for launch, name in zip(launches, names, strict=True)]
    module = c.braces(
        len(versions), c.array("const tc_cuda_version", versions), c.array("const uint64_t *const", images),
        len(kernels), c.array("const tc_cuda_kernel", kernels),
    )  # fmt: skip
    definitions = [f"static const uint64_t {n}[] = {_words(x)};" for n, x in zip(images, cubins.values(), strict=True)]
    definitions.append(f"static const tc_cuda_module {c.symbol}_module = {module};")

    body = ["static tc_cuda_loaded *list;", "tc_cuda_loaded *loaded;"]
    body.append(f"TC_TRY(tc_cuda_load(call, &{c.symbol}_module, &list, &loaded));")
    for at, launch in enumerate(launches):
        if (resident := launch.kernel.resident_blocks) is not None:
            body.append(f"{c.value(resident)} = loaded->functions[{at}].resident_blocks;")
        body += _launch(c, launch, f"launch{at}")
    everything = c.array("tc_cuda_work", [f"launch{at}" for at in range(len(launches))])
    limits = c.array("int64_t", target.max_grid)
    body.append(f"return tc_cuda_run(call, &{c.symbol}_module, loaded, {everything}, {limits});")
    return HostCode(Path(__file__).with_suffix(".h"), definitions, f"tc_cuda_fits(call, &{c.symbol}_module)", body)


def _words(cubin: bytes) -> str:
    """The cubin as a C array of 64-bit words, which aligns it and compiles in an eighth of the time of bytes."""
    words = struct.iter_unpack("<Q", cubin + bytes(-len(cubin) % 8))
    return "{\n" + textwrap.fill(", ".join(f"{word:#x}" for (word,) in words), 120) + "\n}"


def _kernel(c: HostWriter, launch: Launch, name: str) -> str:
    kernel, settings = launch.kernel, [number for setting in launch.settings for number in setting]
    attributes = c.array("const tc_cuda_attribute", [(kind, 0, [value]) for kind, value in launch.attributes])
    config = kernel.cluster, (kernel.threads, 1, 1), kernel.shared_bytes, "NULL", attributes, len(launch.attributes)
    is_counted = int(kernel.resident_blocks is not None)
    zeros = "NULL", 0, 0
    if buffer := kernel.left_zeroed:
        position = next(at for at, each in enumerate(kernel.parameters) if each is buffer)
        zeros = c.text(zeros_symbol(name)), position, kernel.zeroed.index(buffer)
    return c.braces(c.text(name), config, is_counted, len(launch.settings), c.array("const int", settings), *zeros)


def _launch(c: HostWriter, launch: Launch, name: str) -> list[str]:
    """The C that describes one launch. Parameters are 64-bit values, whose first (low) bytes the kernel reads."""
    places, encodings, repairs = [], list[str](), dict(launch.repairs)
    for at, parameter in enumerate(launch.parameters):
        if isinstance(parameter, Encoding):
            places.append(f"&{name}_maps[{len(encodings)}]")
            is_wrong = f"tc_cuda.version <= {LAST_FAULTY_DRIVER} && {c.value(repairs.get(at, 0))}"
            wrong_bits = f"{is_wrong} ? {LARGE_TENSOR_BIT} : 0" if at in repairs else 0
            encodings.append(c.braces(places[-1], *parameter, wrong_bits))
        else:
            places.append(f"&{c.value(parameter)}")
    zeroings = [each for zeroing in launch.zeroings for each in zeroing]
    fields = c.braces(
        launch.kernel.grid, c.array("void *", places),
        len(encodings), c.array("tc_cuda_encoding", encodings),
        len(launch.zeroings), c.array("int64_t", zeroings),
    )  # fmt: skip
    return [f"tc_cuda_map {name}_maps[{len(encodings)}];"] * bool(encodings) + [f"tc_cuda_work {name} = {fields};"]
