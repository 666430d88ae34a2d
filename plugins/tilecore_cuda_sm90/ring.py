"""A ring of tile versions between the producer warp and the user's threads, ordered by two barriers a version."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from tilecore import ir
from tilecore.plugin import Context, Stream, call, in_version, local, ref, store, versioned_tile, when

from .matrix import reads_descriptors
from .tma import Transfer

RESERVED_BYTES = 2048  # for barriers, padding, and the scratch of reductions
_MOST_ADDED_STAGES = 2


class Ring:
    """Streams that the same statement reads first, and the same one last, so that they can share barriers.

    "full" completes when a version's bytes have arrived; "empty" when all its readers, in every block of the
    cluster that the producer writes to, are done with it.
    """

    def __init__(self, streams: Sequence[Stream], versions: int, context: Context) -> None:
        self.streams, self.versions, self._context = streams, versions, context
        self.first_reader, self.last_reader = streams[0].readers[0], streams[0].readers[-1]
        self.tiles = tuple(versioned_tile(stream, versions, context) for stream in streams)
        self.name = name = "_".join(tile.name for tile in self.tiles)
        self._full, self._empty = (
            ir.Buffer(f"{name}_{state}", (versions,), ir.dtype("uint64"), "shared") for state in ("full", "empty")
        )
        self._counters = {
            word: local(f"{name}_{word}", "int32") for word in ("slot", "phase", "freed", "filled", "round")
        }
        self.blocks = 1  # that fill each other's versions
        # The tensor cores read for a whole warp, so one lane can speak for it. Else each thread speaks for itself.
        sources = {stream.copy.dst.buffer.root for stream in streams}
        readers = [stmt for stream in streams for stmt in ir.walk(stream.readers)]
        self.by_warp = all(
            isinstance(stmt, ir.Gemm) and reads_descriptors(stmt) and not stmt.scales
            for stmt in readers
            if any(a.buffer.root in sources for a in ir.own_accesses(stmt))
        )

    def _value(self, word: str) -> ir.Expr:
        is_constant = self.versions == 1 and word in ("slot", "freed", "filled")
        return ir.const(0) if is_constant else ir.load(self._counters[word], [])

    def _advance(self, slot: str, phase: str | None = None) -> list[ir.Stmt]:
        steps: list[ir.Stmt] = []
        if self.versions > 1:
            is_last = ir.make("eq", self._value(slot), self.versions - 1)
            steps.append(store(self._counters[slot], [], ir.make("select", is_last, 0, self._value(slot) + 1)))
        if phase:
            wrapped = ir.cast(ir.make("eq", self._value(slot), 0), "int32")
            steps.append(store(self._counters[phase], [], ir.make("bitxor", self._value(phase), wrapped)))
        return steps

    def _start(self, **values: int) -> list[ir.Stmt]:
        return [
            store(self._counters[word], [], n) for word, n in values.items() if ir.value_of(self._value(word)) is None
        ]

    def initialise_barriers(self) -> list[ir.Stmt]:
        arrivals = self._context.threads // (32 if self.by_warp else 1) * self.blocks
        counts = ((self._full, 1), (self._empty, arrivals))
        return [call("mbarrier_init", ref(bar, [n], ""), count) for n in range(self.versions) for bar, count in counts]

    # Counters name the version last used, and so start one step before the first.

    def start_consumer(self) -> list[ir.Stmt]:
        return self._start(slot=self.versions - 1, freed=self.versions - 1, phase=1)

    def start_producer(self) -> list[ir.Stmt]:
        """Its first round waits for the phase before the first, which counts as complete."""
        return self._start(filled=self.versions - 1, round=0)

    def acquire(self) -> ir.Block:
        wait = call("mbarrier_wait", ref(self._full, [self._value("slot")], ""), self._value("phase"))
        return ir.Block(
            f"wait for {self.name}",
            (*self._advance("slot", "phase"), wait),
            acquires=self.tiles,
            location=self.first_reader.location,
        )

    def release(self) -> ir.Block:
        barrier, lane = ref(self._empty, [self._value("freed")], ""), self._context.thread % 32
        if self.blocks > 1:
            arrive = when([lane < self.blocks], [call("mbarrier_arrive_remote", barrier, lane)])
        else:
            arrive = when([ir.make("eq", lane, 0)] if self.by_warp else [], [call("mbarrier_arrive", barrier)])
        return ir.Block(
            f"release {self.name}",
            (*self._advance("freed"), *[call("fence_proxy_async")] * (not self.by_warp), *arrive),
            releases=self.tiles,
            location=self.last_reader.location,
        )

    def reading(self, original: ir.Stmt, stmt: ir.Stmt) -> ir.Stmt:
        """`stmt`, which was made from `original`, reading the current version if that is one of the readers."""
        for stream, tile in zip(self.streams, self.tiles, strict=True):
            if original in stream.readers:
                (stmt,) = in_version([stmt], stream.copy.dst.buffer.root, tile, self._value("slot"))
        return stmt

    def fill(self, transfers: Mapping[Stream, Transfer], halves: Mapping[Stream, ir.Expr]) -> ir.Block:
        """The producer's step. Of a tile in `halves`, it loads the half so numbered, for both blocks of its cluster."""
        slot = self._value("filled")
        full = ref(self._full, [slot], "")
        body = [
            *self._advance("filled", "round"),
            call("mbarrier_wait", ref(self._empty, [slot], ""), self._value("round")),
            call("mbarrier_expect", full, sum(transfers[stream].bytes for stream in self.streams)),
        ]
        # For sm_120, a load to the cluster's memory assembles to a system call. Naming the block's takes CUDA 12.8.
        space = "cta" if self._context.target.version >= (12, 0) else "cluster"

        def loads(stream: Stream, transfer: Transfer) -> ir.Body:
            tile, eviction = stream.copy.dst.buffer, stream.copy.hints.get("eviction_policy")
            half, mask = halves.get(stream, 0), [0b11] * (stream in halves)

            def issue(at: list[ir.Expr], coordinates: list[ir.Expr]) -> ir.Stmt:
                arguments = ref(tile, at, "w"), transfer.map, full, *mask, *coordinates
                if mask:
                    return call("tma_load_multicast", *arguments, constants=[len(coordinates), eviction])
                return call("tma_load", *arguments, constants=[len(coordinates), eviction, space])

            return transfer.each_box(issue, (half * (transfer.bands // 2), transfer.bands // 2) if mask else None)

        for stream, ring in zip(self.streams, self.tiles, strict=True):
            body += in_version(loads(stream, transfers[stream]), stream.copy.dst.buffer.root, ring, slot)
        return ir.Block(f"load {self.name}", tuple(body), location=self.streams[0].copy.location)


def rings_for(streams: Sequence[Stream], context: Context) -> list[Ring]:
    groups: dict[tuple[ir.Stmt, ir.Stmt], list[Stream]] = {}
    for stream in streams:
        groups.setdefault((stream.readers[0], stream.readers[-1]), []).append(stream)
    return [Ring(group, group[0].loop.stages if group[0].loop else 1, context) for group in groups.values()]


def bytes_of(tiles: Iterable[ir.Buffer], context: Context) -> int:
    return sum(context.shared_layout(tile).bytes for tile in tiles)


def deepened(rings: Sequence[Ring], free_bytes: int, context: Context) -> list[Ring]:
    """Shared memory that no other block could use goes to further stages, which hide more of the loads' latency."""
    versions, free_bytes = {ring: ring.versions for ring in rings}, free_bytes - RESERVED_BYTES
    once_a_tile = [ring for ring in rings if not ring.streams[0].loop]  # the next tile's can then come early
    for group in (once_a_tile, *[[ring for ring in rings if ring.versions > 1]] * _MOST_ADDED_STAGES):
        if (size := sum(bytes_of(ring.tiles, context) // ring.versions for ring in group)) <= free_bytes:
            free_bytes -= size
            versions |= {ring: versions[ring] + 1 for ring in group}
    return [Ring(ring.streams, count, context) for ring, count in versions.items()]
