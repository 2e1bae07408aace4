"""Build and register the device "mock" of mock_device.cpp."""

import ctypes
import hashlib
import os
import shutil
import subprocess
from functools import cache
from pathlib import Path

import torch
from filelock import FileLock
from torch.utils import backend_registration

SOURCE = Path(__file__).with_suffix(".cpp")
BUILDS = Path(__file__).parents[2] / "build"
COMPILER = shutil.which(os.environ.get("CXX", "c++"))


class _Module(backend_registration._DummyBackendModule):
    """What ``torch.cuda`` is for CUDA. The device draws from the CPU's random state."""

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.empty(0, dtype=torch.uint8)

    def set_rng_state(self, state, device=None):
        pass


@cache
def _library():
    home = Path(torch.__file__).parent
    key = hashlib.sha256(SOURCE.read_bytes() + f"{home}{torch.__version__}".encode()).hexdigest()
    built = BUILDS / f"mock-device-{key[:12]}.so"
    BUILDS.mkdir(exist_ok=True)
    with FileLock(built.with_suffix(".lock")):
        if not built.exists():
            scratch, libraries = built.with_suffix(".partial"), home / "lib"
            command = [COMPILER, "-std=c++20", "-O1", "-shared", "-fPIC", SOURCE, "-o", scratch]
            command += ["-isystem", home / "include", f"-L{libraries}", f"-Wl,-rpath,{libraries}"]
            subprocess.run([*command, "-ltorch_cpu", "-lc10"], check=True)
            scratch.replace(built)
    return ctypes.CDLL(built)


def register():
    """Make "mock" this process's accelerator, for good. Call it before any backward pass."""
    backend_registration._setup_privateuseone_for_python_backend("mock", _Module())
    _library()
    return torch.device("mock", 0)


def variable(name):
    """Return one of the C++ file's counters or limits, whose ``value`` can be read and set."""
    return ctypes.c_int64.in_dll(_library(), name)
