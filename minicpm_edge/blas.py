"""Fast float32 products on Linux, where MLX's wheel links a reference BLAS."""

import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path


@cache
def preload() -> str | None:
    """Put an OpenBLAS ahead of MLX's own, and name it. This works only before `mlx.core` is imported."""
    if sys.platform != "linux" or "mlx.core" in sys.modules:
        return None
    import ctypes

    package = find_spec("scipy_openblas32")  # Importing it would do the same, and add 30 ms to a load.
    if not (package and package.origin):
        return None  # A bundled app may have left it out.
    try:
        ctypes.CDLL(str(Path(package.origin).parent / "lib" / "libopenblas_python.so"), ctypes.RTLD_GLOBAL)
    except OSError:
        return None
    return "scipy-openblas32"


class BeforeMlx:
    """An import hook that finds nothing. With it, a process that never imports MLX loads no BLAS, and no threads."""

    def find_spec(self, name: str, *where: object) -> None:
        if name == "mlx.core":
            preload()

    @classmethod
    def install(cls) -> None:
        sys.meta_path.insert(0, cls())
