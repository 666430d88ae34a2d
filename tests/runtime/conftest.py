import mock_gpu
import pytest


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TILECORE_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "cache"))
    monkeypatch.delenv("TILECORE_TARGET", raising=False)


@pytest.fixture(scope="session")
def mock_library(tmp_path_factory):
    return mock_gpu.build_library(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def gpu(mock_library, monkeypatch):
    return mock_gpu.MockGpu(mock_library, monkeypatch)
