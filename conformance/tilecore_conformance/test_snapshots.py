"""A number that has been read stays that number, wherever it is kept and whatever it is given to."""

import pytest
import torch

import tilecore.language as T
from tilecore.errors import ProgramError

from .harness import assert_exact, guarded, poisoned


def integers(values, device):
    return guarded(torch.tensor(values, dtype=torch.int32), device)


def test_operands_of_atomics_and_copies(build, device):
    @T.prim_func
    def kernel(x: T.Tensor(4, "int32"), out: T.Tensor((7, 4), "int32")):
        with T.Kernel(1, threads=1):
            T.clear(out)
            corner = x[0]
            T.copy(corner, out[0, :])
            named, kept = x[0], {"first": [x[1]]}
            counter = T.alloc_var("int32", 3)
            before = counter
            T.atomic_add(out[1, :], x[0])
            T.clear(x)
            counter += 1
            T.atomic_add(out[2, :], named)
            T.atomic_max(out[3, :], kept["first"][0])
            T.atomic_max(out[4, 1:2], named)
            T.copy(named, out[5, 0])
            T.copy(named, out[5, 1:2])
            T.copy(before, out[6, 0])

    out = poisoned((7, 4), "int32", device)
    build(kernel)(integers([5, 6, 7, 8], device), out)
    assert_exact(out, [[5, 6, 7, 8], [5, 6, 7, 8], [5] * 4, [6] * 4, [0, 5, 0, 0], [5, 5, 0, 0], [3, 0, 0, 0]])


def test_an_outdated_number_is_no_corner():
    with pytest.raises(ProgramError, match=r"test_snapshots.py.*read before x was written"):

        @T.prim_func
        def kernel(x: T.Tensor(4, "int32"), out: T.Tensor(4, "int32")):
            with T.Kernel(1, threads=1):
                first = x[0]
                x[0] = 0
                T.copy(first, out)


def test_variables_in_containers(build, device):
    """The same statements run on a list of variables and on a list of ints."""

    class Pair:
        pass

    def shuffle(new):
        v = [new(n) for n in [0, 1, 2]]
        v[0], v[1] = v[1], v[0]
        v[2], v[0], v[1] = v
        (v[0], v[1]), v[2] = (v[2], v[0]), v[1] * 2
        old, history, flat = list(v), [], []
        history.append(list(v))
        history.insert(0, tuple(v))
        flat.extend(v[:])
        v[0] = v[1] + v[2]
        table = {"a": new(0), "b": new(1)}
        spare = table["a"]
        table["a"] = table["b"]
        table["b"] = spare
        pair = Pair()
        pair.low, pair.high = new(1), new(2)
        pair.low, pair.high = pair.high, pair.low
        late = []
        for position, one in enumerate(v):
            v[position] = one + 100
            late.append(one)
        return [*v, *old, *history[0], *history[1], *flat, *late, table["a"], table["b"], pair.low, pair.high]

    @T.prim_func
    def kernel(x: T.Tensor(3, "int32"), out: T.Tensor(22, "int32")):
        with T.Kernel(1, threads=1):
            for row, value in enumerate(T.macro(shuffle)(lambda n: T.alloc_var("int32", x[n]))):
                out[row] = value

    numbers, out = [7, 3, 11], poisoned(22, "int32", device)
    build(kernel)(integers(numbers, device), out)
    assert_exact(out, shuffle(numbers.__getitem__))


def test_atomics_on_a_tensor_of_one_element(build, device):
    @T.prim_func
    def kernel(x: T.Tensor(64, "int32"), most: T.Tensor(1, "int32"), total: T.Tensor(1, "int32")):
        with T.Kernel(3, threads=64) as block:
            T.atomic_max(most, x[T.get_thread_binding()])
            T.atomic_add(total, x[block] + 10)

    most, total = integers([0], device), integers([0], device)
    build(kernel)(integers(list(range(64)), device), most, total)
    assert_exact(torch.cat([most, total]), [63, 33])


@pytest.mark.parametrize("spelling", ["element", "expression", "variable", "wider"])
def test_a_tile_atomic_refuses_a_number_for_each_thread(build, spelling):
    @T.prim_func
    def kernel(x: T.Tensor(64, "int32"), total: T.Tensor(4 if spelling == "wider" else 1, "int32")):
        with T.Kernel(1, threads=64):
            t = T.get_thread_binding()
            if spelling == "element":
                T.atomic_add(total, x[t])
            elif spelling == "variable":
                mine = T.alloc_var("int32", x[t])
                T.atomic_add(total[0:1], mine)
            else:
                T.atomic_add(total, x[t] * 2)

    with pytest.raises(ProgramError, match=r"test_snapshots.py.*`total\[0\]`"):
        build(kernel)


def test_a_copy_of_a_variable_is_its_own_however_it_was_stored(build, device):
    class State:
        def __init__(self):
            self.most = T.alloc_var("int32", init=1)

        def read(self):
            return self.most

    @T.prim_func
    def kernel(out: T.Tensor(7, "int32")):
        with T.Kernel(1, threads=1):
            appended, slots, state = [], [None], State()
            appended.append(T.alloc_var("int32", init=1))
            slots[0] = T.alloc_var("int32", init=1)
            grid = [[T.alloc_var("int32", init=1)]]
            listed, sliced, got = list(appended), slots[:], state.read()
            (unpacked,) = appended
            rows = [list(row) for row in grid]
            state.saved = list(slots)
            appended[0] = slots[0] = state.most = grid[0][0] = 9
            out[0], out[1], out[2], out[3], out[4] = listed[0], sliced[0], got, unpacked, rows[0][0]
            out[5], out[6] = state.saved[0], appended[0] + slots[0] + state.most + grid[0][0]

    out = poisoned(7, "int32", device)
    build(kernel)(out)
    assert_exact(out, [1] * 6 + [36])


def test_a_cast_or_a_product_that_changes_nothing_is_still_a_number(build, device):
    @T.prim_func
    def kernel(x: T.Tensor(4, "int32"), out: T.Tensor(4, "int32")):
        with T.Kernel(1, threads=32):
            T.atomic_add(out, T.cast(x[0], "int32"))
            T.atomic_add(out, x[0] * 1)

    out = guarded(torch.zeros(4, dtype=torch.int32), device)
    build(kernel)(guarded(torch.arange(1, 5, dtype=torch.int32), device), out)
    assert_exact(out, [2] * 4)
