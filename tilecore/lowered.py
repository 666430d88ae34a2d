"""What lowering hands to the runtime and to a back end."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .errors import Location
from .ir import Buffer, Expr, Program

Aliases = tuple[tuple[Buffer, Buffer], ...]


@dataclass(frozen=True)
class Fallback:
    """A simpler plan, to try when the assembler spills a kernel's registers or serialises its products."""

    text: str
    cures_spills: bool
    cures_serial_products: bool
    harmless_bytes: int = 96  # spills up to this size are mostly of registers that the inner loop does not use
    ctas: int = 0  # it limits a thread's registers, so that this many CTAs fit an SM


# In the order in which they are tried.
FALLBACKS = {
    "masks_in_place": Fallback("no exponential is computed ahead of its mask", True, True, harmless_bytes=16),
    "fewer_ctas": Fallback("an SM holds half as many CTAs", True, True),
    "one_cta": Fallback("one CTA has all the registers of an SM", True, True),
    "second_wave": Fallback("not all of the grid runs at once", True, False, harmless_bytes=16),
    "tiles_in_shared": Fallback("no shared tile is kept in registers", True, False),
    "fragments_in_place": Fallback("nothing is loaded into registers an iteration ahead", True, False),
    "loads_in_place": Fallback("no parallel loop issues its loads first", True, True, harmless_bytes=16),
    "tiles_in_order": Fallback("no tile's first product is issued during the tile before", True, True),
    "products_in_order": Fallback("no product is put off to the next iteration", True, True),
    "more_threads": Fallback("the fragments are spread over more threads", True, False),
    "early_waits": Fallback("each product is waited for before any other work", False, True),
    "second_cta": Fallback("a thread has only as many registers as let two CTAs share an SM", False, False, 32, 2),
    "third_cta": Fallback("a thread has only as many registers as let three CTAs share an SM", False, False, 32, 3),
}


@dataclass(frozen=True)
class Note:
    """A decision that `kernel.explain()` reports."""

    topic: str  # such as "product", "copy", "conversion", "schedule", "memory", "registers", "access" or "banks"
    text: str
    location: Location | None = None
    waste: int = 0  # a rough cost in cycles per warp, used only to rank the notes


@dataclass(frozen=True, eq=False)
class Checked:
    program: Program
    subjects: tuple[tuple[Buffer, int], ...]  # by a check's `subject` number: the buffer and axis that it checks


@dataclass(frozen=True, eq=False)
class Lowered:
    """A program in thread IR, with the assumptions that it makes about a call.

    Lowering may assume an ordinary call: aligned tensors, dynamic row strides that are whole vectors, and offsets that
    fit 32 bits. A call that violates `alignments` or `requires` gets a lowering for its own `Irregularity`, or else a
    lowering that assumes nothing. What that one still lists, the program itself needs, and such a call is refused.
    """

    program: Program  # its parameters are those of the traced program, the very same objects
    alignments: Mapping[Buffer, int]  # in bytes, for the tensors that need more than their element's size
    requires: tuple[Expr, ...]  # conditions on dynamic sizes and scalar parameters
    touched: frozenset[Buffer]  # the tensors that some kernel reads or writes; any other may be None
    written: frozenset[Buffer]
    notes: tuple[Note, ...]
    history: tuple[tuple[str, Program], ...]  # the program after each pass, by the pass's name
    layouts: Mapping[Buffer, Any] = field(default_factory=dict)  # of the fragments
    # For an emulator: `checked(strict)` lowers the program again with `ir.CHECKS` added. The result takes the same
    # calls, but may have other workspaces. It is None if every check is proved at compile time.
    checked: Callable[[bool], Checked | None] | None = None
    # Pairs of parameters that must be the very same tensor. No other tensor may overlap one that is written.
    aliases: Aliases = ()
    # For each kernel: the `FALLBACKS` applied to it, and the unapplied ones that would change its lowering.
    fallbacks: tuple[tuple[str, ...], ...] = ()
    open_fallbacks: tuple[frozenset[str], ...] = ()
