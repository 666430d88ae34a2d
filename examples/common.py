"""What the examples share: where to run, at which size, and the comparison with torch."""

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # kernels on CPU tensors run in the emulator


def pick(device, realistic, small):
    """The realistic sizes on a GPU. In the emulator, small ones that the tiles do not divide."""
    torch.manual_seed(0)
    return small if torch.device(device).type == "cpu" else realistic


def check(name, got, want, tolerance=1e-2):
    """Every element must be within `tolerance` of torch's, relative to its own size plus the typical size."""
    where = "the emulator" if got.device.type == "cpu" else torch.cuda.get_device_name(got.device)
    got, want = got.float(), want.float()
    typical = want.square().mean().sqrt().item()
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance * typical, msg=lambda text: f"{name}: {text}")
    print(f"{name} {tuple(got.shape)} matches torch on {where}")
