"""The machine and model that a figure was measured on. No MLX here: `doctor` runs where it is broken."""

import os
import platform
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from minicpm_edge import __version__, blas
from minicpm_edge.checkpoint.catalog import MINICPM5_DRAFT, draft_for
from minicpm_edge.checkpoint.memory import physical_memory

if TYPE_CHECKING:
    from minicpm_edge.runtime.session import Session


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=10, check=False).stdout.strip()
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _sysctl(name: str) -> str:
    return _output("/usr/sbin/sysctl", "-n", name)


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def power_state(battery: str, settings: str) -> dict[str, Any]:
    """From the output of `pmset -g batt` and `pmset -g`."""
    source = re.search(r"drawing from '([^']+)'", battery)
    mode = re.search(r"^\s*(?:low)?powermode\s+(\d)", settings, re.MULTILINE)
    return {"source": source and source[1], "low_power_mode": mode and mode[1] == "1"}


def describe_machine() -> dict[str, Any]:
    mac = platform.system() == "Darwin"
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return {
        "chip": _sysctl("machdep.cpu.brand_string") if mac else named[1] if named else platform.machine(),
        "architecture": platform.machine(),
        "cores": os.cpu_count(),
        "memory_bytes": physical_memory(),
        "os": f"macOS {platform.mac_ver()[0]}" if mac else platform.system(),
        "python": sys.version.split()[0],
        "rosetta": mac and _sysctl("sysctl.proc_translated") == "1",
        "blas": blas.preload(),
        "power": power_state(_output("pmset", "-g", "batt"), _output("pmset", "-g")) if mac else None,
        "versions": {"minicpm-edge": __version__, "mlx": _version("mlx"), "mlx-lm": _version("mlx-lm")},
    }


def describe_model(session: "Session") -> dict[str, Any]:
    """A folder is given by its name alone, since results are meant to be shared."""
    info, target = session.info, session.pair.target
    return {
        "model": info.model if info.revision else target.folder.resolve().name,
        "revision": info.revision,
        "draft": info.draft if info.draft_revision or not info.draft else Path(info.draft).resolve().name,
        "draft_revision": info.draft_revision,
        "precision": info.precision,
        "kernels": session.kernels.name,
        "bits": target.bits,
        "demo": info.demo,
        "minicpm5": draft_for(target.config) == MINICPM5_DRAFT,
    }
