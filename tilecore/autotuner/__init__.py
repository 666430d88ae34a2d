"""Choosing the fastest of several configurations of a kernel."""

from ._api import AutoTuner, autotune, set_autotune_inputs
from ._search import AutotuneResult

__all__ = ["AutoTuner", "AutotuneResult", "autotune", "set_autotune_inputs"]
