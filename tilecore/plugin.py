"""The plugin API for strategies and schedules, beside `tilecore.ir` and `tilecore.hookspecs`."""

from .engines import BulkEngine, BulkLoad, LoadEngine, QueueEngine, RegisterEngine, Resources, WarpStore
from .layout.choose import vector_widths
from .layout.fragment import Digit, Layout
from .layout.shared import SharedLayout, flatten, unflatten
from .lowering.analysis.boxes import is_same
from .lowering.analysis.names import with_names_written_out
from .lowering.analysis.pressure import held_across_products
from .lowering.analysis.streams import (
    Stream,
    find_streams,
    foreseeable_in,
    in_iteration,
    in_version,
    replay,
    versioned_tile,
)
from .lowering.build import (
    call,
    digits_of,
    in_bounds,
    local,
    over_digits,
    place_value,
    ref,
    repeat,
    rewrite_knowing,
    store,
    when,
)
from .lowering.context import Context, MemoryPressure, Variant
from .lowering.planner.epilogue import OTHER_REGISTERS
from .lowering.planner.tile_scheduler import name_coordinates, panel_coordinates
from .lowering.tiles.lanes import aligned_run
from .lowering.tiles.loops import over_chunks, over_own_chunks
from .lowering.tiles.memory_layouts import keeps_runs
from .lowering.tiles.operations import plain_copy_cycles
from .strategy import (
    Background,
    CopyOffer,
    CopyStrategy,
    Decline,
    Operand,
    ProductOffer,
    ProductStrategy,
    Schedule,
    StorageSpace,
)

# Aliases that released plugins import.
Thrift = MemoryPressure
in_pass = in_iteration

__all__ = [
    "OTHER_REGISTERS", "Background", "BulkEngine", "BulkLoad", "Context", "CopyOffer", "CopyStrategy", "Decline",
    "Digit", "Layout", "LoadEngine", "MemoryPressure", "Operand", "ProductOffer", "ProductStrategy", "QueueEngine",
    "RegisterEngine", "Resources", "Schedule", "SharedLayout", "StorageSpace", "Stream", "Thrift", "Variant",
    "WarpStore", "aligned_run", "call", "digits_of", "find_streams", "flatten", "foreseeable_in",
    "held_across_products", "in_bounds", "in_iteration", "in_pass", "in_version", "is_same", "keeps_runs", "local",
    "name_coordinates", "over_chunks", "over_digits", "over_own_chunks", "panel_coordinates", "place_value",
    "plain_copy_cycles", "ref", "repeat", "replay", "rewrite_knowing", "store", "unflatten", "vector_widths",
    "versioned_tile", "when", "with_names_written_out",
]  # fmt: skip
