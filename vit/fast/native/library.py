"""Build the C++ routines for this CPU, once, and load them.

The source includes nothing of torch or Python, so it builds in seconds, and one build serves every
version of both.
"""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from platformdirs.unix import Unix

from storage.atomic import atomic_path
from vit.fast import hardware

SOURCES = Path(__file__).parent
FLAGS = ["-std=c++17", "-O2", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp"]
INSTRUCTIONS = {"AVX2": ["-mavx2", "-mfma"], "AVX512": ["-mavx512f", "-mavx512vl", "-mfma"]}
BF16_FLAGS = ["-mavx512bw", "-mavx512bf16", "-DBF16=1"]
BUILD_SECONDS = 300
CHECKSUM_BYTES = 32


class Unavailable(Exception):
    """This machine lacks what the routines need."""


class BuildError(Unavailable):
    """It seemed to have that, and yet the build failed."""


def compiler() -> list[str] | None:
    command = shlex.split(os.environ.get("CXX") or "g++")
    return command if command and shutil.which(command[0]) else None


def instructions() -> list[str] | None:
    """The flags for the vectors that torch itself uses, so that ATEN_CPU_CAPABILITY rules both."""
    return INSTRUCTIONS.get(torch.backends.cpu.get_cpu_capability())


def multiple_for(bf16: bool) -> int:
    """What must divide the sides of a matrix of weights, and the size of a head."""
    return 32 if bf16 else 8


@cache
def lanes_for(*sizes: int) -> int:
    """The floats in a vector: 16 with AVX-512 if that divides every size, and else 8."""
    wide = instructions() == INSTRUCTIONS["AVX512"]
    return 16 if wide and not any(size % 16 for size in sizes) else 8


@cache
def load(lanes: int, bf16: bool = False) -> ctypes.CDLL:
    """With `bf16`, the products are in bf16, and there is no backward pass."""
    if (vector_flags := instructions()) is None:
        raise Unavailable("needs an x86 CPU with AVX2")
    if bf16 and not (lanes == 16 and hardware.has_native_bf16(torch.device("cpu"))):
        raise Unavailable("needs a CPU with AVX-512 bf16, or else fp32")
    flags = [*FLAGS, *vector_flags, *(BF16_FLAGS * bf16), f"-DLANES={lanes}", "-shared", "-fPIC"]
    kept = _cache_folder() / f"block-{_digest(flags)}.so"
    with suppress(OSError):
        if _is_whole(kept.read_bytes()):
            return _opened(kept)
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder) / kept.name
        _build(flags, built)
        try:
            return _opened(kept if _keep(built, kept) else built)
        except OSError as error:
            raise BuildError(f"was built, but does not load: {error}") from error


def _is_whole(content: bytes) -> bool:
    """A build ends with its checksum, since loading a truncated one would kill the process."""
    return hashlib.sha256(content[:-CHECKSUM_BYTES]).digest() == content[-CHECKSUM_BYTES:]


def _opened(file: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(file))
    library.saved_floats.restype = ctypes.c_long
    return library


def _build(flags: list[str], target: Path) -> None:
    if (command := compiler()) is None:
        raise Unavailable("needs g++, or a C++17 compiler with OpenMP named in CXX")
    arguments = [*command, *flags, *map(str, sorted(SOURCES.glob("*.cpp"))), "-o", str(target)]
    try:
        result = subprocess.run(arguments, capture_output=True, text=True, timeout=BUILD_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BuildError(f"could not be built by {command[0]}: {error}") from error
    if result.returncode:
        raise BuildError(f"could not be built by {command[0]}: {result.stderr.strip()[-500:]}")


def _keep(built: Path, kept: Path) -> bool:
    """Store a build in one step, since other processes may be doing the same."""
    try:
        content = built.read_bytes()
        with atomic_path(kept) as temporary:
            temporary.write_bytes(content + hashlib.sha256(content).digest())
    except OSError:
        return False
    return True


def _cache_folder() -> Path:
    # It is Unix's place on every system, as for the cache of images.
    chosen = os.environ.get("PATCHMERGER_CACHE") or Unix("patchmerger").user_cache_dir
    return Path(chosen).expanduser().absolute() / "native"


def _digest(flags: list[str]) -> str:
    digest = hashlib.sha256(repr((flags, platform.libc_ver())).encode())
    for source in sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cpp")]):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]
