"""Expands a channel that the producer fills: a ring of stages, each with a "full" and an "empty" mbarrier."""

from __future__ import annotations

from collections.abc import Callable

from ... import ir
from ...engines import BulkEngine
from ..analysis.streams import Stream, in_version, versioned_tile
from ..build import local, ref, store, when
from ..context import Context
from .plan import Channel


class Ring:
    """A stage's "full" mbarrier completes when the stage's bytes have arrived.

    Its "empty" mbarrier completes when all readers have released the stage, in both CTAs if it is multicast.
    """

    def __init__(self, channel: Channel, engine: BulkEngine, context: Context) -> None:
        self._engine = engine
        self.channel, self._depth, self._context = channel, channel.depth, context
        self.first_reader, self.last_reader = channel.first.readers[0], channel.first.readers[-1]
        self._tiles = tuple(versioned_tile(stream, channel.depth, context) for stream in channel.loads)
        name = "_".join(tile.name for tile in self._tiles)
        self._full, self._empty = (
            ir.Buffer(f"{name}_{state}", (channel.depth,), ir.dtype("uint64"), "shared") for state in ("full", "empty")
        )
        self._counters = {
            word: local(f"{name}_{word}", "int32") for word in ("slot", "phase", "freed", "filled", "round")
        }
        self._ctas, self._by_warp = 2 if channel.multicast else 1, channel.is_read_by_warps

    @property
    def barriers(self) -> dict[ir.Buffer, tuple[int, ...]]:
        readers = self._context.threads // (self._context.target.warp_size if self._by_warp else 1)
        writers = 1 + (self._engine.gathering_threads if self.channel.queue else 0)
        return {self._full: (writers,) * self._depth, self._empty: (readers * self._ctas,) * self._depth}

    def _value(self, word: str) -> ir.Expr:
        is_constant = self._depth == 1 and word in ("slot", "freed", "filled")
        return ir.const(0) if is_constant else ir.load(self._counters[word], [])

    def _advance(self, slot: str, phase: str | None = None) -> list[ir.Stmt]:
        steps: list[ir.Stmt] = []
        if self._depth > 1:
            is_last = ir.make("eq", self._value(slot), self._depth - 1)
            steps.append(store(self._counters[slot], [], ir.make("select", is_last, 0, self._value(slot) + 1)))
        if phase:
            wrapped = ir.cast(ir.make("eq", self._value(slot), 0), "int32")
            steps.append(store(self._counters[phase], [], ir.make("bitxor", self._value(phase), wrapped)))
        return steps

    def _start(self, **values: int) -> list[ir.Stmt]:
        return [
            store(self._counters[word], [], n) for word, n in values.items() if ir.value_of(self._value(word)) is None
        ]

    # Each counter holds the stage last used and advances before use, so it starts one step before stage 0.

    def start_consumer(self) -> list[ir.Stmt]:
        return self._start(slot=self._depth - 1, freed=self._depth - 1, phase=1)

    def start_producer(self) -> list[ir.Stmt]:
        """The first pass over the ring does not block: on a new mbarrier, a wait for parity 1 returns at once."""
        return self._start(filled=self._depth - 1, round=0)

    def _acquire(self) -> ir.Block:
        wait = ir.Await(ref(self._full, [self._value("slot")], ""), self._value("phase"))
        body = *self._advance("slot", "phase"), wait
        if self.channel.queue and self._engine.fence:  # proxy fence: tensor cores read what threads copied
            body += (self._engine.fence,)
        return ir.Block(
            f"wait for {self.channel.name}", body, acquires=self._tiles, location=self.first_reader.location
        )

    def _release(self) -> ir.Block:
        barrier = ref(self._empty, [self._value("freed")], "")
        lane = self._context.thread % self._context.target.warp_size
        if self._ctas > 1:
            arrive = when([lane < self._ctas], [ir.Arrive(barrier, block=lane)])
        else:
            arrive = when([ir.make("eq", lane, 0)] if self._by_warp else [], [ir.Arrive(barrier)])
        body = *self._advance("freed"), *arrive
        return ir.Block(f"release {self.channel.name}", body, releases=self._tiles, location=self.last_reader.location)

    def before(self, original: ir.Stmt) -> ir.Body:
        return (self._acquire(),) if original is self.first_reader else ()

    def after(self, original: ir.Stmt) -> ir.Body:
        return (self._release(),) if original is self.last_reader else ()

    def instead(self, copy: ir.Stmt) -> ir.Body:
        return ()

    def changed(self, original: ir.Stmt, stmt: ir.Stmt) -> ir.Stmt:
        for stream, tile in zip(self.channel.loads, self._tiles, strict=True):
            if original in stream.readers:
                (stmt,) = in_version([stmt], stream.copy.dst.buffer.root, tile, self._value("slot"))
        return stmt

    def fill(self, rank: ir.Expr, by_one: Callable[[ir.Body], ir.Body]) -> ir.Block:
        """The producer's code to fill a stage. `rank` is the CTA's in its cluster; `by_one` runs code on one thread."""
        channel, slot = self.channel, self._value("filled")
        full, bulk, tiles = (
            ref(self._full, [slot], ""),
            channel.bulk_loads,
            dict(zip(channel.loads, self._tiles, strict=True)),
        )

        def into_slot(stream: Stream, code: ir.Body) -> ir.Body:
            return in_version(code, stream.copy.dst.buffer.root, tiles[stream], slot)

        wait = *self._advance("filled", "round"), ir.Await(ref(self._empty, [slot], ""), self._value("round"))
        early = tuple(stmt for stream in channel.prefetched for stmt in channel.loads[stream].prefetch())
        expected = sum(getattr(load, "bytes_now", load.bytes) for load in bulk.values())
        starts: ir.Body = (ir.Arrive(full, ir.as_expr(expected) if bulk else None),)
        for stream, load in bulk.items():
            starts += into_slot(stream, load.start(full, rank if stream in channel.multicast else None, self._context))
        if channel.queue:
            rows = (stmt for stream in channel.gathered for stmt in into_slot(stream, channel.loads[stream]))
            body = *wait, *by_one(starts), *rows, self._engine.arrive_after_copies(full)
        else:
            body = by_one((*early, *wait, *starts))
        return ir.Block(f"load {channel.name}", body, fence=self._engine.fence, location=channel.first.copy.location)
