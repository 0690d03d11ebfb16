"""Compiles the kernels on first use, and keeps the result for as long as it fits the source, MLX and the CPU."""

import hashlib
import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from types import ModuleType

import mlx.core as mx
import platformdirs

SOURCES = Path(__file__).parent / "src"
# The older instruction sets can be chosen to test their code on a newer CPU.
INSTRUCTIONS = ("native", "avx2", "portable")
# If the compiler fused a multiply and an add in one place but not in another, a row's result would depend on its pass.
# The layout of MLX's classes depends on NDEBUG.
FLAGS = ["-std=c++20", "-ffp-contract=off", "-DNDEBUG", "-pthread"]
_CPUINFO = Path("/proc/cpuinfo")
_MODULE, _BINDING = "edge_kernels", "module.cpp"
_GET_A_COMPILER = "Install g++ 11 or later (`apt install g++`, `dnf install gcc-c++`), or name a compiler in CXX."
MATCH_VERSIONS = "Upgrade minicpm-edge, or run `pip install 'mlx[cpu]==0.32.5' 'nanobind==3.1.*'`."


class BuildError(Exception):
    """Its message gives the cause, and then what to do."""


def cache_folder() -> Path:
    return platformdirs.user_cache_path("minicpm-edge") / "kernels"


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def architecture_flag(instructions: str, machine: str = platform.machine(), cpuinfo: Path = _CPUINFO) -> str:
    if machine != "aarch64":
        return {"native": "-march=native", "avx2": "-march=haswell", "portable": "-march=x86-64"}[instructions]
    # For a core that g++ does not know, such as a Mac's in a virtual machine, -mcpu=native leaves out dot products.
    has_dot_products = instructions == "native" and "asimddp" in cpuinfo.read_text().split()
    return "-march=armv8.2-a+dotprod" if has_dot_products else "-march=armv8-a"


def _nanobind() -> Path:
    spec = importlib.util.find_spec("nanobind")
    if not (spec and spec.origin and (SOURCES / _BINDING).is_file()):
        raise BuildError(
            "their source or nanobind is missing. Install minicpm-edge again, or bundle both with the app."
        )
    return Path(spec.origin).parent


def _key(instructions: str) -> str:
    mlx, cpu = Path(mx.__file__), _CPUINFO.read_text()
    facts = [
        [getattr(mx, "__version__", ""), mlx.name, mlx.stat().st_size, (mlx.parent / "lib/libmlx.so").stat().st_size],
        re.findall(r"^(?:model name|flags|Features|CPU part)\s*:.*", cpu.partition("\n\n")[0], re.MULTILINE),
        [platform.libc_ver(), compiler(), instructions],
    ]
    files = [*sorted(SOURCES.iterdir()), _nanobind() / "include/nanobind/nanobind.h"]
    text = repr([facts, FLAGS, [file.read_bytes() for file in files]])
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def core_source() -> str:
    """All sources but the binding, as one translation unit.

    Compiled one by one, they would spend most of the time on the same headers.
    """
    return "".join(f'#include "{file.name}"\n' for file in sorted(SOURCES.glob("*.cpp")) if file.name != _BINDING)


def binding_flags() -> list[str]:
    nanobind, python = _nanobind(), Path(sysconfig.get_path("include"))
    if not (python / "Python.h").is_file():
        raise BuildError("Python's headers are missing. Install them (`apt install python3-dev`).")
    folders = (Path(mx.__file__).parent / "include", nanobind / "include", nanobind / "ext/robin_map/include", python)
    return ["-DNB_DOMAIN=mlx", "-fno-strict-aliasing", *(f"-isystem{folder}" for folder in folders)]


def _run(folder: Path, *commands: list[str]) -> None:
    with ExitStack() as stack:
        running = []
        for command in commands:
            process = subprocess.Popen(
                [*compiler(), *command], cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
            )
            running.append(stack.enter_context(process))
            stack.callback(process.kill)
        for process in running:
            output = process.communicate()[0].decode(errors="replace")
            if process.returncode:
                cause = next((line for line in output.splitlines() if "error" in line), output.strip())
                raise BuildError(f"the compiler failed ({cause[-200:]}). {_GET_A_COMPILER} Or: {MATCH_VERSIONS}")


def _compile(folder: Path, instructions: str) -> Path:
    shared, binding = [*FLAGS, architecture_flag(instructions), "-fPIC", "-fvisibility=hidden", "-c"], binding_flags()
    (folder / "core.cpp").write_text(core_source())
    _run(
        folder,
        [*shared, "-O3", f"-I{SOURCES}", "core.cpp"],
        [*shared, "-Og", *binding, str(SOURCES / _BINDING)],
        [*shared, "-Og", *binding, str(_nanobind() / "src/nb_combined.cpp")],
    )
    objects = [file.name for file in folder.glob("*.o")]
    _run(
        folder, ["-shared", "-pthread", "-s", *objects, f"-L{Path(mx.__file__).parent / 'lib'}", "-lmlx", "-obuilt.so"]
    )
    return folder / "built.so"


def _name_for(library: Path, key: str) -> str:
    """The name has a checksum, since loading a damaged library can kill the process."""
    return f"{key}-{hashlib.sha256(library.read_bytes()).hexdigest()[:24]}.so"


def _import(library: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(_MODULE, library)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _cached(key: str) -> ModuleType | None:
    with suppress(OSError):
        for library in cache_folder().glob(f"{key}-*.so"):
            with suppress(OSError, ImportError):
                if library.name == _name_for(library, key):
                    return _import(library)
    return None


def _keep(built: Path, key: str) -> None:
    """Stores the library in the cache. If the cache is read-only or full, the next start just compiles again."""
    with suppress(OSError):
        partial = cache_folder() / f"{key}.partial"
        shutil.copyfile(built, partial)
        partial.replace(partial.with_name(_name_for(built, key)))


def _build(key: str, instructions: str, notify: Callable[[str], object]) -> ModuleType:
    from filelock import FileLock

    if not shutil.which(compiler()[0]):
        raise BuildError(f"there is no C++ compiler. {_GET_A_COMPILER}")
    binding_flags()
    notify("Compiling the kernels for this CPU. This happens once, and takes under a minute.")
    with ExitStack() as stack:
        with suppress(OSError):
            cache_folder().mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(cache_folder() / f"{key}.lock"))
        # Another process may have built them while this one waited.
        if module := _cached(key):
            return module
        built = _compile(Path(stack.enter_context(tempfile.TemporaryDirectory())), instructions)
        _keep(built, key)
        return _cached(key) or _import(built)


def load_extension(instructions: str, notify: Callable[[str], object]) -> ModuleType:
    try:
        key = _key(instructions)
        return _cached(key) or _build(key, instructions, notify)
    except OSError as cause:
        raise BuildError(f"they could not be built ({cause}). Check that TMPDIR has room and can be written.") from None
    except ImportError as cause:
        raise BuildError(f"they do not load ({str(cause)[-200:]}). {MATCH_VERSIONS}") from None
