"""A staggered finish is planned for one tile to a block. A smaller GPU gives each block several."""

import pytest

import tilecore
from tilecore_conformance.kernels import check_layer, layer
from tilecore_cuda_sm90.persistent import TileWalk


@pytest.mark.parametrize("K", [256, 264, 576])  # the shortest loop that is staggered; in clusters; a longer one
def test_a_block_may_finish_many_tiles_so(monkeypatch, K):
    monkeypatch.setattr(TileWalk, "likely_waves", 1)
    monkeypatch.setattr("tilecore.runtime.cache._enabled", False)  # its key does not know of that change
    sizes = 512, 512, K, (128, 256, 64)
    kernel = tilecore.compile(layer(*sizes), target="sm_90", pass_configs={"tilecore.persistent_blocks": 2})
    check_layer(kernel, kernel.device, *sizes)
    assert "3 passes early" in kernel.explain()
