"""The peers, installed into an environment of their own, and each run in a process of its own."""

import json
import shutil
import subprocess
import sys
from collections.abc import Set
from pathlib import Path
from typing import Any

from minicpm_edge import Error
from minicpm_edge.benchmark.arms import Arm, ReplyTiming
from minicpm_edge.benchmark.machine import describe_machine
from minicpm_edge.cli.console import say

PEER_VERSION, VLM_VERSION = "0.20.3", "0.8.6"
ROOT = Path(__file__).parents[2]


def peer_python(version: str) -> Path:
    """It gets the same MLX, mlx-lm and BLAS as we have."""
    machine = describe_machine()
    packages = [f"mlx-dspark=={version}", f"mlx-vlm=={VLM_VERSION}", f"mlx-lm=={machine['versions']['mlx-lm']}"]
    packages.append(f"mlx{'[cpu]' if sys.platform == 'linux' else ''}=={machine['versions']['mlx']}")
    if machine["blas"] == "scipy-openblas32":
        packages.append("scipy-openblas32==0.3.23.293.2")
    home = ROOT / ".venv-peer"
    python, installed = home / "bin" / "python", home / "installed.json"
    if not installed.exists() or json.loads(installed.read_text()) != packages:
        say(f"Installing mlx-dspark {version} and mlx-vlm into {home}")
        installer = (
            ["uv", "pip", "install", "--python", str(python)]
            if shutil.which("uv")
            else [str(python), "-m", "pip", "install"]
        )
        for command in ([sys.executable, "-m", "venv", "--clear", str(home)], [*installer, "--quiet", *packages]):
            if subprocess.run(command, stdout=sys.stderr, check=False).returncode:
                raise Error(f"mlx-dspark {version} could not be installed. See above, or pass another --peer-version.")
        installed.write_text(json.dumps(packages))
    return python


class PeerProcess:
    """Speaks JSON lines with `bench.peers.side`."""

    def __init__(self, python: Path, name: str, target: Path, draft: Path, precision: str) -> None:
        command = [str(python), "-m", "bench.peers.side", name, str(target.resolve()), str(draft.resolve()), precision]
        self._process = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def _ask(self, request: dict[str, Any]) -> Any:
        assert self._process.stdin and self._process.stdout
        print(json.dumps(request), file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            raise Error("A peer stopped. Its own error is above.")
        return json.loads(answer)

    def arm(self, cap: str, end_ids: Set[int]) -> Arm:
        """`cap` is the number of tokens that it drafts, or "auto" for its own controller."""
        return lambda task: ReplyTiming(
            **self._ask(
                {**vars(task), "sampling": vars(task.sampling), "cap": cap, "copies": True, "end_ids": [*end_ids]}
            )
        )

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
