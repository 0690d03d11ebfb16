"""An earlier commit of the package, imported beside this one so that the two can be compared in one run."""

import atexit
import importlib
import io
import shutil
import subprocess
import sys
import tarfile
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from minicpm_edge import Error

ROOT = Path(__file__).parent.parent
RELEASE = "dec0e2e"


@cache
def _unpack() -> None:
    done = subprocess.run(["git", "archive", RELEASE, "minicpm_edge"], cwd=ROOT, capture_output=True, check=False)
    if done.returncode:
        raise Error(f"This comparison needs commit {RELEASE}. Run it in a full clone of the repository.")
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(folder, filter="data")
    for path in (folder / "minicpm_edge").rename(folder / "released").rglob("*.py"):
        path.write_text(path.read_text(encoding="utf-8").replace("minicpm_edge", "released"), encoding="utf-8")
    sys.path.append(str(folder))


def released(module: str) -> Any:
    _unpack()
    return importlib.import_module(f"released.{module}")
