"""Where the service listens, and how a client knows that it runs the same code."""

import hashlib
import os
import stat
import zlib
from pathlib import Path

from minicpm_edge import version
from minicpm_edge.errors import ServiceError
from minicpm_edge.files.home import home

# macOS allows a socket's path 104 bytes.
_MAX_PATH_BYTES = 100


def service_folder() -> Path:
    return home().resolve() / "service"


def socket_path() -> Path:
    path = service_folder() / "socket"
    if len(os.fsencode(path)) <= _MAX_PATH_BYTES:
        return path
    # Not in TMPDIR, which may differ between two terminals.
    return Path("/tmp", f"minicpm-edge-{os.getuid()}", hashlib.sha256(os.fsencode(path)).hexdigest()[:16])


def check_private(folder: Path) -> None:
    """Refuses a folder that others can write to. They could pose as the service, and read every prompt."""
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise ServiceError(f"{folder} is not a folder that only you can use, so the service cannot use it. Remove it.")


def build() -> str:
    """The version, and a checksum of the source, since two commits may share a version. A frozen app has no source."""
    checksum = 0
    for folder, inner, names in os.walk(os.path.dirname(version.__file__)):  # pathlib takes three times as long.
        inner[:] = sorted({*inner} - {"__pycache__"})
        for name in sorted(name for name in names if name.endswith(".py")):
            with open(os.path.join(folder, name), "rb", buffering=0) as source:
                checksum = zlib.crc32(source.read(), checksum)
    return version.__version__ + (f"+{checksum:08x}" if checksum else "")


def is_our_build(theirs: str) -> bool:
    ours = build()
    return ours in (theirs, theirs.partition("+")[0])
