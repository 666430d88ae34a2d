"""Choosing the fastest of several configurations of a kernel."""

from ._api import AutoTuner, autotune, set_autotune_inputs
from ._search import AutotuneResult, TuningError

__all__ = ["AutoTuner", "AutotuneResult", "TuningError", "autotune", "set_autotune_inputs"]
