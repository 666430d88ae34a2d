"""What `ir.Facts` proves of indices. A false proof drops a bounds check, so each is held against enumeration."""

import random
import weakref

import numpy as np
import pytest

from tilecore import ir


def test_a_flat_index_is_within_its_plane():
    facts, (i, q) = ir.Facts(), map(ir.var, "iq")
    facts.bind_range(i, 1 << 20)
    facts.bind_range(q, 9)
    y, x = i // 60 % 60 + 1 - q // 3, i % 60 + 1 - q % 3
    index = facts.simplify(y * 60 + x)
    assert not facts.proves_below(-1, index)
    with facts.assuming(facts.simplify(ir.all_of([y >= 0, y < 60, x >= 0, x < 60]))):
        assert facts.proves_below(-1, index)
        assert facts.proves_below(index, 3600)
        assert not facts.proves_below(index, 3599)
    assert not facts.proves_below(index, 3600)


def test_a_dynamic_range_says_nothing_outside_its_loop():
    facts, (n, k) = ir.Facts(), map(ir.var, "nk")
    facts.bind_range(n, 1 << 20)
    facts.bind_range(k, n // 128)
    assert facts.proves_below(k * 128 + 127, n)
    assert not facts.proves_below(k * 128 + 128, n)
    with facts.assuming(n < 1000):
        assert not facts.proves_below(0, n)


def random_index(rng, variables, depth):
    if depth == 0:
        return rng.choice(variables)
    left, right = (random_index(rng, variables, rng.randrange(depth)) for _ in range(2))
    op = rng.choice(["add", "sub", "mul", "min", "max", "floordiv", "floormod", "add", "sub"])
    takes_constant = op.startswith("floor") or rng.random() < (0.8 if op == "mul" else 0.3)
    return ir.make(op, left, rng.choice([-3, 2, 3, 4, 6]) if takes_constant else right)


def random_condition(rng, variables):
    op, sides = rng.choice(["lt", "le", "gt", "ge", "eq", "ne"]), [random_index(rng, variables, n) for n in (2, 1)]
    condition = ir.make(op, *sides)
    if rng.random() < 0.2:
        condition = ir.make(rng.choice(["and", "or"]), condition, random_condition(rng, variables))
    return ir.make("not", condition) if rng.random() < 0.3 else condition


@pytest.mark.parametrize("seed", range(4))
def test_no_bound_is_proved_that_some_value_reaches(seed):
    rng, beyond_ranges = random.Random(seed), 0
    for _ in range(300):
        facts, variables = ir.Facts(), [*map(ir.var, "nij")]
        n, i, j = variables
        values = dict(zip(variables, np.mgrid[0:20, 0:12, -6:7], strict=True))
        extent = n // rng.choice([2, 3]) + rng.choice([0, 1])
        facts.bind_range(n, 20)
        facts.bind_range(i, extent)
        facts.bind_range(j, 13, start=-6)
        condition = ir.all_of([random_condition(rng, variables) for _ in range(rng.randrange(1, 4))])
        index = random_index(rng, variables, 3)
        reached = ir.evaluate(index, values)[ir.evaluate(ir.make("and", i < extent, condition), values)]
        if reached.size:
            low, high = int(reached.min()), int(reached.max())
            with facts.assuming(condition):
                assert not facts.proves_below(index, high)
                assert not facts.proves_below(low, index)
                beyond_ranges += facts.proves_below(index, high + 1) and not facts.proves(index <= high)
    assert beyond_ranges > 10


def test_facts_with_a_lasting_assumption_are_freed():
    facts = ir.Facts()
    facts.assume(ir.var("n") % 8 < 1)
    reference = weakref.ref(facts)
    del facts
    assert reference() is None
