"""The behaviour that every target owes, one file an area. `python -m tilecore conformance` runs it.

A test takes the fixtures `target`, `device` and `build` (see conftest.py), and gets its tensors and comparisons from
harness.py:

    def test_copy(build, device):
        x = guarded(torch.randn(5, 33), device)
        out = poisoned((5, 33), "float32", device)
        build(copy_program)(x, out)
        assert_exact(out, x)
"""
