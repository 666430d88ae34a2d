"""A staggered finish is planned for one tile to a CTA. A smaller GPU gives each CTA several."""

import pytest

import tilecore
from tilecore_conformance.kernels import check_layer, layer


@pytest.mark.parametrize("K", [256, 264, 576])  # the shortest loop that is staggered; in clusters; a longer one
def test_a_cta_may_finish_many_tiles_so(monkeypatch, K):
    monkeypatch.setattr("tilecore.lowering.planner.producer.likely_waves", lambda *_: 1)
    monkeypatch.setattr("tilecore.runtime.cache._enabled", False)  # its key does not know of that change
    sizes = 512, 512, K, (128, 256, 64)
    kernel = tilecore.compile(layer(*sizes), target="sm_90", pass_configs={"tilecore.persistent_blocks": 2})
    check_layer(kernel, kernel.device, *sizes)
    assert "3 iterations early" in kernel.explain()
