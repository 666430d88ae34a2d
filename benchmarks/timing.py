"""Timing several kernels side by side, and checking what they computed."""

import statistics

import torch
import torch.nn.functional as F


def interleaved_ms(*calls, rounds=7, launches=10, head_start=0):
    """The median time of each call with a cold L2. They take turns, so that a drifting clock hits all alike.

    The GPU idles for `head_start` cycles before each turn, in which a busy host gets ahead with its launches.
    """
    flush = torch.zeros(64 << 20, device="cuda")
    samples = [[] for _ in calls]
    for _ in range(rounds):
        for call, kept in zip(calls, samples, strict=True):
            if head_start:
                torch.cuda._sleep(head_start)
            call()
            for _ in range(launches):
                start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                flush.sum()  # by reading, which leaves no dirty lines to write back
                start.record()
                call()
                end.record()
                kept.append((start, end))
        torch.cuda.synchronize()
    return [statistics.median(start.elapsed_time(end) for start, end in kept) for kept in samples]


def back_to_back_ms(*calls, rounds=7, launches=20):
    """The median time of a call in a train of like calls, each of which finds the caches as the last left them."""
    samples = [[] for _ in calls]
    for _ in range(rounds):
        for call, kept in zip(calls, samples, strict=True):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda._sleep(2_000_000)  # about 1 ms, in which the host gets ahead with its launches
            call()
            start.record()
            for _ in range(launches):
                call()
            end.record()
            kept.append((start, end))
        torch.cuda.synchronize()
    return [statistics.median(start.elapsed_time(end) for start, end in kept) / launches for kept in samples]


def check(got, expected):
    """Each 64x64 block is judged on its own: one stale tile would vanish in the norm of the whole."""

    def energy(tensor):
        return F.avg_pool2d(tensor.reshape(1, -1, tensor.shape[-1]).square(), 64, ceil_mode=True)

    error = (energy(got.float() - expected.float()) / energy(expected.float())).max().sqrt().item()
    assert error < 2e-2, f"wrong result: the relative error is {error:.3g} in the worst block"
