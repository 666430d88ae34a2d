"""Compiled kernels, tuning results and the output of back ends' tools, kept on disk.

An entry is one file: a SHA-256 of its key and the rest, a line of JSON with the name and size of each part, and the
parts. It is written under another name and then renamed, so a reader sees all of it or nothing.
"""

from __future__ import annotations

import hashlib
import io
import json
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from ..errors import TilecoreWarning

MOST_BYTES = 512 << 20

_enabled = True
_warned_about: set[Path] = set()


def disable_cache() -> None:
    """Neither read nor write the disk cache from now on."""
    global _enabled
    _enabled = False


def enable_cache() -> None:
    """Use the disk cache again. It is on at the start."""
    global _enabled
    _enabled = True


def clear_cache() -> None:
    """Delete every entry."""
    for file in private_folder("entries").glob("*.entry"):
        file.unlink(missing_ok=True)


def is_enabled() -> bool:
    return _enabled


is_cache_enabled = is_enabled


def cache_directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tilecore")
    return Path(os.path.expanduser(os.environ.get("TILECORE_CACHE_DIR") or default))


def key_of(*facts: Any) -> str:
    """The cache key for `facts`, which must be serialisable as JSON."""
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def code_digest(modules: Iterable[str]) -> list[str]:
    """Changes whenever a file changes in one of the top-level packages to which these modules belong."""
    return [_package_digest(package) for package in sorted({module.partition(".")[0] for module in modules})]


@cache
def _package_digest(package: str) -> str:
    module = sys.modules[package]
    files = [
        Path(folder, name)
        for root in getattr(module, "__path__", ())
        for folder, _, names in os.walk(root)
        if not folder.endswith("__pycache__")
        for name in names
    ]
    digest = hashlib.sha256(package.encode())
    for file in sorted(files) or [Path(module.__file__ or "")]:
        with suppress(OSError):
            digest.update(b"\0%b\0%b" % (os.fsencode(file.name), file.read_bytes()))
    return digest.hexdigest()


def private_folder(name: str) -> Path:
    """Create and return a cache subfolder. Cached code gets executed, so raise if other users can write to it."""
    cache_directory().mkdir(0o700, parents=True, exist_ok=True)
    folder = cache_directory() / name
    folder.mkdir(0o700, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise PermissionError(f"other users can write to {folder}")
    return folder


def _warn_once(folder: Path, message: str) -> None:
    if folder not in _warned_about:
        _warned_about.add(folder)
        warnings.warn(message, TilecoreWarning, stacklevel=1)


def load(key: str) -> dict[str, bytes] | None:
    """The entry's parts, or None if it is absent or damaged."""
    with suppress(OSError):
        if (parts := _read(file := private_folder("entries") / f"{key}.entry")) is not None:
            with suppress(OSError):
                os.utime(file)  # the entries used longest ago are the first to go
            return parts
    named = os.environ.get("TILECORE_READ_ONLY_CACHE_DIR")
    return _load_read_only(Path(os.path.expanduser(named), "entries"), key) if named else None


def _load_read_only(folder: Path, key: str) -> dict[str, bytes] | None:
    """Load an entry from a prebuilt read-only cache. By naming that cache, the user has chosen to trust its owner."""
    try:
        if folder.stat().st_mode & 0o002 and not os.statvfs(folder).f_flag & os.ST_RDONLY:
            raise PermissionError(f"anyone can write to {folder}")
        with suppress(FileNotFoundError):
            return _read(folder / f"{key}.entry")
    except OSError as failure:
        _warn_once(folder, f"the read-only cache is not being used: {failure}")
    return None


def _read(file: Path) -> dict[str, bytes] | None:
    data = file.read_bytes()
    if data[:32] != hashlib.sha256(file.stem.encode() + data[32:]).digest():
        return None
    body = io.BytesIO(data[32:])
    return {name: body.read(size) for name, size in json.loads(body.readline()).items()}


def store(key: str, parts: Mapping[str, bytes]) -> None:
    """Write an entry atomically. If the disk is full or read-only, warn once and go on."""
    body = b"".join((json.dumps({name: len(part) for name, part in parts.items()}).encode(), b"\n", *parts.values()))
    checksum = hashlib.sha256(key.encode() + body).digest()
    try:
        folder = private_folder("entries")
        handle, partial = tempfile.mkstemp(".partial", dir=folder)
        try:
            with open(handle, "wb") as file:
                file.write(checksum + body)
            os.replace(partial, folder / f"{key}.entry")
        finally:
            Path(partial).unlink(missing_ok=True)
        # Listing a full folder takes longer than a compile, so trim at random: about once per MOST_BYTES / 256 written.
        if checksum[0] + checksum[1] * 256 < 65536 * 256 * len(body) / MOST_BYTES:
            _trim(folder)
    except OSError as failure:
        advice = "TILECORE_CACHE_DIR can name another folder, and TILECORE_READ_ONLY_CACHE_DIR one that is only read"
        _warn_once(cache_directory(), f"nothing is being cached on disk: {failure}; {advice}")


def cached(facts: Any, make: Callable[[], bytes]) -> bytes:
    """Return `make()`, cached on disk. `facts` is the key: all that the result depends on, as JSON values.

    It is for the output of a back end's tools. `disable_cache` is about kernels, and does not turn this off.
    """
    key = key_of("tool", facts)
    if (parts := load(key)) is None:
        store(key, parts := {"output": make()})
    return parts["output"]


def _trim(folder: Path) -> None:
    files = []
    for file in os.scandir(folder):
        with suppress(FileNotFoundError):  # another process is trimming too
            if file.name.endswith((".entry", ".partial")):
                files.append((file.stat().st_mtime_ns, file.stat().st_size, file.path))
    total = 0
    for _, size, path in sorted(files, reverse=True):
        if (total := total + size) > MOST_BYTES:
            Path(path).unlink(missing_ok=True)
