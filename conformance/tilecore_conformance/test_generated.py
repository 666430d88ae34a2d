"""Random programs give exactly the values of their references, and the emulator finds no race in them.

`--programs N` sets how many run on each target, and `--first-batch` and `--first-seed` pick other ones.
"""

import contextlib

from hypothesis import HealthCheck, Phase, given, seed, settings

from .generator import policies_in, programs, script


class Enough(BaseException):
    """Stops Hypothesis, which would count the programs that it repeats."""


def test_random_programs(build, device, batch, request):
    number, count = batch
    passed, failed = {}, set()
    phases = [Phase.generate, *[Phase.shrink] * request.config.getoption("--shrink", False)]

    @seed(number)
    @settings(max_examples=100 * count, deadline=None, database=None, phases=phases, suppress_health_check=HealthCheck)
    @given(programs())
    def check(case):
        # Hypothesis follows a new program with several near twins, and starts every batch with the simplest.
        outline = case.tensors[:1], case.kernel.partition("T.Kernel")[2].partition("\n")[0]
        if not failed and (outline in passed or not case.kinds):
            return
        failed.add(outline)
        case.check(build(case.trace()), device)
        failed.remove(outline)
        passed[outline] = case
        if len(passed) >= count and not failed:
            raise Enough

    with contextlib.suppress(Enough):
        check()
    assert len(passed) == count
    request.node.user_properties.append(("generated", [sorted(case.kinds) for case in passed.values()]))


def test_interpreted_programs(build, device, script_seed, request):
    program = script(script_seed)
    try:
        kernel = program.check(build, device)
    except Exception as failure:
        print(program.shrunk(build, type(failure)) if request.config.getoption("--shrink", False) else program)
        raise
    request.node.user_properties.append(("generated", [sorted(program.kinds | policies_in(kernel.explain()))]))
