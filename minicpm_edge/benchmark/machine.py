"""Describes the machine and the model of a measurement.

It imports no MLX, because `doctor` must run where MLX is broken.
"""

import os
import platform
import re
import subprocess
import sys
from contextlib import suppress
from datetime import date
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from minicpm_edge import blas
from minicpm_edge.checkpoint.catalog import MINICPM5_DRAFT, draft_for
from minicpm_edge.checkpoint.memory import physical_memory
from minicpm_edge.version import __version__

if TYPE_CHECKING:
    from minicpm_edge.checkpoint.pair import Pair
    from minicpm_edge.runtime.session import LocalSession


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


def _first_line(pattern: str) -> str | None:
    """Reads a file under Linux's /sys."""
    for file in sorted(Path("/sys").glob(pattern)):
        with suppress(OSError):
            return file.read_text().strip()
    return None


def _found(pattern: str, text: str, meanings: tuple[str, ...] = ()) -> str | None:
    """The pattern's group, or its meaning where it is a number."""
    match = re.search(pattern, text, re.MULTILINE)
    return match and (dict(enumerate(meanings)).get(int(match[1]), match[1]) if meanings else match[1])


def _power() -> dict[str, Any]:
    if platform.system() == "Darwin":
        source = _found(r"drawing from '([^']+)'", _output("pmset", "-g", "batt"))
        modes = ("automatic", "low power", "high power")
        mode = _found(r"^\s*(?:low)?powermode\s+(\d)", _output("pmset", "-g"), modes)
    else:
        battery = _first_line("class/power_supply/BAT*/status")
        source = battery and ("Battery Power" if battery == "Discharging" else "AC Power")
        governor = "devices/system/cpu/cpu0/cpufreq/scaling_governor"
        mode = _first_line("firmware/acpi/platform_profile") or _first_line(governor)
    return {"source": source, "mode": mode, "low_power_mode": mode and mode.startswith("low")}


def thermal_state() -> str | None:
    if platform.system() == "Darwin":
        # The levels are OSThermalPressureLevel's. Unlike powermetrics, this needs no root.
        level = _output("notifyutil", "-g", "com.apple.system.thermalpressurelevel")
        return _found(r"level (\d+)$", level, ("nominal", "moderate", "heavy", "trapping", "sleeping"))
    millidegrees = _first_line("class/thermal/thermal_zone*/temp")
    return millidegrees and f"{int(millidegrees) // 1000} °C"


def _gpu_cores() -> str | None:
    return _found(r'"gpu-core-count" = (\d+)', _output("/usr/sbin/ioreg", "-rc", "AGXAccelerator", "-d", "1"))


def describe_machine() -> dict[str, Any]:
    mac = platform.system() == "Darwin"
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return {
        "chip": _sysctl("machdep.cpu.brand_string") if mac else named[1] if named else platform.machine(),
        "architecture": platform.machine(),
        "cores": os.cpu_count(),
        "gpu_cores": _gpu_cores() if mac else None,
        "memory_bytes": physical_memory(),
        "os": f"macOS {platform.mac_ver()[0]}" if mac else platform.system(),
        "python": sys.version.split()[0],
        "rosetta": mac and _sysctl("sysctl.proc_translated") == "1",
        "blas": blas.preload(),
        "power": _power(),
        "thermal": thermal_state(),
        "date": date.today().isoformat(),
        "versions": {"minicpm-edge": __version__, "mlx": _version("mlx"), "mlx-lm": _version("mlx-lm")},
    }


def public_name(pair: "Pair") -> str:
    """A folder is given by its name alone, since results are meant to be shared."""
    return pair.target_source.name if pair.target_source.revision else pair.target.folder.resolve().name


def peer_precision(session: "LocalSession") -> str:
    """The precision at which mlx-lm runs these weights fastest. On a CPU, MLX's own 16-bit operations are scalar."""
    from minicpm_edge.kernels.mlx_ops.kernels import MlxKernels

    return session.info.precision if isinstance(session.kernels, MlxKernels) else "float32"


def describe_model(session: "LocalSession") -> dict[str, Any]:
    info, target, adapter = session.info, session.pair.target, session.pair.adapter
    return {
        "model": public_name(session.pair),
        "adapter": adapter and adapter.file.parent.resolve().name,
        "revision": info.revision,
        "draft": info.draft if info.draft_revision or not info.draft else Path(info.draft).resolve().name,
        "draft_revision": info.draft_revision,
        "precision": info.precision,
        "kernels": session.kernels.name,
        "threads": session.kernels.threads,
        "mlx_lm_precision": peer_precision(session),
        "bits": target.bits,
        "demo": info.demo,
        "minicpm5": draft_for(target.config) == MINICPM5_DRAFT,
    }
