"""Checking and timing kernels on generated inputs. Times are in milliseconds."""

from ._profiler import Profiler
from ._supply import TensorSupplyType, get_tensor_supply
from ._timing import EmulatedTime, do_bench

__all__ = ["EmulatedTime", "Profiler", "TensorSupplyType", "do_bench", "get_tensor_supply"]
