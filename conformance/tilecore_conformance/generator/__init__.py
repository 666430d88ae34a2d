"""Random programs.

`programs` draws tile programs of awkward shapes and dtypes, each with a NumPy twin. `script` writes programs of control
flow, teams, extreme integers and schedules, whose reference is an interpreter.
"""

from .case import Case
from .control import Control
from .policies import policies_in
from .products import Products
from .programs import programs
from .scripts import Script

__all__ = ["Case", "Script", "policies_in", "programs", "script"]


def script(seed: int) -> Script:
    """The same program for a seed on every machine and target."""
    return (Products if seed % 3 == 2 else Control)(seed).script()
