"""Compiling, checking and timing each configuration."""

from __future__ import annotations

import json
import logging
import math
import os
import platform
import textwrap
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch
from tqdm.auto import tqdm

from .. import ir
from .._compat.helpers import next_power_of_2
from ..errors import TuningError, located
from ..profiler import EmulatedTime, TensorSupplyType, do_bench, get_tensor_supply
from ..profiler._profiler import compare, copies_of, results_of
from ..runtime import cache
from ..runtime.kernel import JITKernel
from ..runtime.tensors import KernelParam

Config = Mapping[str, Any]
log = logging.getLogger("tilecore")


@dataclass(frozen=True)
class Settings:
    warmup: int = 25
    rep: int = 100
    timeout: float = 100
    supply_type: TensorSupplyType = TensorSupplyType.Auto
    ref_prog: Callable[..., Any] | None = None
    supply_prog: Callable[[list[KernelParam]], Sequence[Any]] | None = None
    rtol: float = 1e-2
    atol: float = 1e-2
    max_mismatched_ratio: float = 0.01
    skip_check: bool = False
    manual_check_prog: Callable[[list[Any], list[Any]], Any] | None = None
    cache_input_tensors: bool = False
    early_stop: bool = False
    early_stop_factor: float = 2.0
    backend: str = "event"
    bucket: Callable[[int], Hashable] = next_power_of_2


@dataclass(frozen=True)
class AutotuneResult:
    """The fastest config, with its kernel. Latencies are in milliseconds."""

    kernel: JITKernel
    config: dict[str, Any]
    latency: float
    ref_latency: float | None
    failures: list[tuple[Config, str]] = field(default_factory=list)  # what was skipped, and why

    @property
    def libcode(self) -> str:
        return self.kernel.get_kernel_source()

    @property
    def func(self) -> ir.Program:
        return self.kernel.prim_func


@dataclass
class Search:
    name: str
    configs: Sequence[Config]
    build: Callable[[Config], JITKernel]
    settings: Settings
    given: Sequence[Any] | None  # the inputs, unless they are to be generated
    is_live: bool = False  # whether those are a call's own arguments
    _inputs: dict[Hashable, Sequence[Any]] = field(default_factory=dict)

    def run(self, subject: str, device: torch.device) -> AutotuneResult:
        """Find the fastest config, or recall it from the cache. `subject` and the configs identify the search there."""
        machine = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.node()
        key = cache.key_of("tuning", subject, machine, repr(self.configs), self.settings.backend)
        result = self._recall(key) if cache.is_enabled() else None
        if result is None:
            position, result = self._try_all()
            if cache.is_enabled() and result.kernel._cache_key and not isinstance(result.latency, EmulatedTime):
                found = [position, result.kernel._cache_key, result.latency, result.ref_latency]
                cache.store(key, {"winner": json.dumps(found).encode()})
        result.kernel.update_tuner_result(result.latency, result.config, result.ref_latency)
        return result

    def _recall(self, key: str) -> AutotuneResult | None:
        """The cached winner, if it still compiles to the same kernel and still passes the check. Else None."""
        if (entry := cache.load(key)) is None:
            return None
        position, kernel_key, latency, ref_latency = json.loads(entry["winner"])
        try:
            kernel = self.build(self.configs[position])
            if kernel._cache_key != kernel_key:
                return None
            self._check(kernel)
        except Exception:
            return None
        return AutotuneResult(kernel, dict(self.configs[position]), latency, ref_latency)

    def _try_all(self) -> tuple[int, AutotuneResult]:
        failures: list[tuple[Config, Exception]] = []

        def skip(config: Config, failure: Exception) -> None:
            failures.append((config, failure))
            log.info("tuning %s: skipped %s: %s", self.name, config, _reason(failure))

        # Everything is compiled before anything is timed, so that compiling does not hold up a timed launch.
        kernels: dict[int, JITKernel] = {}
        pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16))
        try:
            futures = [pool.submit(self.build, config) for config in self.configs]
            for position, future in enumerate(self._progress(futures, "compiling")):
                try:
                    kernels[position] = future.result(self.settings.timeout)
                except Exception as failure:
                    skip(self.configs[position], failure)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

        latencies: dict[int, float] = {}
        for position, kernel in self._progress(list(kernels.items()), "timing"):
            try:
                self._check(kernel)
                latencies[position] = self._time(kernel, kernel, min(latencies.values(), default=math.inf))
                log.info("tuning %s: %s took %s ms", self.name, self.configs[position], latencies[position])
            except Exception as failure:
                skip(self.configs[position], failure)

        reasons = [(config, _reason(failure)) for config, failure in failures]
        listed = "".join(f"\n  {config}: {textwrap.shorten(reason, 300)}" for config, reason in reasons[:5])
        if not latencies:
            problem = f"none of the {len(self.configs)} configurations of {self.name} works:{listed}"
            raise TuningError(problem) from failures[0][1]
        if failures:
            log.warning("tuning %s skipped %d of %d configurations:%s", self.name, len(failures), len(futures), listed)
        best = min(latencies, key=latencies.__getitem__)
        reference = self.settings.ref_prog
        ref_latency = None if reference is None else self._time(reference, kernels[best], math.inf)
        return best, AutotuneResult(kernels[best], dict(self.configs[best]), latencies[best], ref_latency, reasons)

    def _progress(self, steps: Sequence[Any], doing: str) -> Any:
        return tqdm(steps, f"{doing} {self.name}", leave=False, disable=None, delay=1)  # only on a terminal

    def _inputs_for(self, kernel: JITKernel) -> Sequence[Any]:
        """The inputs of a trial. Trials run on copies, so kernels with the same parameters can share one set."""
        settings = self.settings
        if self.is_live and (tensor := _updated_by_address(kernel.prim_func)):
            message = f"{tensor.name} is updated through an address, so each trial would change your data"
            raise TuningError(located(f"{message}; give set_autotune_inputs scratch tensors", tensor.location))
        if self.given is not None:
            return self.given
        params = [param for at, param in enumerate(kernel.params) if at not in kernel.out_idx]
        key = repr([(param.dtype, param.shape, getattr(param.parameter, "strides", None)) for param in params])
        if key not in self._inputs:
            supply = get_tensor_supply(settings.supply_type)
            self._inputs = {key: settings.supply_prog(params) if settings.supply_prog else list(map(supply, params))}
        return self._inputs[key]

    def _check(self, kernel: JITKernel) -> None:
        settings = self.settings
        if settings.ref_prog is not None and not settings.skip_check:
            inputs = self._inputs_for(kernel)
            expected, found = results_of(settings.ref_prog, inputs), results_of(kernel, inputs)
            if settings.manual_check_prog is not None:
                settings.manual_check_prog(found, expected)
            else:
                compare(found, expected, settings.rtol, settings.atol, settings.max_mismatched_ratio)

    def _time(self, function: Callable[..., Any], kernel: JITKernel, best: float) -> float:
        settings, inputs = self.settings, copies_of(self._inputs_for(kernel))
        device = next((value.device for value in inputs if isinstance(value, torch.Tensor)), kernel.device)
        deadline = time.monotonic() + settings.timeout

        def call() -> None:
            if time.monotonic() > deadline:
                raise TimeoutError
            function(*inputs)

        def measure(warmup: int, rep: int) -> float:
            latency: float = do_bench(call, 0, 0, warmup, rep, backend=settings.backend, device=device)
            return latency

        if settings.early_stop and (glimpse := measure(1, 3)) > best * settings.early_stop_factor:
            return glimpse
        return measure(settings.warmup, settings.rep)


def _updated_by_address(program: ir.Program) -> ir.Buffer | None:
    """A tensor from `T.make_tensor` that a second run may leave different. Copying the arguments does not copy it."""
    body = [stmt for kernel in program.kernels for stmt in kernel.body]
    # Each launch has its own variables, so tensors are told apart by how their addresses are written.
    addresses = {s.buffer: ir.format_expr(s.address) for s in ir.find(body, ir.Declare) if s.address is not None}

    def read_first(stmts: Sequence[ir.Stmt], written: set[Any]) -> Iterator[Any]:
        for stmt in stmts:
            for each in ir.own_accesses(stmt):
                name = addresses.get(each.buffer.root, each.buffer.root)
                yield from [name] * (each.reads and name not in written)
                written |= {name} if each.writes else set()
            for inner in ir.bodies_of(stmt):
                yield from read_first(inner, set(written) if isinstance(stmt, ir.If) else written)

    inputs, outputs = set(read_first(body, set())), ir.roots_written(body)
    # An updated argument, such as a cursor, may move the writes.
    has_state = not inputs.isdisjoint(outputs.intersection(program.parameters))
    return next((each for each, name in addresses.items() if each in outputs and (has_state or name in inputs)), None)


def _reason(failure: Exception) -> str:
    return "it ran out of time" if isinstance(failure, TimeoutError) else f"{type(failure).__name__}: {failure}"
