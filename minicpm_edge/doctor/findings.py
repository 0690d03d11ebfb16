"""The lines of `doctor`'s report, and those that need no model."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from minicpm_edge.checkpoint.catalog import MINICPM5_DRAFT, TARGETS
from minicpm_edge.checkpoint.hub.cache import CachedRepo
from minicpm_edge.runtime.threads import MLX_THREAD

_LEAST_MACOS, _LEAST_MLX = 14, (0, 32, 5)
_NATIVE_PYTHON = "Install an arm64 Python (`uv python install 3.12`), and install minicpm-edge again with it."


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["pass", "note", "fail"]
    detail: str
    advice: str = ""

    @classmethod
    def of(cls, name: str, passed: bool, detail: str, advice: str) -> "Finding":
        return cls(name, "pass", detail) if passed else cls(name, "fail", detail, advice)


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:3])


def check_machine(machine: dict[str, Any]) -> Iterator[Finding]:
    mac, gibibytes = machine["os"].startswith("macOS"), machine["memory_bytes"] / 2**30
    if mac:
        apple = machine["architecture"] == "arm64" or machine["rosetta"]
        yield Finding.of("Chip", apple, machine["chip"], "MLX needs Apple silicon. Use a Mac with an M-series chip.")
    else:
        yield Finding("Chip", "pass", machine["chip"])
    short = "MiniCPM5 is meant for 8 GiB or more. Close other apps, and use --model 4bit with a small --max-context."
    yield (
        Finding("Memory", "pass", f"{gibibytes:.0f} GiB")
        if gibibytes > 7.5
        else Finding("Memory", "note", f"{gibibytes:.0f} GiB", short)
    )
    recent = not mac or machine["rosetta"] or _numbers(machine["os"]) >= (_LEAST_MACOS,)
    yield Finding.of("System", recent, machine["os"], f"MLX needs macOS {_LEAST_MACOS} or later. Update macOS.")
    python = machine["python"] + (", under Rosetta" if machine["rosetta"] else "")
    yield Finding.of("Python", not machine["rosetta"], python, _NATIVE_PYTHON)


def _device() -> str:
    import mlx.core as mx

    mx.eval(mx.ones(4).sum())
    return "GPU" if mx.default_device().type == mx.gpu else "CPU"


def check_mlx(machine: dict[str, Any]) -> Finding:
    version, advice = (
        machine["versions"]["mlx"] or "missing",
        "Install minicpm-edge again, which brings a current MLX.",
    )
    try:
        device = MLX_THREAD.call(_device)
    except (ImportError, RuntimeError) as cause:
        return Finding("MLX", "fail", f"{version}: {cause}", advice)
    if device == "CPU" and machine["os"].startswith("macOS"):
        return Finding(
            "MLX", "fail", f"{version}, with no GPU", "Metal is not available. Run outside any virtual machine."
        )
    return Finding.of("MLX", _numbers(version) >= _LEAST_MLX, f"{version}, on the {device}", advice)


def check_cache(cache_dir: str | Path | None) -> Finding:
    repos = [*TARGETS.values(), MINICPM5_DRAFT]
    cached = [repo for repo in repos if not CachedRepo(repo, "main", cache_dir).missing(("config.json",))]
    return Finding("Cached", "pass", ", ".join(cached) or "no models yet")
