"""One product in many spellings. Each must give its plain meaning, and on Hopper the plain spelling's schedule."""

import pytest
import torch

import tilecore.language as T

from .harness import assert_exact, assert_untouched, guarded, poisoned, whole

TM, TN, TK = 64, 64, 32
M, N, K = 250, 320, 96
DOWN, ACROSS = 4, 5
FEW_BLOCKS = {"tilecore.persistent_blocks": 3}
Half = "float16"


@T.macro
def multiply(x, w, acc, row, col, clears=True):
    xs, ws = T.alloc_shared((acc.shape[0], TK), Half), T.alloc_shared((acc.shape[1], TK), Half)
    if clears:
        T.clear(acc)
    for step in T.Pipelined(T.ceildiv(x.shape[1], TK), num_stages=2):
        T.copy(x[row * acc.shape[0], step * TK], xs)
        T.copy(w[col * acc.shape[1], step * TK], ws)
        T.gemm(xs, ws, acc, transpose_B=True)


@T.macro
def tile(x, w, out, acc, row, col):
    multiply(x, w, acc, row, col)
    T.copy(acc, out[row * acc.shape[0], col * acc.shape[1]])


def operands(device, rows=M, columns=N, depth=K):
    x, w = whole((rows, depth), Half, 2), whole((columns, depth), Half, 2, seed=1)
    return guarded(x, device), guarded(w, device), x.double() @ w.double().T


def says(kernel, text):
    """On the targets that have warpgroup products, which alone plan all of this."""
    return "wgmma" not in kernel.explain() or text in kernel.explain()


def numbered(spelling, rows):
    down = T.ceildiv(rows, TM)
    blocks = 3 if spelling in ("persistent", "strides", "tested", "waves", "continue") else down * ACROSS

    @T.prim_func
    def linear(x: T.Tensor((rows, K), Half), w: T.Tensor((N, K), Half), out: T.Tensor((rows, N), "float32")):
        with T.Kernel(blocks, threads=128) as block:
            acc = T.alloc_fragment((TM, TN), "float32")
            if spelling == "by rows":
                tile(x, w, out, acc, block // ACROSS, block % ACROSS)
            elif spelling == "by columns":
                tile(x, w, out, acc, block % down, block // down)
            elif spelling == "in groups":
                first = block // (3 * ACROSS) * 3
                height = T.min(down - first, 3)
                tile(x, w, out, acc, down - 1 - first - block % height, block % (3 * ACROSS) // height)
            elif spelling == "persistent":
                for row, col in T.Persistent([down, ACROSS], blocks, block, group_size=2):
                    tile(x, w, out, acc, row, col)
            elif spelling == "strides":
                for number in T.serial(block, down * ACROSS, blocks):
                    if number // down != 1:
                        tile(x, w, out, acc, number % down, number // down)
            elif spelling == "tested":
                for wave in T.serial(T.ceildiv(down * ACROSS, blocks)):
                    number = blocks * wave + block
                    if number < down * ACROSS:
                        tile(x, w, out, acc, number // ACROSS, number % ACROSS)
            else:
                for wave in T.serial(9):
                    number = wave * blocks + block
                    row, col = number // 2 % down, number % 2 + number // (2 * down) * 2
                    if spelling == "waves":
                        if col * TN < N:
                            tile(x, w, out, acc, row, col)
                    else:
                        if col >= ACROSS:
                            continue
                        tile(x, w, out, acc, row, col)

    return linear


@pytest.mark.parametrize("spelling", ["by rows", "in groups", "persistent", "waves", "continue"])
def test_a_program_numbers_its_own_tiles(build, device, spelling):
    kernel, (x, w, expected) = build(numbered(spelling, M), pass_configs=FEW_BLOCKS), operands(device)
    kernel(x, w, out := poisoned((M, N), "float32", device))
    assert_exact(out, expected)
    assert says(kernel, "the tiles form a grid of") and says(kernel, "each warp stores")


@pytest.mark.parametrize("spelling", ["by rows", "persistent", "strides", "tested"])
def test_a_program_numbers_a_dynamic_count_of_tiles(build, device, spelling):
    kernel = build(numbered(spelling, T.dynamic("rows")), pass_configs=FEW_BLOCKS)
    for rows in 1, 130:
        x, w, expected = operands(device, rows)
        kernel(x, w, out := poisoned((rows, N), "float32", device))
        if spelling == "strides":
            assert_untouched(out[:, TN : 2 * TN])
            out[:, TN : 2 * TN], expected[:, TN : 2 * TN] = 0, 0
        assert_exact(out, expected)
    assert says(kernel, "the tiles form a grid of") and says(kernel, "each warp stores")


@pytest.mark.parametrize("link", ["accumulator", "output", "half of the tiles"])
def test_a_block_keeps_tiles_that_depend_on_each_other(build, device, link):
    workers = 2 * ACROSS if link == "half of the tiles" else ACROSS

    @T.prim_func
    def linear(x: T.Tensor((M, K), Half), w: T.Tensor((N, K), Half), out: T.Tensor((M, N), "float32")):
        with T.Kernel(ACROSS, threads=128) as block:
            acc = T.alloc_fragment((TM, TN), "float32")
            for row, col in T.Persistent([DOWN, ACROSS], workers, block):
                if link == "accumulator" and row == 0:
                    T.clear(acc)
                multiply(x, w, acc, row, col, clears=link != "accumulator")
                T.copy(acc, out[0 if link == "output" else row * TM, col * TN])

    kernel, (x, w, product) = build(linear, pass_configs=FEW_BLOCKS), operands(device)
    kernel(x, w, out := poisoned((M, N), "float32", device))
    tiles = torch.nn.functional.pad(product, (0, 0, 0, DOWN * TM - M)).view(DOWN, TM, N)
    if link == "accumulator":
        assert_exact(out, tiles.cumsum(0).view(-1, N)[:M])
    elif link == "output":
        assert_exact(out[:TM], tiles[-1])
    else:
        is_taken = torch.arange(M) // TM % 2 == 0
        assert_exact(out.cpu()[is_taken], product[is_taken])
        assert_untouched(out[TM : 2 * TM])
    reason = {"accumulator": "acc may carry", "output": "same part of out"}.get(link, "the tiles form a grid of")
    assert says(kernel, reason)


@pytest.mark.parametrize(
    ("spelling", "blocks", "planned"),
    [
        ("if", 3, "each warp stores"),
        ("return", 4, "multicast xs"),
        ("column", 4, "multicast ws"),
        ("both", 3, "not whole rows or columns"),
        ("return", 64, "a producer warp"),
    ],
)
def test_tiles_are_skipped(build, device, spelling, blocks, planned):
    tm, tn, depth, down, across = TM, TN, K, 4, 4

    @T.prim_func
    def linear(
        x: T.Tensor((down * tm, depth), Half),
        w: T.Tensor((across * tn, depth), Half),
        experts: T.Tensor((4,), "int32"),
        out: T.Tensor((down * tm, across * tn), "float32"),
    ):
        with T.Kernel(across, down, threads=128) as (col, row):
            acc = T.alloc_fragment((tm, tn), "float32")
            if spelling == "return":
                if row >= 3:
                    return
                if experts[row] < 0:
                    return
                tile(x, w, out, acc, row, col)
            elif experts[{"if": row, "column": col, "both": (row + col) % 4}[spelling]] >= 0:
                tile(x, w, out, acc, row, col)

    kernel = build(linear, pass_configs={"tilecore.persistent_blocks": blocks})
    x, w, expected = operands(device, down * tm, across * tn, depth)
    for experts in [3, -1, 0, 1], [-1] * 4:
        out = poisoned(expected.shape, "float32", device)
        kernel(x, w, guarded(torch.tensor(experts).int(), device), out)
        for row, col in torch.cartesian_prod(torch.arange(down), torch.arange(across)).tolist():
            place = slice(row * tm, (row + 1) * tm), slice(col * tn, (col + 1) * tn)
            expert = experts[{"column": col, "both": (row + col) % 4}.get(spelling, row)]
            if expert < 0 or (spelling, row) == ("return", 3):
                assert_untouched(out[place])
            else:
                assert_exact(out[place], expected[place])
    assert says(kernel, planned)


@pytest.mark.parametrize(
    ("ending", "dtype", "is_by_tma"),
    [
        ("bias", Half, True),
        ("scaled", "float8_e4m3fn", True),
        ("transposed", Half, True),
        ("transposed", "float32", True),
        ("in place", "float32", True),
        ("in place, then copied", "float32", True),
        ("from the first row", "float32", False),
    ],
)
def test_a_loop_finishes_the_result(build, device, ending, dtype, is_by_tma):
    rows = 248
    shape = (N, rows) if ending == "transposed" else (rows, N)

    @T.prim_func
    def linear(x: T.Tensor((rows, K), Half), w: T.Tensor((N, K), Half), b: T.Tensor((N,)), out: T.Tensor(shape, dtype)):
        with T.Kernel(ACROSS, DOWN, threads=128) as (col, row):
            acc = T.alloc_fragment((TM, TN), "float32")
            multiply(x, w, acc, row, col)
            for i, j in T.Parallel(TM, TN):
                r, c = row * TM + i, col * TN + j
                if ending == "bias":
                    shifted = acc[i, j] + b[c]
                    out[r, c] = T.max(shifted, 0)
                elif ending == "scaled":
                    out[r, c] = acc[i, j] * 0.25
                elif ending == "transposed":
                    out[c, r] = acc[i, j] + b[c]
                elif ending == "in place":
                    out[r, c] += acc[i, j]
                else:
                    acc[i, j] += out[r if ending == "in place, then copied" else row * TM, c]
            if ending in ("in place, then copied", "from the first row"):
                T.copy(acc, out[row * TM, col * TN])

    kernel, (x, w, product) = build(linear, pass_configs=FEW_BLOCKS), operands(device, rows)
    bias, old = whole((N,), "float32", 9), whole(shape, "float32", 9, seed=3)
    out = guarded(old, device) if ending.startswith(("in", "from")) else poisoned(shape, dtype, device)
    kernel(x, w, guarded(bias, device), out)
    expected = {
        "bias": lambda: (product + bias).relu(),
        "scaled": lambda: product / 4,
        "transposed": lambda: (product + bias).T,
        "from the first row": lambda: product + old[torch.arange(rows) // TM * TM],
    }.get(ending, lambda: product + old)()
    assert_exact(out, expected.to(out.dtype))
    assert says(kernel, "each warp stores" if is_by_tma else "other statements use out")


def test_groups_end_inside_a_tile(build, device):
    @T.prim_func
    def linear(
        x: T.Tensor((M, K), Half), w: T.Tensor((N, K), Half), spans: T.Tensor((DOWN, 2), "int32"), out: T.Tensor((M, N))
    ):
        with T.Kernel(ACROSS, DOWN, threads=128) as (col, row):
            acc = T.alloc_fragment((TM, TN), "float32")
            multiply(x, w, acc, row, col)
            T.copy(acc, out[spans[row, 0] : spans[row, 1], col * TN : (col + 1) * TN])

    kernel, (x, w, product) = build(linear, pass_configs=FEW_BLOCKS), operands(device)
    spans = torch.tensor([(-3, 61), (61, 125), (125, 188), (200, 264)]).int()
    kernel(x, w, guarded(spans, device), out := poisoned((M, N), "float32", device))
    assert_exact(out[:188], product[3:191])
    assert_untouched(out[188:200])
    assert_exact(out[200:], product[192:242])
    assert says(kernel, "each warp stores")


@pytest.mark.needs("wgmma")
@pytest.mark.parametrize("ending", ["transposed", "in place"])
def test_skipped_and_cut_tiles_keep_the_whole_schedule(build, device, ending):
    """The two CTAs share a tile under stream-K, whether or not it is skipped."""
    rows, depth = 5 * 128, 3328
    shape = (256, rows) if ending == "transposed" else (rows, 256)

    @T.prim_func
    def linear(
        x: T.Tensor((rows, depth), Half),
        w: T.Tensor((256, depth), Half),
        counts: T.Tensor((5,), "int32"),
        out: T.Tensor(shape, Half),
    ):
        with T.Kernel(1, 5, threads=256) as (_, row):
            acc = T.alloc_fragment((128, 256), "float32")
            count = counts[row]
            if count == 0:
                return
            multiply(x, w, acc, row, 0)
            for i, j in T.Parallel(128, 256):
                if i < count:
                    if ending == "transposed":
                        out[j, row * 128 + i] = acc[i, j]
                    else:
                        out[row * 128 + i, j] += acc[i, j]

    kernel = build(linear, pass_configs={"tilecore.persistent_blocks": 2})
    (x, w, product), old = operands(device, rows, 256, depth), whole((rows, 256), Half, 9, seed=3)
    for counts in torch.tensor([[128, 0, 100, 128, 128], [0, 128, 128, 0, 7]]).int():
        out = guarded(old.T if ending == "transposed" else old, device)
        kernel(x, w, guarded(counts, device), out)
        is_stored = (torch.arange(128) < counts[:, None]).view(rows, 1)
        expected = torch.where(is_stored, product + old * (ending == "in place"), old).half()
        assert_exact(out, expected.T if ending == "transposed" else expected)
    assert all(text in kernel.explain() for text in ("with stream-K", "pieces trail", "skipping", " 0 bytes spilled"))
    assert "one at a time" not in kernel.explain()


@pytest.mark.parametrize(
    ("spelling", "page", "blocks", "planned"),
    [
        ("pages", 16, 4, "loads xs and ws by TMA"),
        ("pages", 4, 3, "gathers xs by cp.async"),
        ("elements", 32, 3, "loads xs and ws by TMA"),
        ("elements", 1, 4, "gathers xs by cp.async"),
        ("both sides", 1, 64, "gathers xs and ws by cp.async"),
    ],
)
def test_rows_are_looked_up(build, device, spelling, page, blocks, planned):
    """A page that the table puts outside the tensor, wholly or in part, gives zeros."""
    pages, down, across = TM // page, 2, 4

    @T.prim_func
    def linear(
        x: T.Tensor((M, K), Half),
        w: T.Tensor((across * TN, K), Half),
        table: T.Tensor((down * pages,), "int32"),
        shifts: T.Tensor((down * TM, 8)),
        out: T.Tensor((down * TM, across * TN)),
    ):
        with T.Kernel(across, down, threads=128) as (col, row):
            xs, ws = T.alloc_shared((TM, TK), Half), T.alloc_shared((TN, TK), Half)
            acc, shift = T.alloc_fragment((TM, TN), "float32"), T.alloc_shared((TM, 8), "float32")
            T.clear(acc)
            T.copy(shifts[row * TM, 0], shift)  # a second ring, which one thread fills
            for step in T.Pipelined(K // TK, num_stages=2):
                if spelling == "pages":
                    for p in T.serial(pages):
                        first = table[row * pages + p]
                        T.copy(x[first : first + page, step * TK : (step + 1) * TK], xs[p * page : (p + 1) * page, :])
                else:
                    for i, k in T.Parallel(TM, TK):
                        xs[i, k] = x[table[row * pages + i // page] + i % page, step * TK + k]
                if spelling == "both sides":
                    for j, k in T.Parallel(TN, TK):
                        ws[j, k] = w[col * TN + (j ^ 5), step * TK + k]
                else:
                    T.copy(w[col * TN, step * TK], ws)
                T.gemm(xs, ws, acc, transpose_B=True)
            for i, j in T.Parallel(TM, TN):
                out[row * TM + i, col * TN + j] = acc[i, j] + shift[i, 1]

    kernel = build(linear, pass_configs={"tilecore.persistent_blocks": blocks})
    (x, w, product), shifts = operands(device, M, across * TN), whole((down * TM, 8), "float32")
    table = torch.randint(M - page, (down * pages,), generator=torch.Generator().manual_seed(0)).int()
    table[:3] = torch.tensor([-1, M - 2, 2**31 - 1 - page])
    out = poisoned((down * TM, across * TN), "float32", device)
    kernel(x, w, guarded(table, device), guarded(shifts, device), out)
    rows = (table.long()[:, None] + torch.arange(page)).flatten()
    expected = product[rows.clamp(0, M - 1)] * ((rows >= 0) & (rows < M))[:, None]
    assert_exact(out, expected[:, torch.arange(across * TN) ^ 5 * (spelling == "both sides")] + shifts[:, 1:2])
    assert says(kernel, planned)


def test_a_weight_that_is_stored_in_panels(build, device):
    @T.prim_func
    def kernel(a: T.Tensor((256, 64), "float16"), b: T.Tensor((64, 64), "float16"), c: T.Tensor((256, 64))):
        with T.Kernel(1, 2, threads=128) as (_, row):
            left, right = (T.alloc_shared((rows, 32), "float16") for rows in (128, 64))
            acc = T.alloc_fragment((128, 64), "float32")
            T.annotate_layout({b: T.Layout((64, 64), lambda i, j: [j // 32, i, j % 32])})
            T.clear(acc)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(a[row * 128, k * 32], left)
                T.copy(b[0, k * 32], right)
                T.gemm(left, right, acc, transpose_B=True)
            T.copy(acc, c[row * 128, 0])

    a, b, c = whole((256, 64), "float16"), whole((64, 64), "float16", seed=1), poisoned((256, 64), "float32", device)
    build(kernel)(guarded(a, device), guarded(b.view(64, 2, 32).transpose(0, 1).reshape(64, 64), device), c)
    assert_exact(c, a.double() @ b.double().T)
