"""The parts of Ampere that later architectures reuse: the metadata of sparse products, and tables of instructions."""

from .definitions import by_name, without_operands
from .instructions import SPARSITY_MODEL
from .mma import metadata_lanes

__all__ = ["SPARSITY_MODEL", "by_name", "metadata_lanes", "without_operands"]
