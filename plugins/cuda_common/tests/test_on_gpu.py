"""What only a real driver can show."""

import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from mock_gpu import kernel, tensor
from small_programs import add_to, scale

import tilecore
import tilecore.language as T
from tilecore import ir
from tilecore.errors import ArgumentError, TargetError
from tilecore.lowered import Lowered
from tilecore.profiler import do_bench
from tilecore.target import Options
from tilecore_conformance.harness import assert_exact, poisoned, whole
from tilecore_conformance.kernels import matmul
from tilecore_cuda_common import nvrtc
from tilecore_cuda_common.launch import Loaded, system_driver
from tilecore_cuda_common.targets import cuda_target
from tilecore_cuda_common.tensor_map import TensorMap

GPU = torch.cuda.get_device_capability() if torch.cuda.is_available() else ()
pytestmark = pytest.mark.skipif(not GPU, reason="needs a GPU")
needs_hopper = pytest.mark.skipif(GPU < (9, 0), reason="needs TMA and clusters")


def test_a_side_stream_keeps_its_order():
    compiled, x = tilecore.compile(add_to), torch.zeros(64, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            torch.cuda._sleep(20_000_000)
            x *= 2
            compiled(x, 1.0)
        assert_exact(x, torch.full((64,), 7.0))


def test_a_graph_captures_first_and_later_calls_and_outlives_the_kernel():
    compiled, x, graph = tilecore.compile(scale(), out_idx=1), torch.ones(200, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = compiled(compiled(compiled(x)))
    del compiled
    for _ in range(40):
        tilecore.compile(add_to)(x[:64], 0.0)
        gc.collect(1)
    gc.collect()
    tilecore.compile(add_to)(x[:64], 0.0)
    x.normal_()
    graph.replay()
    assert_exact(out, x * 8)


@pytest.mark.skipif(GPU != (9, 0), reason="needs WGMMA")
def test_stream_k_on_several_streams_at_once_and_in_a_graph():
    M, N, K = 3072, 3072, 4096
    compiled = tilecore.compile(matmul(M, N, K, tile=(128, 256, 64)), pass_configs={"tilecore.disable": ["retile"]})
    assert "with stream-K" in compiled.explain()
    w, graph = whole((N, K), "float16", 1).cuda(), torch.cuda.CUDAGraph()
    lanes = [(whole((M, K), "float16", 1, seed).cuda(), poisoned((M, N), "float16", "cuda")) for seed in range(1, 5)]
    with torch.cuda.graph(graph):
        compiled(lanes[0][0], w, lanes[0][1])
    streams = [torch.cuda.Stream(priority=-number) for number in range(4)]
    torch.cuda.synchronize()
    for _ in range(50):
        for stream, (x, out) in zip(streams, lanes, strict=True):
            with torch.cuda.stream(stream):
                x.neg_()  # so that the sums which the last launch handed on are wrong for this one
                graph.replay() if stream is streams[0] else compiled(x, w, out)
    torch.cuda.synchronize()
    for x, out in lanes:
        assert_exact(out, x.double() @ w.double().T)


@pytest.mark.skipif(GPU != (9, 0), reason="needs WGMMA")
def test_stream_k_beside_a_stream_that_keeps_most_of_the_gpu():
    """Its CTAs then start a few at a time, as the other kernel's end."""
    N, K, busy = 3072, 4096, torch.cuda.Stream(priority=-1)
    compiled, w = (
        tilecore.compile(matmul(T.dynamic("M"), N, K, tile=(128, 256, 64))),
        whole((N, K), "float16", 1).cuda(),
    )
    other = torch.ones(8192, 8192, device="cuda")
    for rows in 3072, 100, 1500, 2816:
        x, out = whole((rows, K), "float16", 1, seed=1).cuda(), poisoned((rows, N), "float16", "cuda")
        torch.cuda.synchronize()
        for _ in range(20):
            with torch.cuda.stream(busy):
                other @ other
            compiled(x, w, out)
        assert_exact(out, x.double() @ w.double().T)


def test_threads_that_have_no_context_yet():
    compiled, rows = tilecore.compile(add_to), torch.zeros(4, 64, device="cuda")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda row: [compiled(row, 1) for _ in range(300)], list(rows)))
    assert_exact(rows, torch.full((4, 64), 300.0))


def test_tensors_on_two_devices_are_refused():
    compiled, x = tilecore.compile(scale()), torch.ones(200, device="cuda")
    compiled(x, x)
    with pytest.raises(ArgumentError, match="out is on the device cpu, and x is on cuda"):
        compiled(x, x.cpu())


def test_an_older_target_runs_and_a_foreign_one_is_refused_or_emulated(monkeypatch):
    x = torch.randn(200, device="cuda")
    assert_exact(tilecore.compile(scale(), out_idx=1, target=cuda_target("sm_70"))(x), x * 2)
    foreign = cuda_target("sm_90" if GPU[0] >= 10 else "sm_100")
    compiled = tilecore.compile(scale(), out_idx=1, target=foreign)
    with pytest.raises(TargetError, match=f"compiled for {foreign.name}, and cuda:0 .* lacks"):
        compiled(x)
    monkeypatch.setenv("TILECORE_EMULATE", "1")
    assert_exact(compiled(x), x * 2)


def test_cupy_arrays():
    cupy = pytest.importorskip("cupy")
    x = cupy.zeros(64, "float32")
    tilecore.compile(add_to)(x, 2.0)
    assert x.tolist() == [2.0] * 64


def test_a_grid_barrier():
    @T.prim_func
    def main(stage: T.Tensor((8, 32), "int32"), out: T.Tensor((8, 32), "int32")):
        with T.Kernel(8, threads=32) as block:
            stage[block, T.get_thread_binding()] = block
            T.sync_grid()
            out[block, T.get_thread_binding()] = stage[7 - block, T.get_thread_binding()]

    compiled = tilecore.compile(main, out_idx=1)
    for _ in range(2):
        assert_exact(compiled(poisoned((8, 32), "int32", "cuda")), torch.arange(7, -1, -1)[:, None].expand(8, 32))


@pytest.mark.parametrize("backend", ["event", "cupti", "cudagraph", "wall"])
def test_every_timer_gives_a_time(backend):
    compiled, x = tilecore.compile(add_to), torch.zeros(64, device="cuda")
    latency = do_bench(lambda: compiled(x, 1.0), 1, 2, backend=backend)
    assert type(latency) is float and latency > 0 and x.min() > 1


# Each block of a cluster fetches the same box into the far end of its shared memory, and reports on its launch.
TMA_SOURCE = r"""
struct alignas(64) TensorMap { unsigned long long opaque[16]; };
extern "C" __global__ void fetch(int resident, const __grid_constant__ TensorMap map, float* box, int* facts) {
  extern __shared__ __align__(1024) unsigned char memory[];
  const unsigned barrier = __cvta_generic_to_shared(memory), tile = barrier + 199680;
  if (threadIdx.x == 0) {
    asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async;" :: "r"(barrier));
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], 512;" :: "r"(barrier));
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%3, %3}], [%2];" :: "r"(tile), "l"(&map), "r"(barrier), "r"(4) : "memory");
  }
  __syncthreads();
  asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], 0; @!p bra again; }"
               :: "r"(barrier) : "memory");
  box[threadIdx.x] = ((float*)(memory + 199680))[threadIdx.x];
  int cluster;
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(cluster));
  facts[0] = resident, facts[1] = gridDim.x, facts[2] = cluster;
}
"""


@needs_hopper
@pytest.mark.parametrize("cluster", [1, 2])
def test_a_tensor_map_a_cluster_and_much_shared_memory(cluster):
    m, n, blocks = ir.var("m"), ir.var("n"), ir.var("blocks")
    x, box, facts = tensor("x", (m, n)), tensor("box", (8, 16)), tensor("facts", (3,), "int32")
    tensor_map = TensorMap("map", x, "r", x.dtype, (n, m), (n * 4,), (16, 8), 0)
    main = kernel((blocks, tensor_map, box, facts), (blocks, 1, 1), resident_blocks=blocks, shared_bytes=200_192)
    program = ir.Program("fetch", (x, box, facts), (replace(main, cluster=(cluster, 1, 1)),))
    outline = Lowered(program, {x: 16}, (), frozenset((x, box, facts)), frozenset((box, facts)), (), ())
    cubin = nvrtc.nvrtc_for(GPU).assemble(TMA_SOURCE, GPU, Options()).cubin
    loaded = Loaded(system_driver(), 0, cubin, ["fetch"], outline, cuda_target("sm_90"))
    for shape, native in ((40, 64), False), ((9, 12), True), ((30, 32), True):
        source = torch.randn(shape, device="cuda")
        tensors = source, poisoned((8, 16), "float32", "cuda"), poisoned(3, "int32", "cuda")
        if native:
            assert loaded.launcher(tensors)(*tensors)
        else:
            loaded.run(dict(zip((x, box, facts, m, n), (*tensors, *shape), strict=True)), 0)
        assert_exact(tensors[1], torch.nn.functional.pad(source, (0, 16, 0, 16))[4:12, 4:20])
        resident, grid, size = tensors[2].tolist()
        processors = torch.cuda.get_device_properties(0).multi_processor_count
        assert resident == grid and size == cluster and processors * 0.8 < resident <= processors


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_tensor_past_two_billion_elements(is_dynamic):
    rows, columns = (1 << 19) + 8, 4096
    size = T.dynamic("rows") if is_dynamic else rows

    @T.prim_func
    def kernel(x: T.Tensor((size, columns), "int8"), out: T.Tensor((size, columns), "int8")):
        with T.Kernel(T.ceildiv(size, 4), threads=128) as block:
            tile = T.alloc_shared((4, columns), "int8")
            T.copy(x[block * 4, 0], tile)
            for i, j in T.Parallel(4, columns):
                out[block * 4 + i, j] = tile[i, j] + 1

    x = torch.randint(0, 100, (rows, columns), dtype=torch.int8, device="cuda")
    out = torch.full_like(x, -1)
    tilecore.compile(kernel)(x, out)
    assert torch.equal(out, x + 1)
