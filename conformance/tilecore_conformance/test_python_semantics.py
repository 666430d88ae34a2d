"""Python inside a kernel means what it means in Python."""

import pytest
import torch

import tilecore.language as T
from tilecore.errors import ProgramError

from .harness import assert_exact, assert_untouched, guarded, poisoned

NUMBERS = list(range(-16, 16))


def run_on_numbers(build, device, program, rows, dtype="int32"):
    out = poisoned((rows, len(NUMBERS)), dtype, device)
    build(program)(guarded(torch.tensor(NUMBERS, dtype=torch.int32), device), out)
    return out


@pytest.mark.smoke
def test_expressions_agree_with_python(build, device):
    """Each lambda is called on run-time values in the kernel, and on ints for the reference."""
    expected = []

    @T.prim_func
    def kernel(x: T.Tensor(32, "int32"), out: T.Tensor((22, 32), "int32")):
        cases = [
            lambda n: n // 3,
            lambda n: n % 3,
            lambda n: n // -5 * 100 + n % -5,
            lambda n: 100 // (n | 1) + 100 % (n | 1),
            lambda n: -3 < n <= 4 != n * 2,
            lambda n: (n > 2 and n % 2 == 0) or not n > -9,
            lambda n: n and 7,
            lambda n: n % 4 or -1,
            lambda n: n * 2 if n > 0 else (5 if n < -8 else -n),
            lambda n: max(n, -2, n // -2) - min([n, 3]),
            lambda n: abs(n) + ~n,
            lambda n: n**3 + n**2 + n**0,
            lambda n: 3 ** (n & 7) + 2 ** (n & 15),
            lambda n: (n << 3) ^ (n >> 1) & 0x55,
            lambda n: n in (1, 5, -7),
            lambda n: n not in [0, 2],
            lambda n: int(n / 4) + round(n / 2),
            lambda n: all(n != k for k in (1, 2)) + 2 * any([n == 5, n == -5]) + 4 * bool(n),
            lambda n: sum(divmod(n, 7)),
            lambda n: (n, n % 2) in {(1, 1), (2, 1), (4, 0), (3,), 5},
            lambda n: int(64 * 2 ** -(n & 3)),
            lambda n: (n > 0) + (n > 5) - ((n < 0) & (n % 2 == 0)),
        ]
        expected.extend([int(case(n)) for n in NUMBERS] for case in cases)
        with T.Kernel(1, threads=32):
            for i in T.Parallel(32):
                for row, case in enumerate(cases):
                    out[row, i] = case(x[i])

    assert_exact(run_on_numbers(build, device, kernel, 22), expected)


def test_a_value_does_not_see_later_stores(build, device):
    @T.macro
    def overwrite_then_return(place, value):
        place[0] = -1
        return value

    @T.prim_func
    def kernel(x: T.Tensor(32, "int32"), out: T.Tensor((8, 32), "int32")):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            own = T.alloc_local(2, "int32")
            own[0], own[1] = x[t], t
            named, listed = own[0], [own[0] * 2]
            own[0], own[1] = own[1], own[0]
            out[0, t], out[1, t], out[2, t], out[3, t] = named, listed[0], own[0], own[1]
            out[4, t] = own[0] + overwrite_then_return(own, own[0]) + own[0]
            a, b = T.alloc_var("int32", 1), T.alloc_var("int32", init=x[t])
            before = [b]
            for _ in range(3):
                a, b = b, a + b
                out[5, t] = before[0]
            out[6, t] = b
            own[1] = t
            column = out[7:8, own[1]]
            own[1] = 0
            column[0] = 9

    x, t = torch.tensor(NUMBERS), torch.arange(32)
    expected = torch.stack([x, x * 2, t, x, 2 * t - 1, x, 2 + 3 * x, 9 + 0 * x])
    assert_exact(run_on_numbers(build, device, kernel, 8), expected)


def test_branches_and_jumps(build, device):
    def reference(n):
        kind = 0 if n < -5 else 1 if n < 0 else 2 if n == 0 else 3
        steps, value = 0, abs(n) + 1
        while value != 1:
            value, steps = value // 2 if value % 2 == 0 else 3 * value + 1, steps + 1
        return [kind, steps, sum(k for k in range(max(min(n, 10), 0)) if k % 3), 10 if n > 0 else n]

    @T.prim_func
    def kernel(x: T.Tensor(32, "int32"), out: T.Tensor((5, 32), "int32")):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            n = x[t]
            if n < -5:
                out[0, t] = 0
            elif n < 0:
                out[0, t] = 1
            elif not n:
                out[0, t] = 2
            else:
                out[0, t] = 3

            steps, value = T.alloc_var("int32"), T.alloc_var("int32", abs(n) + 1)
            while value != 1:
                value = value // 2 if value % 2 == 0 else 3 * value + 1
                steps += 1
            out[1, t] = steps

            total = T.alloc_var("int32")
            for k in range(10):
                if k >= n:
                    break
                if k % 3 == 0:
                    continue
                total[0] += k
            out[2, t] = total

            shown = n
            if n > 0:
                shown = 10
                out[3, t] = shown
            else:
                out[3, t] = shown

            if t >= 20:
                return
            out[4, t] = t

    out = run_on_numbers(build, device, kernel, 5)
    assert_exact(out[:4].T, [reference(n) for n in NUMBERS])
    assert_exact(out[4, :20], torch.arange(20))
    assert_untouched(out[4, 20:])


def test_only_the_chosen_side_has_its_effects(build, device):
    @T.macro
    def counted(calls: T.Ref, value):
        calls += 1
        return value

    @T.prim_func
    def kernel(x: T.Tensor(32, "int32"), out: T.Tensor((5, 32), "int32")):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            n = x[t]
            calls = T.alloc_var("int32")
            out[0, t] = n > 0 and counted(calls, n % 2 == 0)
            out[1, t] = T.if_then_else(n > 8, counted(calls, n), 0) + (1 if n > -4 else counted(calls, 2))
            out[2, t] = calls
            calls = 0
            while counted(calls, calls) < n:
                pass
            out[3, t] = calls
            tile = T.alloc_shared(4, "int32")
            T.fill(tile, 6)
            out[4, t] = sum([T.if_then_else(k < 4, tile[k], 1) for k in range(6)])

    expected = [
        [n > 0 and n % 2 == 0, n * (n > 8) + 1 + (n <= -4), (n > 0) + (n > 8) + (n <= -4), max(n, 0) + 1, 26]
        for n in NUMBERS
    ]
    assert_exact(run_on_numbers(build, device, kernel, 5).T, expected)


def test_macros(build, device):
    @T.macro
    def doubled(source: T.SharedBuffer((32,), "int32"), target: T.FragmentBuffer((32,), "int32"), gain=2):
        scratch = T.alloc_fragment(32, "int32")
        T.copy(source, scratch)
        for i in T.Parallel(32):
            target[i] = scratch[i] * gain

    @T.macro
    def by_value(n):
        n += 100
        return n, -n

    @T.macro
    def swap(left: T.Ref, right: T.Ref):
        left, right = right, left

    @T.macro
    def factorial(n):
        if n == 0:
            return 1
        return n * factorial(n - 1)

    @T.prim_func
    def kernel(x: T.Tensor(32, "int32"), out: T.Tensor((5, 32), "int32")):
        with T.Kernel(1, threads=32):
            tile, values = T.alloc_shared(32, "int32"), T.alloc_fragment(32, "int32")
            T.copy(x, tile)
            doubled(tile, values)
            out[0] = values
            t = T.get_thread_binding()
            kept = T.alloc_var("int32", t)
            out[1, t], out[2, t] = by_value(kept)
            swap(kept, out[2, t])
            out[3, t] = kept
            counters = [T.alloc_var("int32", start) for start in range(2)]

            @T.macro
            def advance():
                counters[0] += counters[1] * factorial(3)

            for _ in range(t):
                advance()
            out[4, t] = counters[0]

    x, t = torch.tensor(NUMBERS), torch.arange(32)
    assert_exact(run_on_numbers(build, device, kernel, 5), torch.stack([2 * x, t + 100, t, -t - 100, 6 * t]))


def test_negative_indices_and_bounds(build, device):
    @T.prim_func
    def kernel(x: T.Tensor(32, "int32"), out: T.Tensor((6, 32), "int32")):
        with T.Kernel(1, threads=32) as (block,):
            tile = T.alloc_shared(32, "int32")
            T.copy(x[block * 32 - 1], tile)
            for i in T.Parallel(32):
                out[0, i] = x[-1] * 100 + x[-i - 1]
                out[1][i] = x[i - 3] + x[i + 30]
                out[2, i] = x[x[i]]
                out[-3, i] = tile[-32 + i]
            out[4, :] = 7
            T.copy(x[-4:], out[5, :4])
            T.copy(x[:-4], out[5, -28:])

    def at(index):
        return NUMBERS[index] if 0 <= index < 32 else 0

    expected = [
        [1500 + NUMBERS[-i - 1], at(i - 3) + at(i + 30), at(NUMBERS[i]), at(i - 1), 7, NUMBERS[i - 4]]
        for i in range(32)
    ]
    assert_exact(run_on_numbers(build, device, kernel, 6).T, expected)


def test_safe_value(build, device):
    @T.prim_func
    def kernel(x: T.Tensor(32, "int32"), out: T.Tensor((2, 32), "int32")):
        with T.Kernel(1, threads=32):
            T.annotate_safe_value({x: 99})
            tile = T.alloc_shared(32, "int32")
            T.copy(x[8], tile)
            for i in T.Parallel(32):
                out[0, i], out[1, i] = x[i - 2], tile[i]

    assert_exact(run_on_numbers(build, device, kernel, 2), [[99, 99, *NUMBERS[:30]], [*NUMBERS[8:], *[99] * 8]])


def test_a_loop_may_begin_by_giving_a_name_the_value_that_it_had(build, device):
    @T.prim_func
    def kernel(x: T.Tensor(32, "int32"), out: T.Tensor((3, 32), "int32")):
        with T.Kernel(1, threads=32):
            t, gain = T.get_thread_binding(), 2
            out[0, t] = x[t] * gain
            for row in T.serial(1, 3):
                out[row, t] = 0
                for gain in 2, 5:
                    out[row, t] += x[t] * gain * row

    assert_exact(run_on_numbers(build, device, kernel, 3), [[n * each for n in NUMBERS] for each in (2, 7, 14)])


def test_a_sum_of_conditions_in_a_branch_and_in_an_index(build, device):
    @T.prim_func
    def kernel(x: T.Tensor(32, "int32"), out: T.Tensor((2, 32), "int32")):
        with T.Kernel(1, threads=128):
            t, held = T.get_thread_binding(), T.alloc_fragment(32, "int32")
            if (t >= 32) + (t >= 64) == 2:
                for i in T.Parallel(32):
                    out[0, i] = i
            T.copy(x, held)
            for i in T.Parallel(32):
                out[1, i] = held[i + ((i % 2 == 0) - (i % 2 == 1))]

    assert_exact(run_on_numbers(build, device, kernel, 2), [list(range(32)), [NUMBERS[i ^ 1] for i in range(32)]])


def test_a_run_time_value_is_no_key_of_a_dict():
    with pytest.raises(ProgramError, match="cannot be looked up in a dict"):

        @T.prim_func
        def kernel(out: T.Tensor(2, "int32")):
            with T.Kernel(2, threads=1) as block:
                out[block] = {0: 5, 1: 6}.get(block, 9)
