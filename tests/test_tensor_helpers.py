"""TileLang's helpers for torch's tensors."""

import pytest
import torch

from tilecore.errors import ArgumentError
from tilecore.utils.tensor import fp8_remove_negative_zeros_


@pytest.mark.parametrize(
    ("dtype", "left"),
    [(torch.float8_e4m3fn, 0), (torch.float8_e4m3fnuz, 0), (torch.uint8, 0), (torch.float8_e8m0fnu, 0x80)],
)
def test_only_the_code_of_a_negative_zero_is_cleared(dtype, left):
    codes = torch.tensor([0x80, 0x81, 0x38], dtype=torch.uint8)
    fp8_remove_negative_zeros_(codes.view(dtype))
    assert codes.tolist() == [left, 0x81, 0x38]


def test_a_wider_dtype_is_refused():
    with pytest.raises(ArgumentError, match="bfloat16"):
        fp8_remove_negative_zeros_(torch.ones(2, dtype=torch.bfloat16))
