"""Load time and peak memory of one arm, in a process of its own."""

import ctypes
import importlib
import json
import os
import subprocess
import sys
from pathlib import Path
from time import perf_counter
from typing import Any

import mlx.core as mx

from minicpm_edge.api.engine import open_session
from minicpm_edge.benchmark.arms import DRAFT_ON, MLX_LM, Arm, EngineArm, Task
from minicpm_edge.benchmark.baseline import MlxLmArm
from minicpm_edge.benchmark.machine import peer_precision
from minicpm_edge.checkpoint.adapters import read_adapter
from minicpm_edge.checkpoint.configs import read_config, target_config
from minicpm_edge.checkpoint.inspection import inspect
from minicpm_edge.errors import Error
from minicpm_edge.runtime.session import LocalSession
from minicpm_edge.runtime.threads import MLX_THREAD

# From <sys/resource.h>; the second counts 64-bit words into the struct.
_RUSAGE_INFO_V4, _LIFETIME_MAX_PHYS_FOOTPRINT = 4, 30


def measure_footprint(session: LocalSession, arm: str, draft_bits: int | None, task: Task) -> dict[str, float]:
    pair = session.pair
    draft = str(pair.draft.folder) if pair.draft and arm == DRAFT_ON else "none"
    load = {
        "model": str(pair.target.folder),
        "draft": draft,
        "precision": peer_precision(session) if arm == MLX_LM else session.info.precision,
        "draft_bits": draft_bits,
        "adapter": pair.adapter and str(pair.adapter.file.parent),
    }
    request = json.dumps({"arm": arm, "load": load, "prompt": task.prompt, "max_tokens": task.max_tokens})
    done = subprocess.run(
        [sys.executable, "-P", "-m", __name__], input=request, capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise Error(
            f"Measuring {arm} in a process of its own failed. Run `minicpm-edge doctor`.\n{done.stderr[-1000:]}"
        )
    return dict(json.loads(done.stdout.splitlines()[-1]))


def peak_resident_bytes() -> int:
    if sys.platform == "darwin":
        # Metal's buffers are missing from the resident size, and macOS's own figure is `phys_footprint`.
        usage = (ctypes.c_uint64 * 64)()
        ctypes.CDLL("/usr/lib/libSystem.B.dylib").proc_pid_rusage(os.getpid(), _RUSAGE_INFO_V4, usage)
        return int(usage[_LIFETIME_MAX_PHYS_FOOTPRINT])
    # Linux carries ru_maxrss over from the parent, but not this.
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024


def _measure(request: dict[str, Any]) -> dict[str, float]:
    importlib.import_module("mlx_lm" if request["arm"] == MLX_LM else "minicpm_edge.runtime.loading")
    load, began = request["load"], perf_counter()
    arm: Arm
    if request["arm"] == MLX_LM:
        file = read_config(Path(load["model"]))
        stored = inspect(file, target_config(file))
        adapter = load["adapter"] and read_adapter(Path(load["adapter"]), stored.shapes, load["model"])
        arm = MlxLmArm(stored, load["precision"], set(), adapter)
    else:
        arm = EngineArm(open_session(load), "auto" if request["arm"] == DRAFT_ON else "off")
    loaded = perf_counter()
    arm(Task(request["prompt"], request["max_tokens"]))
    return {
        "load_seconds": loaded - began,
        "peak_mlx_bytes": MLX_THREAD.call(mx.get_peak_memory),
        "peak_resident_bytes": peak_resident_bytes(),
    }


if __name__ == "__main__":
    print(json.dumps(_measure(json.load(sys.stdin))))
