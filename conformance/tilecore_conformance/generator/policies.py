"""Makes the planner take each policy wherever it is allowed, at sizes where it would never pay.

Only estimates of cost are replaced. The conditions under which a policy is right stay as they are.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from unittest import mock

_PLANNER = "tilecore.lowering.planner"
POLICIES = {
    "stream_k": (f"{_PLANNER}.stream_k", {"_LEAST_IDLE_CYCLES": 1, "_HARMLESS_IDLE_SHARE": 0}),
    "multicast": (f"{_PLANNER}.persistence", {"_EASY_BYTES_A_CYCLE": 0, "_ALWAYS_PAIRS": True}),
    "cluster_padding": (f"{_PLANNER}.persistence", {"_LEAST_ODD_EXTENT": 1}),
    "staggered_finish": (f"{_PLANNER}.producer", {"likely_waves": lambda *_: 1}),
    # Stream-K, added stages and overlapped stores are all for a CTA that has its SM to itself.
    "alone": ("tilecore_cuda_sm90.registers", {"_SPARE_BYTES": 1 << 20}),
}
# How `explain()` says that a policy was taken.
_NOTES = {
    "persistent": "the tile scheduler is persistent",
    "multicast": "that multicast",
    "stream_k": "with stream-K",
    "ping_pong": "ping-pong:",
    "next_tile": "runs under the epilogue",
    "trailing_stores": "trail under the next tile's products",
    "staggered_finish": "iterations early",
}


def policies_in(explanation: str) -> set[str]:
    return {name for name, note in _NOTES.items() if note in explanation}


@contextmanager
def forcing(policies: Iterable[str]):
    with ExitStack() as stack:
        stack.enter_context(mock.patch("tilecore.runtime.cache._enabled", False))  # its key knows nothing of these
        for module, values in map(POLICIES.get, policies):
            with suppress(ImportError, AttributeError):  # the plugin may be missing, or the compiler an older one
                stack.enter_context(mock.patch.multiple(import_module(module), **values))
        yield
