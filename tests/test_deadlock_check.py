"""The planner's proof about a loop agrees with running the loop's steps one by one."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from tilecore import ir
from tilecore.lowering.planner.deadlock import Order, Step, why_stuck

TRIPS = 16


def ring(name, depth):
    return (ir.Buffer(name, (depth, 64), ir.dtype("float16"), "shared"),)


def runs_to_the_end(order):
    """Each actor has a list of (step, iteration), and takes the next one whenever it may."""
    trips = range(TRIPS + max(step.lag for step in order.steps))
    own = [(step, t - step.lag) for t in trips for step in order.steps if 0 <= t - step.lag < TRIPS]
    todo = {group: list(own) for group in range(order.groups)}
    todo["producer"] = [(step, n) for n in range(TRIPS) for step in order.fills]
    done, groups = Counter(), range(order.groups)

    def may_take(actor, step, n):
        if actor == "producer":
            return all(done[group, "release", step.tiles] > n - step.tiles[0].shape[0] for group in groups)
        if step.kind == "acquire":
            return done["producer", "acquire", step.tiles] > n
        if step.kind == "barrier":
            return all(done[g, "barrier", ()] > n or todo[g][:1] == [(step, n)] for g in groups)
        waits = [(giver, n - behind) for giver, taker, behind in order.signals if (taker, step.kind) == (actor, "wait")]
        return all(done[giver, "signal", ()] > min(trip, TRIPS - 1) for giver, trip in waits)

    while ready := [actor for actor, steps in todo.items() if steps and may_take(actor, *steps[0])]:
        step, _ = todo[ready[0]].pop(0)
        done[ready[0], step.kind, step.tiles] += 1
    return not any(todo.values())


def random_order(seed):
    rng = random.Random(seed)
    rings = [ring(name, rng.randint(1, 3)) for name in "kvw"[: rng.randint(1, 3)]]
    steps = []
    for tiles in rings:
        lag, held = rng.randint(0, 1), rng.randint(0, 2)
        acquire = rng.randint(0, len(steps))
        steps.insert(acquire, Step("acquire", tiles, lag=lag))
        steps.insert(rng.randint(0 if held else acquire + 1, len(steps)), Step("release", tiles, lag=lag + held))
    order = Order(tuple(Step("acquire", tiles) for tiles in rings), tuple(steps))
    if signals := rng.choice([(), ((0, 1, 0), (1, 0, 1)), ((0, 1, -rng.randint(0, 2)),)]):
        order = replace(order, groups=2, signals=signals)
        for kind in ("wait", "signal", "barrier")[: rng.randint(2, 3)]:
            order = order.with_step(rng.randint(0, len(order.steps)), Step(kind))
    return order


def test_the_proof_holds_exactly_when_the_steps_can_be_run():
    verdicts = Counter()
    for seed in range(600):
        order = random_order(seed)
        verdicts[is_free := why_stuck(order) is None] += 1
        assert is_free == runs_to_the_end(order), f"{order} with {order.signals}"
    assert min(verdicts[True], verdicts[False]) > 100


@pytest.mark.parametrize(("depth", "is_stuck"), [(1, True), (2, False)])
def test_a_report_says_who_waits_for_what(depth, is_stuck):
    k, v = ring("k", depth), ring("v", depth)
    steps = Step("acquire", k), Step("release", v, lag=2), Step("acquire", v, lag=1), Step("release", k)
    why = why_stuck(Order((Step("acquire", k), Step("acquire", v)), steps))
    expected = "it could deadlock: the consumers wait for k, while the producer waits for a free slot of v"
    assert (why and why.reason) == (expected if is_stuck else None)
