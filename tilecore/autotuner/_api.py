"""The two ways to ask for tuning: a decorator, and a builder."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, Self, overload

import torch
from torch.compiler import is_dynamo_compiling
from torch.utils.dlpack import from_dlpack

from .._compat.helpers import next_power_of_2
from ..errors import ArgumentError
from ..forking import fork_safe
from ..language._tracer.parameters import Reading
from ..language._values.keywords import formerly
from ..profiler import TensorSupplyType
from ..runtime import pickles
from ..runtime.guards import Place
from ..runtime.jit import JITFunction, jit
from ..runtime.kernel import JITKernel
from ..runtime.plugins import registry
from ..runtime.traceable import TraceableFunction
from ._search import AutotuneResult, Config, Search, Settings

Configs = Sequence[Config] | Callable[..., Sequence[Config]]

_PASS_CONFIGS = "__pass_configs__"
_MOST_REMEMBERED = 4096  # calls, for each winner
_inputs: ContextVar[Sequence[Any] | None] = ContextVar("autotune_inputs", default=None)


@contextmanager
def set_autotune_inputs(*args: Any) -> Iterator[None]:
    """Inside this `with`, tuning runs on copies of these inputs. They may also be given as one list."""
    token = _inputs.set(args[0] if len(args) == 1 and isinstance(args[0], list | tuple) else args)
    try:
        yield
    finally:
        _inputs.reset(token)


def get_autotune_inputs() -> Sequence[Any] | None:
    """What the innermost `set_autotune_inputs` was given."""
    return _inputs.get()


def _changed(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a function's arguments that are settings, and differ from their defaults."""
    defaults = vars(Settings())
    return {name: value for name, value in arguments.items() if name in defaults and value != defaults[name]}


def _updated(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    known = [field.name for field in dataclasses.fields(Settings)]
    if unknown := sorted(changes.keys() - known):
        raise ArgumentError(f"tuning has no setting {unknown[0]}; the settings are {', '.join(known)}")
    return dataclasses.replace(settings, **changes)


def _summary(value: Any) -> Hashable:
    if hasattr(value, "__dlpack__"):
        tensor = value if isinstance(value, torch.Tensor) else from_dlpack(value)
        return tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device
    if isinstance(value, Mapping):
        return _summary(list(value.items()))
    return tuple(map(_summary, value)) if isinstance(value, list | tuple) else value


def _label(args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    """Tells calls apart by their exact sizes. It is text, since an argument outside the key may have no hash."""
    return repr(_summary((args, kwargs)))


def _bucketed(value: Any, bucket: Callable[[int], Hashable]) -> Hashable:
    """The tuning key of a run-time argument: bucketed shape, unit last stride, dtype, device; or whether it is None."""
    if not isinstance(value, torch.Tensor):
        return _bucketed(from_dlpack(value), bucket) if hasattr(value, "__dlpack__") else value is None
    return tuple(map(bucket, value.shape)), value.stride()[-1:] == (1,), value.dtype, value.device


def _on_meta(key: Any) -> Any:
    """The key as `torch.compile` would have it, whose example tensors are on no device."""
    return tuple(map(_on_meta, key)) if type(key) is tuple else "meta" if isinstance(key, torch.device) else key


@dataclasses.dataclass(frozen=True)
class _Winner:
    readings: Sequence[Reading]  # where the tensors give compile-time values
    sizes: list[Any]  # those values
    function: Any
    keywords: dict[str, Any]
    result: AutotuneResult
    allowed: set[str]  # the calls whose `configs` function lists it


class TunedFunction(TraceableFunction):
    """A jit function that finds its best configuration when first called with some arguments."""

    def __init__(self, function: Any, configs: Configs, settings: Settings, do_not_specialize: Sequence[str]) -> None:
        if not isinstance(function, JITFunction):
            raise ArgumentError("@autotune goes above @tilecore.jit")
        functools.update_wrapper(self, function, updated=())
        self._function, self._settings, self._ignored = function, settings, frozenset(do_not_specialize)
        self._signature = function.signature
        parameters = self._signature.parameters.values()
        self._positional = [parameter.name for parameter in parameters if parameter.kind < parameter.VAR_POSITIONAL]
        self._takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        is_taken = self._takes_any or "pass_configs" in self._signature.parameters
        self._option_keys = [_PASS_CONFIGS] if is_taken else ["pass_configs", _PASS_CONFIGS]  # a config's options
        self._name = function.func.__name__
        self._take_handle(self._name)
        self._may_be_a_method(next(iter(self._positional), None))
        self._check_names(self._ignored, "do_not_specialize")
        self._configs = configs if callable(configs) else self._checked(configs)
        self._winners: dict[Hashable, list[_Winner]] = {}
        self._lock = fork_safe(threading.RLock())

    def __reduce__(self) -> str | tuple[Any, ...]:
        settings = _changed(vars(self._settings))
        settings |= {"configs": self._configs, "do_not_specialize": sorted(self._ignored)}
        return pickles.name_of(self) or (pickles.load_tuned, (pickles.FORMAT, self._function, settings))

    def _check_names(self, names: frozenset[str], where: str) -> None:
        if not self._takes_any and (unknown := sorted(names - self._signature.parameters.keys())):
            raise ArgumentError(f"{where} has {unknown[0]!r}, which is no parameter of {self._name}")

    def _checked(self, configs: Sequence[Config]) -> list[Config]:
        configs = list(configs)
        if not configs or not all(isinstance(config, Mapping) for config in configs):
            raise ArgumentError(f"the configs of {self._name} must be a list of dicts, with at least one")
        self._check_names(frozenset().union(*configs).difference(self._option_keys), "a config")
        return configs

    def _configs_for(self, args: Sequence[Any], kwargs: Mapping[str, Any], named: Mapping[str, Any]) -> list[Config]:
        if not callable(self._configs):
            return self._configs
        wanted = inspect.signature(self._configs)
        try:
            wanted.bind(*args, **kwargs)
        except TypeError:  # it takes only some of the arguments
            args, kwargs = (), {name: value for name, value in named.items() if name in wanted.parameters}
        return self._checked(self._configs(*args, **kwargs))

    def _apply(self, config: Config, kwargs: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        keywords = {**kwargs, **config}
        extra = {name: value for key in self._option_keys for name, value in (keywords.pop(key, None) or {}).items()}
        return self._function.with_pass_configs(extra) if extra else self._function, keywords

    def _key(self, args: Sequence[Any], named: Mapping[str, Any]) -> Hashable:
        """The key whose change triggers a new search. It leaves out `T.const` sizes and run-time scalars' values."""
        run_time, bucket = self._function._run_time, self._settings.bucket
        return (
            os.environ.get("TILECORE_TARGET"),
            _summary(args[len(self._positional) :]),
            *[
                (name, _bucketed(value, bucket) if name in run_time else _summary(value))
                for name, value in named.items()
                if name not in self._ignored
            ],
        )

    def _winner(self, key: Hashable, args: Sequence[Any], kwargs: Mapping[str, Any]) -> _Winner | None:
        named = dict(zip(self._positional, args, strict=False), **kwargs)
        for winner in self._winners.get(key, ()):
            if [reading.of(named[reading.parameter]) for reading in winner.readings] != winner.sizes:
                continue
            # Calls that share a key may have other configs, such as only the tiles that divide a dynamic size.
            if not callable(self._configs) or (call := _label(args, kwargs)) in winner.allowed:
                return winner
            if winner.result.config in self._configs_for(args, kwargs, named):
                if len(winner.allowed) < _MOST_REMEMBERED:
                    winner.allowed.add(call)
                return winner
        return None

    def _choose(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any], AutotuneResult | None]:
        """Return the jit function, its keywords, and the tuning result: None if the caller passed a tuned parameter."""
        named = dict(zip(self._positional, args, strict=False), **kwargs)
        key = self._key(args, named)
        if (winner := self._winner(key, args, kwargs)) is None:
            configs = self._configs_for(args, kwargs, named)
            if not named.keys().isdisjoint(frozenset().union(*configs)):
                return self._function, kwargs, None
            with self._lock:
                if (winner := self._winner(key, args, kwargs)) is None:
                    winner = self._search(configs, args, kwargs, named)
                    self._winners.setdefault(key, []).append(winner)
        return winner.function, {**kwargs, **winner.keywords}, winner.result

    def _foresee(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """`_choose` for `torch.compile`, whose fake tensors cannot be timed: the winner, or a config that compiles."""
        named = dict(zip(self._positional, args, strict=False), **kwargs)
        configs = self._configs_for(args, kwargs, named)
        if not named.keys().isdisjoint(frozenset().union(*configs)):
            return self._function._foresee(args, kwargs)
        wanted = _on_meta(self._key(args, named))
        for key in list(self._winners):
            if _on_meta(key) == wanted and (winner := self._winner(key, args, kwargs)):
                return winner.function, winner.keywords
        if not any(map(torch.is_tensor, named.values())):
            function, keywords, _ = self._choose(args, kwargs)
            return function, {name: value for name, value in keywords.items() if name not in kwargs}
        return self._apply(self._first_that(configs, lambda config: self._build(config, args, kwargs))[0], {})

    def _places(self, objects: Sequence[Any]) -> set[Place]:
        return self._function._places(objects)

    def _first_that(self, configs: Sequence[Config], works: Callable[[Config], Any]) -> tuple[Config, Any]:
        """The first config for which `works` does not raise, and its result. If all raise, so does this."""
        for config in configs[:-1]:
            with suppress(Exception):
                return config, works(config)
        return configs[-1], works(configs[-1])

    def _build(self, config: Config, args: Sequence[Any], kwargs: Mapping[str, Any]) -> JITKernel:
        function, keywords = self._apply(config, kwargs)
        kernel: JITKernel = function.compile(*args, **keywords)
        return kernel

    def _search(
        self, configs: list[Config], args: Sequence[Any], kwargs: dict[str, Any], named: Mapping[str, Any]
    ) -> _Winner:
        function, inputs, readings = self._function, _inputs.get(), list[Reading]()
        tensors = [value for value in (*args, *kwargs.values()) if hasattr(value, "__dlpack__")]
        if tensors and function.is_eager(*args, **self._apply(configs[0], kwargs)[1]):
            config, found = self._first_that(
                configs, lambda config: function._readings(args, self._apply(config, kwargs)[1])
            )
            readings = [each for each in found if each.parameter in named.keys() - self._ignored]
            if inputs is None and self._settings.supply_prog is None:
                inputs = function.run_time_arguments(*args, **self._apply(config, kwargs)[1])
        sizes = [reading.of(named[reading.parameter]) for reading in readings]
        target = registry().resolve(function._options["target"])
        devices = (value.device for value in inputs or () if isinstance(value, torch.Tensor))
        device = next(devices, None) or registry().backends[target.backend].device(target)
        examples = [_bucketed(value, self._settings.bucket) for value in inputs or ()]
        subject = repr((function.func.__code__.co_qualname, target.name, self._key(args, named), sizes, examples))
        is_live = inputs is not None and _inputs.get() is None
        build = functools.partial(self._build, args=args, kwargs=kwargs)
        result = Search(self._name, configs, build, self._settings, inputs, is_live).run(subject, device)
        return _Winner(readings, sizes, *self._apply(result.config, {}), result, {_label(args, kwargs)})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self._call_in_graph(args, kwargs, self._function._is_factory_call(args, kwargs))
        function, keywords, result = self._choose(args, kwargs)
        return _labelled(function(*args, **keywords), result)

    def compile(self, *args: Any, **kwargs: Any) -> JITKernel:
        if is_dynamo_compiling():
            return self._call_in_graph(args, kwargs, gives_kernel=True)  # type: ignore[no-any-return]
        function, keywords, result = self._choose(args, kwargs)
        kernel: JITKernel = _labelled(function.compile(*args, **keywords), result)
        return kernel

    def get_kernel_source(self, *args: Any, **kwargs: Any) -> str:
        return self.compile(*args, **kwargs).get_kernel_source()

    def get_tir(self, *args: Any, **kwargs: Any) -> Any:
        return self.compile(*args, **kwargs).prim_func


def _labelled(kernel: Any, result: AutotuneResult | None) -> Any:
    if result is not None and isinstance(kernel, JITKernel):
        kernel.update_tuner_result(result.latency, result.config, result.ref_latency)
    return kernel


@overload
def autotune(func: JITFunction, *, configs: Configs, **settings: Any) -> TunedFunction: ...
@overload
def autotune(func: None = None, *, configs: Configs, **settings: Any) -> Callable[[JITFunction], TunedFunction]: ...
def autotune(
    func: Any = None,
    *,
    configs: Configs,
    warmup: int = 25,
    rep: int = 100,
    timeout: float = 100,
    supply_type: TensorSupplyType = TensorSupplyType.Auto,
    ref_prog: Callable[..., Any] | None = None,
    supply_prog: Callable[..., Sequence[Any]] | None = None,
    rtol: float = 1e-2,
    atol: float = 1e-2,
    max_mismatched_ratio: float = 0.01,
    skip_check: bool = False,
    manual_check_prog: Callable[[list[Any], list[Any]], Any] | None = None,
    cache_input_tensors: bool = False,
    do_not_specialize: Sequence[str] | None = None,
    early_stop: bool = False,
    early_stop_factor: float = 2.0,
    bucket: Callable[[int], Hashable] = next_power_of_2,
    **others: Any,
) -> Any:
    """Goes above `@tilecore.jit`. Each config is compiled, checked and timed, and the call then uses the fastest.

    `configs` is a list of keyword dicts, or a function of the call's arguments that returns one. A call that passes a
    tuned parameter itself is not tuned. The settings are:

    - `warmup=25`, `rep=100`: numbers of runs. `timeout=100`: seconds for each config.
    - `early_stop=False`, `early_stop_factor=2.0`: stop timing a config that is so many times slower than the best.
    - `bucket=tilecore.next_power_of_2`: calls whose `T.dynamic` sizes it maps to the same values share one winner.
    - `supply_type=Auto` or `supply_prog(params)`: the inputs, unless `set_autotune_inputs` gives them.
    - `ref_prog`, `rtol=1e-2`, `atol=1e-2`, `max_mismatched_ratio=0.01`, `skip_check=False`, and
      `manual_check_prog(outputs, reference_outputs)`: the check.
    """
    chosen = _updated(Settings(), _changed(locals()) | others)
    ignored = [do_not_specialize] if isinstance(do_not_specialize, str) else do_not_specialize or ()
    decorate = functools.partial(TunedFunction, configs=configs, settings=chosen, do_not_specialize=ignored)
    return decorate if func is None else decorate(func)


class AutoTuner:
    """Tunes a function that takes a config's keywords and returns a `@T.prim_func`."""

    @formerly(kernel="fn")
    def __init__(self, fn: Any = None, configs: Configs = ()) -> None:
        self._kernel, self._configs = fn, configs
        self._compile_args: dict[str, Any] = {}
        self._settings = Settings()

    @classmethod
    def from_kernel(cls, kernel: Callable[..., Any], configs: Configs) -> Self:
        return cls(kernel, configs)

    def set_compile_args(
        self,
        out_idx: int | Sequence[int] | None = None,
        target: Any = None,
        execution_backend: str | None = None,
        target_host: object = None,
        verbose: bool | None = None,
        pass_configs: Mapping[str, Any] | None = None,
        compile_flags: str | Sequence[str] | None = None,
        debug_root_path: str | None = None,
    ) -> Self:
        """The keywords of `tilecore.jit`."""
        self._compile_args = {name: value for name, value in locals().items() if name != "self"}
        return self

    def set_profile_args(
        self,
        warmup: int = 25,
        rep: int = 100,
        timeout: float = 30,
        supply_type: TensorSupplyType = TensorSupplyType.Auto,
        ref_prog: Callable[..., Any] | None = None,
        supply_prog: Callable[..., Sequence[Any]] | None = None,
        rtol: float = 1e-2,
        atol: float = 1e-2,
        max_mismatched_ratio: float = 0.01,
        skip_check: bool = False,
        manual_check_prog: Callable[[list[Any], list[Any]], Any] | None = None,
        cache_input_tensors: bool = False,
        backend: str = "event",
        **others: Any,
    ) -> Self:
        """Set the settings of `autotune`, and `backend` as for `do_bench`.

        An argument left at its default keeps its earlier value. `run` overrides `warmup`, `rep` and `timeout`.
        """
        self._settings = _updated(self._settings, _changed(locals()) | others)
        return self

    def run(
        self,
        warmup: int = 25,
        rep: int = 100,
        timeout: float = 180,
        use_pipeline: bool = False,
        enable_grouped_compile: bool = False,
        group_compile_size: int = 2,
        benchmark_devices: Sequence[int] | None = None,
        benchmark_multi_gpu: bool = False,
        early_stop: bool = False,
        early_stop_factor: float = 2.0,
        **others: Any,
    ) -> AutotuneResult:
        """Tune, and return the result. The five parameters after `timeout` are TileLang's, and have no effect."""
        changes = _changed(locals()) | {"warmup": warmup, "rep": rep, "timeout": timeout}
        settings = _updated(self._settings, changes | others)
        function = self._kernel if isinstance(self._kernel, JITFunction) else jit(**self._compile_args)(self._kernel)
        result = TunedFunction(function, self._configs, settings, ())._choose((), {})[2]
        assert result is not None  # only an argument can turn tuning off, and there is none
        return result

    __call__ = run
