"""The device functions that the printer itself supplies.

Plugins may list these in the `needs` of their own, and `emulator_type` helps them to write host models.
"""

from .memory import READ_WORDS, SHARED_ADDRESS, TENSOR_MAP, WRITE_WORDS
from .types import BIT_CAST, emulator_type

__all__ = ["BIT_CAST", "READ_WORDS", "SHARED_ADDRESS", "TENSOR_MAP", "WRITE_WORDS", "emulator_type"]
