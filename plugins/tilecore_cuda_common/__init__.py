"""What the CUDA plugins share: the printer, NVRTC, the launcher and the emulator."""

from .device_function import DeviceFunction

__all__ = ["DeviceFunction"]
