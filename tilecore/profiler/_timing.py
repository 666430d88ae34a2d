"""Timing a function that launches kernels."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from ..emulated_runs import emulation
from ..errors import ArgumentError

Function = Callable[[], Any]
_SUMMARIES: dict[str, Callable[[list[float]], float]] = {
    "min": min, "max": max, "mean": statistics.fmean, "median": statistics.median,
}  # fmt: skip


class EmulatedTime(float):
    """The time that the emulator took, which says nothing of the device's. It says so wherever it is printed."""

    def __repr__(self) -> str:
        return f"{float(self)} (emulated)"

    def __format__(self, spec: str) -> str:
        return f"{float(self):{spec}} (emulated)"


def do_bench(
    fn: Function,
    warmup: float = 25,
    rep: float = 100,
    _n_warmup: int = 0,
    _n_repeat: int = 0,
    quantiles: Sequence[float] | None = None,
    backend: str = "event",
    return_mode: str = "mean",
    device: torch.device | str | int | None = None,
    cache_size: int = 256,
    early_stop_baseline: float | None = None,
    *,
    fast_flush: bool = True,
) -> Any:
    """Time `fn()` in milliseconds. Returns one figure, or a list if several `quantiles` are asked for.

    `warmup` and `rep` are time budgets in milliseconds; nonzero `_n_warmup` and `_n_repeat` replace them with counts.
    On a GPU, a write of `cache_size` megabytes flushes L2 before each run. `backend` is "event", "cupti" (the kernels'
    own time), "cudagraph" (no launch overhead, and a warm L2) or "wall", which is always used without a GPU. If a first
    run takes longer than `early_stop_baseline`, only three runs are timed. `fast_flush` has no effect.
    """
    for name, value, known in ("backend", backend, _TIMERS), ("return_mode", return_mode, _SUMMARIES):
        if value not in known:
            raise ArgumentError(f"do_bench: {name} must be one of {', '.join(known)}, not {value!r}")
    on_gpu = torch.cuda.is_available() and (device is None or torch.device(device).type == "cuda")
    with torch.cuda.device(device) if on_gpu and device is not None else nullcontext():
        runs_before = emulation.runs
        fn()
        emulated = emulation.runs != runs_before
        if emulated or not on_gpu:
            timer, flush = _TIMERS["wall"], _nothing
        else:
            timer, flush = _TIMERS[backend], torch.empty(cache_size << 18, dtype=torch.int32, device="cuda").zero_
        estimate = max(min(_wall(lambda: (flush(), fn()), _nothing, 1 if emulated else 3)), 1e-3)
        if early_stop_baseline is not None and min(timer(fn, flush, 1)) > early_stop_baseline:
            _n_warmup, _n_repeat = 1, 3
        for _ in range(0 if emulated else _n_warmup or math.ceil(warmup / estimate)):
            flush()
            fn()
        repeats = max(math.ceil(rep / estimate), 1)
        times = timer(fn, flush, min(_n_repeat or repeats, repeats) if emulated else _n_repeat or repeats)
    figures = [_SUMMARIES[return_mode](times)] if quantiles is None else np.quantile(times, quantiles)
    results = list(map(EmulatedTime if emulated else float, figures))
    return results[0] if len(results) == 1 else results


def _nothing() -> Any:
    pass


def _wall(fn: Function, flush: Function, count: int) -> list[float]:
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else _nothing  # type: ignore[no-untyped-call]
    times = []
    for _ in range(count):
        flush()
        wait()
        began = time.perf_counter()
        fn()
        wait()
        times.append((time.perf_counter() - began) * 1e3)
    return times


def _events(fn: Function, flush: Function, count: int) -> list[float]:
    pairs = [[torch.Event("cuda", enable_timing=True) for _ in range(2)] for _ in range(count)]
    for start, end in pairs:
        flush()
        start.record()
        fn()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in pairs]


def _graph(fn: Function, flush: Function, count: int) -> list[float]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(count):
            fn()
    graph.replay()
    return [each / count for each in _events(graph.replay, _nothing, 5)]


def _cupti(fn: Function, flush: Function, count: int) -> list[float]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(count):
            flush()
            fn()
        torch.cuda.synchronize()
    events = profile.key_averages()
    # The L2 flush is recognised by its kernel's name. If `fn` launches that kernel too, only fn's share is counted.
    flushes = {event.key for event in events if "FillFunctor<int>" in event.key and event.count >= count}
    shares = ((event, 1 - count / event.count if event.key in flushes else 1) for event in events)
    return [float(sum(event.self_device_time_total * share for event, share in shares)) / count / 1e3]


_TIMERS = {"event": _events, "cupti": _cupti, "cudagraph": _graph, "wall": _wall}
