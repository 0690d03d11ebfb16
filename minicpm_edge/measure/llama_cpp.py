"""llama.cpp as an arm: its own server on loopback, given the same token ids, and timed by its own clock."""

import json
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import suppress
from pathlib import Path
from typing import Any

from minicpm_edge.errors import Error, InputError
from minicpm_edge.measure.arms import Task, Timing

_PROGRAM = "llama-server"
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def ask(url: str, body: Any = None) -> Any:
    request = urllib.request.Request(url, body and json.dumps(body).encode(), {"Content-Type": "application/json"})
    with _DIRECT.open(request) as answer:
        return json.load(answer)


def wait_until_healthy(url: str, process: subprocess.Popen[bytes], name: str) -> None:
    while process.poll() is None:
        with suppress(OSError):
            ask(f"{url}/health")
            return
        time.sleep(0.1)
    raise Error(f"{name} stopped as it started. Run it by itself to see why.")


def check_installed(gguf: Path) -> None:
    if not shutil.which(_PROGRAM):
        raise InputError(f"--gguf needs llama.cpp's {_PROGRAM} on the PATH. Install it (`brew install llama.cpp`).")
    if not gguf.is_file():
        raise InputError(f"{gguf} is not a file. Pass the same model as a GGUF.")


class LlamaCppArm:
    def __init__(self, gguf: Path, context: int) -> None:
        port = free_port()
        self._url = f"http://127.0.0.1:{port}"
        command = [
            _PROGRAM,
            "-m",
            str(gguf),
            "--host",
            "127.0.0.1",
            "--port",
            str(port),
            "-c",
            str(context),
            "-np",
            "1",
        ]
        self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            wait_until_healthy(self._url, self._process, f"{_PROGRAM} with {gguf}")
        except BaseException:
            self.close()
            raise

    def __call__(self, task: Task) -> Timing:
        sampling = {name: getattr(task.sampling, name) for name in ("temperature", "top_p", "top_k", "min_p")}
        asked = {"prompt": task.prompt, "n_predict": task.max_tokens, "seed": task.seed, "cache_prompt": task.warm}
        try:
            answer = ask(f"{self._url}/completion", asked | sampling | {"return_tokens": True})
        except OSError as cause:
            raise Error(f"llama.cpp failed ({cause}). Check that the GGUF is of the same model.") from None
        clock = answer["timings"]
        return Timing(
            tokens=answer["tokens"],
            prompt_tokens=len(task.prompt),
            cached_tokens=len(task.prompt) - clock["prompt_n"],
            first_token_seconds=clock["prompt_ms"] / 1000,
            decode_seconds=clock["predicted_ms"] / 1000,
        )

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
