"""Where the package's files are, and loading its libnccl in place of NVIDIA's."""

import ctypes
import os
from pathlib import Path

_SONAME = "libnccl.so.2"


def prefix() -> Path:
    """The folder that holds the package's `bin`, `include` and `lib`."""
    return Path(__file__).resolve().parent


def library_path() -> Path:
    """The package's `libnccl.so.2`."""
    return prefix() / "lib" / _SONAME


def preload() -> Path:
    """Loads Ferrule's libnccl, so that whatever asks for NCCL afterwards gets it, and says where.

    Call it before `import torch`, or the like. It does nothing if Ferrule's is loaded already, and
    raises `RuntimeError` if another is, since a loaded library cannot be replaced.
    """
    try:
        library = ctypes.CDLL(_SONAME, os.RTLD_NOLOAD)
    except OSError:
        library = ctypes.CDLL(str(library_path()))
    path = _file_of(library)
    if not hasattr(library, "ferruleGetVersionString"):
        raise RuntimeError(
            f"NVIDIA's NCCL is already loaded, from {path}. Call ferrule.preload() before importing"
            " torch or whatever else loads it, or start the program with `ferrule run -- ...`."
        )
    # torch opens NVIDIA's by its path regardless, and then binds to whichever became global first.
    ctypes.CDLL(_SONAME, os.RTLD_NOLOAD | os.RTLD_GLOBAL)
    return path


class _AddressInfo(ctypes.Structure):
    """`Dl_info`."""

    _fields_ = (("file", ctypes.c_char_p), ("rest", ctypes.c_void_p * 3))


def _file_of(library: ctypes.CDLL) -> Path:
    info = _AddressInfo()
    ctypes.CDLL("libdl.so.2").dladdr(library.ncclGetVersion, ctypes.byref(info))
    return Path(os.fsdecode(info.file)).resolve()
