"""Prints thread IR as CUDA. NVRTC and the emulator compile the same text for the kernels."""

from .program import print_program
from .source import Source

__all__ = ["Source", "print_program"]
