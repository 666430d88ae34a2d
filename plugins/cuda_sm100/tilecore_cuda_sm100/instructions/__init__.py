"""Blackwell's instructions: for each, its PTX and its model for the emulator.

Each function maps an `ir.Call`'s constants to a `DeviceFunction`. Its docstring reads "(arguments) effect".
"""

from tilecore_cuda_sm80.api import by_name

from . import launch_control, memory, products

BY_NAME = by_name(*memory.INSTRUCTIONS, *products.INSTRUCTIONS, *launch_control.INSTRUCTIONS)
