"""The functions of `ir.CHECKS`, which only the emulator runs. Macros put the check before the load that it guards."""

from __future__ import annotations

from ..device_function import DeviceFunction

# Each macro takes its value last, as `...`, so that commas in template arguments do not split the value.
_PLACE = "subject, tile, size, owners, owner, width, first, count"
_RANGE = "subject, first, count, extent"
_MACROS = {
    "in_range": f"({_RANGE}, ...) (emu::check_range(__LINE__, {_RANGE}), (__VA_ARGS__))",
    "was_written": f"({_PLACE}, ...) (emu::check_written(__LINE__, {{{_PLACE}}}), (__VA_ARGS__))",
    "now_written": f"({_PLACE}, ...) emu::noting_written({{{_PLACE}}}, (__VA_ARGS__))",
}
CHECKS = {name: DeviceFunction(name, "", f"#define {name}{macro}") for name, macro in _MACROS.items()}
