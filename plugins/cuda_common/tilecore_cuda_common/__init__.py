"""What the CUDA plugins share: their dialect of the SIMT kit, NVRTC and the launcher."""

from tilecore.simt import DeviceFunction

from .user_cuda.flags import forced_includes

__all__ = ["DeviceFunction", "forced_includes"]
