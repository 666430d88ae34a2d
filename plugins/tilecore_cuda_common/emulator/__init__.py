"""Runs generated CUDA on the CPU, and checks it for races, deadlocks and bad accesses. See docs/emulator.md."""

from .emulation import Emulation

__all__ = ["Emulation"]
