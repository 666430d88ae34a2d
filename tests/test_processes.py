"""Forks and signals. Each case runs in a forked child, so that a hang ends with the child and not with the suite."""

import multiprocessing
import os
import signal
import threading

import pytest
import torch

import tilecore
import tilecore.language as T
from tilecore.forking import fork_safe
from tilecore.simt.emulator import build

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")


def in_a_child(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(120)
    status = child.exitcode
    child.kill()
    assert status == 0, "the child hangs" if status is None else "the child failed"


def doubler(target):
    @T.prim_func
    def kernel(x: T.Tensor((256,), "int32"), out: T.Tensor((256,), "int32")):
        with T.Kernel(8, threads=32) as block:
            for i in T.Parallel(32):
                out[block * 32 + i] = x[block * 32 + i] * 2

    compiled = tilecore.compile(kernel, out_idx=1, target=target)

    def check():
        assert compiled(torch.arange(256, dtype=torch.int32)).tolist() == list(range(0, 512, 2))

    return check


@pytest.fixture(scope="module")
def spinner():
    """It sets flags[0]. Then it does nothing for ever, counts for ever, or counts until flags[1] is set."""

    @T.prim_func
    def kernel(flags: T.Tensor((3,), "int32"), way: T.int32, blocks: T.int32):
        with T.Kernel(blocks, threads=32) as block:
            if block + T.get_thread_binding() == 0:
                flags[0] = 1
                while way == 1:
                    pass
                for _ in T.serial(T.if_then_else(way == 2, 2**30, 0)):
                    for step in T.serial(2**30):
                        flags[2] = step
                while way == 3 and flags[1] == 0:
                    flags[2] += 1

    compiled = tilecore.compile(kernel, target="sm_80")
    compiled(torch.zeros(3, dtype=torch.int32), 0, 1)
    return compiled


def wait_for_start(flags):
    while not flags[0]:
        os.sched_yield()


def test_a_child_runs_a_cpu_kernel_that_its_parent_ran_in_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    check = doubler("cpu")
    for _ in range(10):
        check()
    in_a_child(check)


def test_a_child_emulates_while_its_parent_does(spinner):
    check, flags = doubler("sm_80"), torch.zeros(3, dtype=torch.int32)
    thread = threading.Thread(target=spinner, args=(flags, 3, 1))
    thread.start()
    try:
        wait_for_start(flags)
        in_a_child(check)
    finally:
        flags[1] = 1
        thread.join()


def test_a_child_emulates_while_its_parent_compiles_for_the_emulator(monkeypatch):
    check, load, parent = doubler("sm_80"), build.load_kernels, os.getpid()
    compiling, forked = threading.Event(), threading.Event()

    def load_slowly(*arguments):
        if os.getpid() == parent:
            compiling.set()
            forked.wait()
        return load(*arguments)

    monkeypatch.setattr(build, "load_kernels", load_slowly)
    thread = threading.Thread(target=check)
    thread.start()
    try:
        assert compiling.wait(120)
        in_a_child(check)
    finally:
        forked.set()
        thread.join()


def test_a_child_compiles_after_its_parent_used_the_gpu():
    """Only a machine with a GPU can fail this."""
    doubler("sm_80")()
    in_a_child(lambda: doubler("sm_90")())


def test_a_child_keeps_the_lock_of_the_thread_that_forked():
    with (lock := fork_safe(threading.RLock())):
        in_a_child(lock.release)


@pytest.mark.parametrize(("way", "blocks"), [(1, 1), (2, 1), (3, 1), (0, 2**31 - 1)])
def test_ctrl_c_stops_an_emulated_kernel_and_the_next_one_runs(spinner, way, blocks):
    def interrupted():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        flags = torch.zeros(3, dtype=torch.int32)
        threading.Thread(target=lambda: (wait_for_start(flags), os.kill(os.getpid(), signal.SIGINT))).start()
        with pytest.raises(KeyboardInterrupt):
            spinner(flags, way, blocks)
        spinner(flags.zero_(), 0, 1)
        assert flags.tolist() == [1, 0, 0]

    in_a_child(interrupted)
