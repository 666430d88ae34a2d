"""A kernel's schedule, as data."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ... import ir
from ...engines import BulkEngine, BulkLoad, LoadEngine, QueueEngine, RegisterEngine, Resources, WarpStore
from ...lowered import Note
from ..analysis.streams import Stream
from .deadlock import Order
from .main_loop import MainLoop

Stores = Mapping[ir.Stmt, WarpStore | None]  # None marks a copy to a staging tile that a warp store makes needless


@dataclass(frozen=True, eq=False)
class Channel:
    """Streams that are loaded together, into a ring of `depth` stages (*versions*) of their tiles.

    With a `BulkEngine` the producer fills the ring. With any other engine the readers fill it themselves, `depth` - 1
    iterations ahead.
    """

    engine: LoadEngine
    loads: Mapping[Stream, Any]  # the engine's answer for each: a BulkLoad, the code that starts it, or None
    depth: int
    multicast: tuple[Stream, ...] = ()  # of these, each CTA of a pair loads one half for both
    queue: QueueEngine | None = None  # with this, all the producer's threads gather the rows that `engine` cannot
    prefetched: tuple[Stream, ...] = ()  # these are fetched into the cache while the producer waits for their stage

    @property
    def gathered(self) -> list[Stream]:
        return [stream for stream, load in self.loads.items() if self.queue and isinstance(load, tuple)]

    @property
    def bulk_loads(self) -> dict[Stream, BulkLoad]:
        return {stream: load for stream, load in self.loads.items() if stream not in self.gathered}

    @property
    def first(self) -> Stream:
        return next(iter(self.loads))

    @property
    def loop(self) -> ir.For | None:
        return self.first.loop

    @property
    def name(self) -> str:
        return " and ".join(stream.copy.dst.buffer.name for stream in self.loads)

    @property
    def is_read_by_warps(self) -> bool:
        """Whether only tensor cores read the tiles. They read for a whole warp, so one lane can release a stage."""
        tiles = {stream.copy.dst.buffer.root for stream in self.loads}
        return all(
            isinstance(stmt, ir.Gemm) and stmt.offer.background and not stmt.scales
            for stream in self.loads
            for stmt in ir.walk(stream.readers)
            if any(access.buffer.root in tiles for access in ir.own_accesses(stmt))
        )

    def __str__(self) -> str:
        if isinstance(self.engine, RegisterEngine):
            return f"{self.name}: loaded into registers one iteration ahead"
        if self.queue:
            rows = " and ".join(stream.copy.dst.buffer.name for stream in self.gathered)
            return (
                f"a producer warpgroup loads {self.name}, {self.depth} deep, and gathers {rows} by {self.queue.queue}"
            )
        if isinstance(self.engine, BulkEngine):
            early = ", and fetches the next into the cache" * bool(self.prefetched)
            return f"a producer warp loads {self.name} by {self.engine.name}, {self.depth} deep{early}"
        return f"{self.engine.queue} loads {self.name}, {self.depth} deep"


@dataclass(frozen=True, eq=False)
class Epilogue:
    """How the results are stored, and what the stores overlap."""

    stores: Stores = field(default_factory=dict)  # the statements that become warp stores
    trailing: ir.Stmt | None = None  # the store whose last pieces overlap the next tile's products
    trailing_pieces: int = 0
    lead: int = 0  # in a staggered finish, by how many iterations the first warpgroup ends the main loop early


@dataclass(frozen=True, eq=False)
class Producer:
    engine: BulkEngine
    resources: Resources
    group: int  # how many consumer threads issue a product together, as in `Background`


@dataclass(frozen=True, eq=False)
class Plan:
    channels: tuple[Channel, ...] = ()
    producer: Producer | None = None
    scheduler: ir.TileScheduler | None = None  # of a persistent grid
    most_ctas: int | None = None  # the most CTAs that a persistent grid launches
    main_loop: MainLoop | None = None
    epilogue: Epilogue = Epilogue()
    orders: Mapping[ir.Var, Order] = field(default_factory=dict)  # by a loop's variable, once its body is lowered
    tile_endings: frozenset[ir.Var] = frozenset()  # the conditions of the branches that start a CTA's next tile
    guard: ir.Expr | None = None  # tiles for which this is false are skipped

    def notes(self) -> Iterator[Note]:
        """The plan's lines for `explain()`. Each policy adds its own notes on what it declined."""
        for channel in self.channels:
            yield Note("schedule", str(channel), channel.first.copy.location)
        for stmt, store in self.epilogue.stores.items():
            if store and self.producer:
                verb, name = "stores" if isinstance(stmt, ir.Copy) else "adds", store.copy.src.buffer.name
                text = f"each warp {verb} its own rows of {name} by {self.producer.engine.name}"
                yield Note("copy", text, store.copy.location)
                if stmt is self.epilogue.trailing:
                    share = f"{self.epilogue.trailing_pieces} of each warp's {store.pieces} pieces"
                    yield Note("copy", f"{share} trail under the next tile's products", store.copy.location)
        if self.scheduler:
            loop = next(channel.loop for channel in self.channels if channel.loop)
            yield Note("schedule", self._describe_scheduler(self.scheduler), loop.location)

    def _describe_scheduler(self, scheduler: ir.TileScheduler) -> str:
        parts = ["the tile scheduler is persistent"]
        if scheduler.policy == "stream_k":
            parts.append("with stream-K for the last wave")
        if scheduler.panel:
            parts.append(f"rasterised in panels of {scheduler.panel[0]} {scheduler.panel[1]}s")
        if scheduler.uneven_axis is not None:
            parts.append("pairing long tiles with short ones")
        if self.guard is not None:
            parts.append("skipping the tiles that the program does")
        if shared := [stream.copy.dst.buffer.name for channel in self.channels for stream in channel.multicast]:
            parts.append(f"in clusters of 2 that multicast {' and '.join(shared)}")
        return ", ".join(parts)

    def __str__(self) -> str:
        return "\n".join([*(note.text for note in self.notes()), *map(str, self.orders.values())])
