"""The profiler, the tuner and the testing helpers."""

import contextlib
import itertools

import pytest
import torch
from mock_gpu import tensor
from small_programs import add_to, scale

import tilecore
import tilecore.language as T
from tilecore import TensorSupplyType, testing
from tilecore.autotuner import AutoTuner, _search, set_autotune_inputs
from tilecore.errors import ArgumentError, TuningError
from tilecore.profiler import EmulatedTime, do_bench, get_tensor_supply
from tilecore.runtime import cache
from tilecore.runtime.tensors import KernelParam
from tilecore_conformance.harness import assert_exact


@pytest.mark.parametrize(
    ("kind", "dtype", "values"),
    [
        ("Auto", "int32", {-2, -1, 0, 1, 2}), ("Auto", "float64", {-2, -1, 0, 1, 2}), ("Integer", "uint16", {0, 1, 2}),
        ("Integer", "bool", {0, 1}), ("Uniform", "int8", {1}), ("Zero", "bfloat16", {0}), ("One", "int4", {0x11}),
        ("One", "float4_e2m1fn", {0x22}),
    ],
)  # fmt: skip
def test_supplied_values(kind, dtype, values):
    found = get_tensor_supply(TensorSupplyType[kind])(KernelParam(tensor("x", (400,), dtype), torch.device("cpu")))
    assert set((found.view(torch.uint8) if "4" in dtype[:6] else found).tolist()) == values


def test_supplied_distributions():
    testing.set_random_seed(0)
    param = KernelParam(tensor("x", (20_000,)), torch.device("cpu"))
    for kind, expected in {"Auto": (3**-0.5, 0), "Normal": (1, -1), "Randn": (1, 0)}.items():
        found = torch.std_mean(get_tensor_supply(TensorSupplyType[kind])(param))
        assert tuple(map(float, found)) == pytest.approx(expected, abs=0.03)


def test_the_profiler_compares_outputs_or_else_inputs():
    profiler = tilecore.compile(scale(), out_idx=1).get_profiler()
    profiler.assert_allclose(lambda x: x.mul_(2))
    profiler.assert_consistent(2)
    for wrong in lambda x: x, lambda x: (x * 2, x), lambda x: x[:1] * 2:
        with pytest.raises(AssertionError):
            profiler.assert_allclose(wrong)

    def add(x, amount):
        x += amount

    profiler = tilecore.compile(add_to).get_profiler()
    x = torch.zeros(64, device=profiler.func.device)
    profiler.assert_allclose(add, [x, 1.0])
    with pytest.raises(AssertionError):
        profiler.assert_allclose(lambda x, amount: None, [x, 1.0])
    with pytest.raises(ArgumentError, match="cannot generate the scalar amount"):
        profiler.run_once()


def test_an_emulated_time_says_so():
    profiler = tilecore.compile(scale(None), out_idx=1).get_profiler()
    latency = profiler.do_bench(rep=1, input_tensors=[torch.ones(8)])
    assert isinstance(latency, EmulatedTime)
    assert all(text.endswith("(emulated)") for text in (f"{latency:.2f}", str(latency), repr(latency)))
    sizes = []
    latency = profiler.do_bench(lambda x: sizes.append(len(x)), 1, 1, dynamic_symbolic_constraints={"n": 7})
    assert (type(latency), set(sizes)) == (float, {7})
    with pytest.raises(ArgumentError, match="without a value for n"):
        profiler.do_bench()
    low, high = do_bench(lambda: None, 1, 1, quantiles=[0.1, 0.9], backend="wall")
    assert low <= high


def test_assert_close_checks_attributes_and_nan():
    nan = torch.tensor([float("nan")])
    testing.torch_assert_close(nan, nan)
    testing.torch_assert_close(torch.ones(2).to(torch.float8_e4m3fn), torch.ones(2), check_dtype=False)
    for other, keywords in (nan, {"equal_nan": False}), (nan.double(), {}), (nan[None], {}), (torch.ones(1), {}):
        with pytest.raises(AssertionError):
            testing.torch_assert_close(nan, other, **keywords)


def test_skip_marks_judge_the_default_target(monkeypatch):
    monkeypatch.setenv("TILECORE_TARGET", "sm_90")
    runs = [testing.requires_cuda, testing.requires_cuda_compute_version_ge(8, 9), testing.requires_package("torch")]
    skips = [testing.requires_rocm, testing.requires_cuda_compute_version_eq(7, 0), testing.requires_package("no.such")]
    for mark in runs + skips:

        @mark
        def case():
            pass

        assert case.pytestmark[0].args == (mark in skips,)


@pytest.fixture
def timed(monkeypatch):
    """Each timing runs once, and is given the next of 3, 1, 2, 3, 1, 2... milliseconds."""
    given, times = [], itertools.cycle([3.0, 1.0, 2.0])

    def fake(call, *args, **kwargs):
        call()
        given.append(next(times))
        return given[-1]

    monkeypatch.setattr(_search, "do_bench", fake)
    monkeypatch.setattr(cache, "_enabled", False)
    return given


def tuned_scale(configs, **settings):
    @tilecore.autotune(configs=configs, **settings)
    @tilecore.jit(out_idx=1)
    def factory(size, factor=2.0, tile=64):
        return scale(size, factor, tile)

    return factory


@pytest.mark.parametrize("options", ["pass_configs", "__pass_configs__"])
def test_the_fastest_right_config_wins(timed, caplog, options):
    configs = [{"tile": 32}, {"factor": 5.0}, {"tile": 0}, {"tile": 128, options: {"tilecore.tf32": False}}]
    factory = tuned_scale(configs, ref_prog=lambda x: x * 2)
    kernel = factory(200)
    assert (kernel.config, kernel.latency, kernel.ref_latency) == (configs[3], 1.0, 2.0)
    assert not kernel._options.tf32
    assert "skipped 2 of 4" in caplog.text and "{'factor': 5.0}: AssertionError" in caplog.text
    assert factory(200) is kernel is factory.compile(size=200)
    assert factory(200, tile=16).config is None
    assert timed == [3.0, 1.0, 2.0]


def test_a_parameter_named_pass_configs_is_tuned_like_any_other(timed):
    @tilecore.autotune(configs=[{"pass_configs": 3.0}, {"pass_configs": 5.0}])
    @tilecore.jit(out_idx=1)
    def factory(size, pass_configs=2.0):
        return scale(size, pass_configs, 64)

    assert torch.equal(factory(200)(torch.ones(200)), torch.full((200,), 5.0))


def test_no_survivor_and_wrong_settings(timed):
    with pytest.raises(TuningError, match=r"(?s)none of the 1 configurations.*differ"):
        tuned_scale([{"tile": 32}], ref_prog=lambda x: x)(200)
    with pytest.raises(TuningError, match="ran out of time"):
        tuned_scale([{"tile": 32}], timeout=0)(200)
    with pytest.raises(ValueError, match="'tyle', which is no parameter"):
        tuned_scale([{"tyle": 32}])
    with pytest.raises(ArgumentError, match="no setting reps"):
        tuned_scale([{"tile": 32}], reps=3)


def test_inputs_come_from_the_context_or_the_supplier(timed):
    x, seen = torch.full((9,), 3.0), []
    check = {"ref_prog": lambda x: x, "manual_check_prog": lambda found, expected: seen.append(found[0])}
    with set_autotune_inputs([x]):
        tuned_scale(lambda size: [{"tile": 32}], **check)(None)
    tuned_scale([{"tile": 32}], supply_prog=lambda params: [torch.ones(*params[0].shape)], **check)(200)
    assert_exact(seen[0], x * 2)
    assert_exact(seen[1], torch.full((200,), 2.0))


def test_an_eager_function_is_tuned_once_on_copies(timed):
    @tilecore.autotune(configs=[{"threads": 32}, {"threads": 64}])
    @tilecore.jit
    def add(x, amount: T.float32, threads):
        n = T.const("n")
        x: T.Tensor[(n,), T.float32]
        with T.Kernel(1, threads=threads):
            for i in T.Parallel(n):
                x[i] += amount

    x = torch.zeros(70)
    add(x, 1.0), add(x, 2.0)
    assert_exact(x, torch.full((70,), 3.0))
    assert timed == [3.0, 1.0]


def test_dynamic_sizes_are_tuned_by_bucket(timed, monkeypatch, tmp_path):
    monkeypatch.setattr(cache, "_enabled", True)
    monkeypatch.setenv("TILECORE_CACHE_DIR", str(tmp_path))

    @tilecore.jit(target="cpu")
    def add_one(x, threads):
        rows, columns = T.dynamic("rows"), T.const("columns")
        x: T.Tensor((rows, columns), "float32")
        with T.Kernel(rows, threads=threads) as row:
            for j in T.Parallel(columns):
                x[row, j] += 1

    def searches(shapes, **settings):
        tuned, counts = tilecore.autotune(configs=[{"threads": 32}], **settings)(add_one), []
        for shape in shapes:
            timed.clear()
            tuned(x := torch.zeros(shape))
            assert_exact(x, torch.ones(shape))
            counts.append(len(timed))
        return counts

    assert searches([(100, 7), (101, 7), (128, 7), (129, 7), (100, 8), (65, 7)]) == [1, 0, 0, 1, 1, 0]
    assert searches([(90, 7), (64, 7)]) == [0, 1]  # a new process finds the bucket's winner on disk
    assert searches([(3, 7), (500, 7), (2000, 7)], bucket=lambda size: size > 1024) == [1, 0, 1]


def test_the_builder_and_its_memory_on_disk(timed, monkeypatch, tmp_path):
    monkeypatch.setattr(cache, "_enabled", True)
    monkeypatch.setenv("TILECORE_CACHE_DIR", str(tmp_path))

    def tune(factor):
        tuner = AutoTuner.from_kernel(lambda tile=None: scale(200, factor, tile), [{"tile": 32}, {"tile": 64}])
        return tuner.set_compile_args(out_idx=[1]).set_profile_args(skip_check=True).run(warmup=1, rep=1)

    first, again = tune(2.0), tune(2.0)
    assert (first.config, again.config, again.latency, timed) == ({"tile": 64}, {"tile": 64}, 1.0, [3.0, 1.0])
    assert again.libcode == first.kernel.get_kernel_source()
    assert tune(3.0).config == {"tile": 32}  # another kernel, under the same name


def test_trials_never_update_a_calls_own_tensor_through_its_address():
    @tilecore.autotune(configs=[{"threads": 32}, {"threads": 64}], warmup=1, rep=1)
    @tilecore.jit(target="cpu")
    def increment(table, threads=32):
        table: T.Tensor(1, T.ptr)
        with T.Kernel(1, threads=threads):
            counts = T.make_tensor(table[0], 4, "float32")
            for i in T.Parallel(4):
                counts[i] += 1

    own, scratch = (torch.zeros(4, device="cpu") for _ in range(2))
    table, for_trials = (torch.tensor([each.data_ptr()], device="cpu") for each in (own, scratch))
    with pytest.raises(TuningError, match="counts is updated through an address"):
        increment(table)
    with set_autotune_inputs(for_trials):
        increment(table)
    assert own.tolist() == [1] * 4


@pytest.mark.parametrize("way", ["first or later", "cursor"])
def test_trials_never_repeat_other_changes_through_an_address(way):
    @tilecore.autotune(configs=[{"threads": 1}], warmup=1, rep=1)
    @tilecore.jit(target="cpu")
    def record(table, count, threads=1):
        table: T.Tensor(1, T.ptr)
        count: T.Tensor(1, "int32")
        with T.Kernel(1, threads=threads):
            log = T.make_tensor(table[0], 4, "float32")
            if way == "cursor":
                log[count[0] % 4] = 1
                count[0] += 1
            elif count[0] == 0:
                log[0] = 1
            else:
                log[0] += 1

    own = torch.zeros(4, device="cpu")
    with pytest.raises(TuningError, match="log is updated through an address"):
        record(torch.tensor([own.data_ptr()], device="cpu"), torch.ones(1, dtype=torch.int32, device="cpu"))
    assert own.tolist() == [0] * 4


def test_a_winner_serves_only_calls_whose_configs_list_it():
    @tilecore.autotune(configs=lambda x: [{"tile": 8 if len(x) % 32 else 32}], warmup=1, rep=1)
    @tilecore.jit(target="cpu")
    def increment(x, tile=None):
        n = T.dynamic("n")
        x: T.Tensor(n, "float32")
        with T.Kernel(n // tile, threads=1) as block:
            for i in T.Parallel(tile):
                x[block * tile + i] += 1

    for n in 128, 120, 128:
        increment(x := torch.zeros(n, device="cpu"))
        assert_exact(x, [1] * n)


@pytest.mark.parametrize("row", [0, 1])
def test_two_launches_that_read_and_write_through_addresses(row):
    @tilecore.autotune(configs=[{"threads": 32}, {"threads": 64}], warmup=1, rep=1)
    @tilecore.jit(target="cpu")
    def double(table, threads=32):
        table: T.Tensor(2, T.ptr)
        kept = T.alloc_global(4, "float32")
        with T.Kernel(4, threads=threads) as i:
            kept[i] = T.make_tensor(table[0], 4, "float32")[i]
        with T.Kernel(4, threads=threads) as i:
            T.make_tensor(table[row], 4, "float32")[i] = kept[i] * 2

    data = torch.ones(2, 4, device="cpu")
    with contextlib.nullcontext() if row else pytest.raises(TuningError, match="updated through an address"):
        double(torch.tensor([each.data_ptr() for each in data], device="cpu"))
    assert data.tolist() == [[1] * 4, [1 + row] * 4]
