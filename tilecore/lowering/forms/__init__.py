"""Rewrites the various ways of writing a GEMM into one form, so that the planner has only that form to match.

| File | The program has | It becomes |
|---|---|---|
| exits | `if c: return`, `if c: continue` | `if not c:` around what follows |
| grids, waves, numbering | a flat grid, `T.Persistent`, a loop over waves | a grid with an axis for each coordinate |
| lookups | a variable that a search through a table sets | a name for a pure function |
| copy_loops, pieces | a loop that only copies | a copy |
| element_loads | a loop that computes on a tensor's tile | a copy, and a loop on that |
| tuples | `x[j, 0]` and `x[j, 1]` | `x[2 * j]` and `x[2 * j + 1]` |
| stages | a main loop with one stage or none | a loop of two to four stages |
| results | a loop that finishes a result and stores it | a loop on fragments, and a copy |
"""

from .copy_loops import find_copy_loops
from .element_loads import stage_element_loads
from .exits import exits_to_branches
from .grids import recover_grid
from .lookups import inline_lookups, name_lookups
from .results import split_result_loops
from .stages import add_stages
from .tuples import merge_tuples

__all__ = [
    "add_stages",
    "exits_to_branches",
    "find_copy_loops",
    "inline_lookups",
    "merge_tuples",
    "name_lookups",
    "recover_grid",
    "split_result_loops",
    "stage_element_loads",
]
