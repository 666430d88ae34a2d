"""T.Kernel, and the indices of blocks and threads."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal

from ... import ir
from ...errors import ShapeError
from .._values.integers import as_index, static_int
from .._values.scalars import INT32, Integer, SoleIndex, Value, convert, plain, wrap
from .._values.trace import Launch, current, launch, mistake

Names = tuple[str, ...] | str | None


def index_names(names: Names, defaults: Sequence[str], what: str) -> list[str]:
    """A name for each index, from the target of the `for` or `with` that receives them."""
    if isinstance(names, tuple) and len(names) != len(defaults):
        raise mistake(f"{what} has {len(defaults)} extent(s), but is unpacked into {len(names)} name(s)", ShapeError)
    if isinstance(names, str) and len(defaults) == 1:
        names = (names,)
    if not isinstance(names, tuple):
        return list(defaults)
    return [default if name == "_" else name for name, default in zip(names, defaults, strict=True)]


def packed(indices: Sequence[Value]) -> Any:
    """What a `for` or `with` binds: a list of the indices, or one index that also unpacks as `(i,)`."""
    return list(indices) if len(indices) != 1 else SoleIndex.of(indices[0])


def _triple(given: Any, what: str) -> tuple[int, int, int]:
    sizes = [static_int(size, what, 1) for size in (given if isinstance(given, tuple | list) else [given])]
    if not 1 <= len(sizes) <= 3:
        raise mistake(f"{what} takes one to three sizes, not {len(sizes)}", ShapeError)
    x, y, z = (*sizes, 1, 1)[:3]
    return x, y, z


class Kernel:
    """One kernel launch: `with T.Kernel(nx, ny, threads=128) as (bx, by)`. The body describes one block (CTA).

    `blocks` are up to three grid extents, which may be run-time values. `threads` is the block's size, as one int or up
    to three; the default is 128. `prelude` is device source code to put before the kernel, as `T.import_source` does.
    """

    def __init__(
        self,
        *blocks: Integer,
        threads: int | Sequence[int] | None = None,
        prelude: str | None = None,
        cluster_dims: int | Sequence[int] | None = None,
        name: str | None = None,
        is_cpu: bool = False,
    ) -> None:
        if len(blocks) > 3:
            raise mistake(f"a grid has at most 3 extents, not {len(blocks)}; fold some together", ShapeError)
        self._extents = [as_index(extent, "a grid extent") for extent in blocks or (1,)]
        for extent in self._extents:
            if not extent.is_index:
                raise mistake(f"the grid extent `{extent}` must be integer arithmetic on sizes and scalar parameters")
            if extent.constant is not None and not 0 <= extent.constant < 1 << 31:
                raise mistake(f"a grid extent must be from 0 to {(1 << 31) - 1}, not {extent}", ShapeError)
        self._threads = _triple((1 if is_cpu else 128) if threads is None else threads, "threads")
        self._cluster = _triple(1 if cluster_dims is None else cluster_dims, "cluster_dims")
        for extent, size in zip([*self._extents, *[as_index(1, "")] * 2], self._cluster, strict=False):
            if (extent.constant or 0) % size:
                raise mistake(f"clusters of {self._cluster} do not fill a grid with an extent of {extent}", ShapeError)
        self._prelude, self._name = prelude, name
        self.names: Names = None

    def __enter__(self) -> Any:
        trace = self._trace = current("T.Kernel")
        if trace.launch is not None:
            raise mistake(f"T.Kernel cannot be nested in {trace.launch.frame}; put one after the other")
        trace.before_launch()
        if self._prelude:
            import_source(self._prelude)
        count = len(self._extents)
        names = [*index_names(self.names, ("bx", "by", "bz")[:count], "the grid"), *("bx", "by", "bz")[count:]]
        grid = (*(convert(extent, INT32).use() for extent in self._extents), ir.const(1), ir.const(1))[:3]
        x, y, z = (trace.counter(name, extent) for name, extent in zip(names, grid, strict=True))
        thread = trace.counter("thread", math.prod(self._threads))
        self._outer = trace.annotations
        trace.annotations = dataclasses.replace(
            self._outer, layouts=dict(self._outer.layouts), safe_values=dict(self._outer.safe_values), barriers={}
        )
        self._grid = grid
        self._launch = trace.launch = Launch(
            trace.open("kernel"), grid[:count], (x, y, z), self._threads, thread, self._cluster
        )
        return packed(get_block_bindings())

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is not None:
            return
        trace, state, notes = self._trace, self._launch, self._trace.annotations
        body = (*state.preamble, *trace.close(state.frame))
        name = self._name or f"{trace.name}_kernel" + (f"_{len(trace.kernels)}" if trace.kernels else "")
        x, y, z = self._grid
        kernel = ir.Kernel(
            name, (x, y, z), state.block_vars, state.threads, state.thread_var, (*trace.root.body(), *body),
            state.frame.location, notes.layouts, notes.safe_values, notes.panel, self._cluster, notes.cooperative,
            min_blocks=notes.min_blocks, barriers=notes.barriers, starts_early=notes.starts_early,
        )  # fmt: skip
        trace.kernels.append(kernel)
        trace.launch, trace.annotations = None, self._outer
        trace.epoch += 1


def _axis(dim: int) -> int:
    if static_int(dim, "dim") not in (0, 1, 2):
        raise mistake(f"dim must be 0, 1 or 2, not {dim}")
    return int(dim)


def get_thread_binding(dim: int = 0) -> Value:
    """This thread's index along an axis of the block."""
    state, axis = launch("T.get_thread_binding"), _axis(dim)
    shape = state.thread_shape
    index = wrap(state.thread_var) // math.prod(shape[:axis])
    return index % shape[axis] if math.prod(shape[axis + 1 :]) > 1 else index


def get_thread_bindings() -> list[Value]:
    """This thread's index along the three axes of the block."""
    return [get_thread_binding(axis) for axis in range(3)]


def get_block_binding(dim: int = 0) -> Value:
    """This block's index along an axis of the grid."""
    return wrap(launch("T.get_block_binding").block_vars[_axis(dim)])


def get_block_bindings() -> list[Value]:
    """This block's index along each axis of the grid."""
    return [get_block_binding(axis) for axis in range(len(launch("T.get_block_bindings").grid))]


def get_thread_extent(dim: int = 0) -> int:
    """The number of threads along an axis of the block."""
    return launch("T.get_thread_extent").thread_shape[_axis(dim)]


def get_block_extent(dim: int = 0) -> Any:
    """The number of blocks along an axis of the grid."""
    return plain(wrap((*launch("T.get_block_extent").grid, 1, 1)[_axis(dim)]))


def get_thread_extents() -> list[int]:
    """The number of threads along the three axes of the block."""
    return list(launch("T.get_thread_extents").thread_shape)


def get_block_extents() -> list[Any]:
    """The number of blocks along the three axes of the grid."""
    return [get_block_extent(axis) for axis in range(3)]


def get_cluster_dims() -> list[int]:
    """The number of blocks along the three axes of a cluster."""
    return list(launch("T.get_cluster_dims").cluster)


def get_cluster_size() -> int:
    """The number of blocks in a cluster."""
    return math.prod(get_cluster_dims())


def get_cluster_id(dim: int = 0) -> Value:
    """The index of this block's cluster along an axis of the grid."""
    return get_block_binding(dim) // get_cluster_dims()[dim]


def get_cluster_ids() -> list[Value]:
    """The index of this block's cluster along each axis of the grid."""
    return [get_cluster_id(axis) for axis in range(len(launch("T.get_cluster_ids").grid))]


def get_cluster_extent(dim: int = 0) -> Any:
    """The number of clusters along an axis of the grid."""
    return get_block_extent(dim) // get_cluster_dims()[dim]


def get_cluster_extents() -> list[Any]:
    """The number of clusters along the three axes of the grid."""
    return [get_cluster_extent(axis) for axis in range(3)]


def import_source(source: str | None = None) -> None:
    """Put device source code, such as CUDA C++, before the kernels, so that `T.call_extern` can call its functions."""
    sources = current("T.import_source").sources
    if source is not None and not isinstance(source, str):
        raise mistake(f"device source must be a string, not a {type(source).__name__}")
    if source and source not in sources:
        sources.append(source)


def use_swizzle(panel_size: int, order: str = "row", enable: bool = True) -> None:
    """Reorder (rasterise) the blocks so that those running together reuse data in L2. Results do not change.

    The grid runs in panels of `panel_size` consecutive y indices with `order="row"`, or x indices with "column".
    """
    if order not in ("row", "column", "col"):
        raise mistake(f"order must be 'row' or 'column', not {order!r}")
    direction: Literal["row", "column"] = "row" if order == "row" else "column"
    if enable:
        current("T.use_swizzle").annotations.panel = static_int(panel_size, "panel_size", 1), direction


def annotate_min_blocks_per_sm(n: int) -> None:
    """Limit the kernel's registers so that `n` of its blocks fit an SM. Results do not change."""
    current("T.annotate_min_blocks_per_sm").annotations.min_blocks = static_int(n, "the number of blocks", 1)


def no_set_max_nreg() -> None:
    """Accepted, with no effect: the compiler divides the registers among the warps."""


disable_warp_group_reg_alloc = no_set_max_nreg
