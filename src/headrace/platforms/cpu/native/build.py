"""Compiles the C kernels with the system's compiler, once for each source, compiler and CPU."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from headrace.config.cache import cache_folder

SOURCES = Path(__file__).parent
COMPILERS = ("cc", "gcc", "clang")
FLAGS = (
    "-std=gnu11",
    "-O2",
    "-march=native" if platform.machine() == "x86_64" else "-mcpu=native",
    "-ffp-contract=fast",
    # On Zen, GCC would leave a lone row's multiplies and adds unfused, and its bits would differ.
    "--param=avoid-fma-max-bits=0",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-fPIC",
)


class BuildError(Exception):
    """The kernels cannot be had on this machine. The message is one line."""


def build(element: str) -> Path:
    """The shared library for tensors of type `element`, from the kernel cache if it is there."""
    command = [*_compiler(), *FLAGS, f"-DELEMENT_{element}"]
    # The predefined macros name the compiler's version and every CPU feature that it will use.
    key = hashlib.sha256(repr(command).encode() + _run([*command, "-dM", "-E", "-xc", os.devnull]))
    for source in sorted(SOURCES.glob("*.[ch]")):
        key.update(source.read_bytes())
    cache = cache_folder() / "cpu"
    library = cache / f"{element}-{key.hexdigest()[:24]}.so"
    try:
        if not library.exists():
            cache.mkdir(parents=True, exist_ok=True)
            # Builds that race need no lock: each renames a whole, equivalent file into place.
            with tempfile.TemporaryDirectory(dir=cache) as folder:
                draft = Path(folder, library.name)
                parts = {str(Path(folder, f"{c.stem}.o")): str(c) for c in SOURCES.glob("*.c")}
                with ThreadPoolExecutor() as pool:
                    list(pool.map(_run, ([*command, "-c", c, "-o", o] for o, c in parts.items())))
                _run([*command, "-shared", "-o", str(draft), *parts])
                draft.replace(library)
    except OSError as error:
        raise BuildError(f"{error}; set XDG_CACHE_HOME to a folder that can be written") from None
    return library


def _compiler() -> list[str]:
    if chosen := shlex.split(os.environ.get("CC", "")):
        return chosen
    if found := next(filter(None, map(shutil.which, COMPILERS)), None):
        return [found]
    raise BuildError("no C compiler was found; install gcc or clang, or name one in CC")


def _run(command: list[str]) -> bytes:
    try:
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    except OSError as error:
        raise BuildError(f"{command[0]} did not start ({error.strerror}); check CC") from None
    if result.returncode:
        lines = result.stderr.decode(errors="replace").splitlines() or ["no message"]
        cause = next((line for line in lines if "error" in line), lines[0])
        raise BuildError(f"{command[0]} failed ({cause.strip()}); name another compiler in CC")
    return result.stdout
