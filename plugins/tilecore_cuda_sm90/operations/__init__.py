"""The `T.` operations with which a program schedules Hopper by hand. docs/hand-scheduling.md describes them."""

from . import barriers, copies, products, registers

OPERATIONS = (*barriers.OPERATIONS, *copies.OPERATIONS, *products.OPERATIONS, *registers.OPERATIONS)
