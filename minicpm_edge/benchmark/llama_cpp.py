"""llama.cpp as an arm: its own server on loopback, given the same token ids, and timed by its own clock."""

import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from minicpm_edge.benchmark.arms import ReplyTiming, Task
from minicpm_edge.benchmark.together import BatchTiming
from minicpm_edge.errors import Error, InputError

PROGRAM = "llama-server"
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


def _output(*flags: str) -> str:
    done = subprocess.run([PROGRAM, *flags], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
    return done.stdout.decode(errors="replace")


def check_installed(gguf: Path | None, draft: Path | None) -> None:
    if not gguf:
        raise InputError("--gguf-draft is a draft for llama.cpp's model. Pass that too, with --gguf.")
    if not shutil.which(PROGRAM):
        raise InputError(f"--gguf needs llama.cpp's {PROGRAM} on the PATH. Install it (`brew install llama.cpp`).")
    for file, what in ((gguf, "model"), (draft, "draft")):
        if file and not file.is_file():
            raise InputError(f"{file} is not a file. Pass the same {what} as a GGUF.")
    if draft and "draft-dspark" not in _output("--help"):
        raise InputError(f"This {PROGRAM} is too old to run a DSpark draft. Upgrade it, or leave out --gguf-draft.")


def instructions() -> str:
    """What this build uses. One that was not made for this CPU can have under half the speed."""
    # It says so before it opens the model, and stops when it finds none.
    log = _output("--verbose", "-m", os.devnull, "--host", "127.0.0.1", "--port", str(free_port()))
    line = next((line for line in log.splitlines() if "system_info" in line), "")
    return " ".join(part.strip().removesuffix(" = 1") for part in line.split("|")[1:]).strip() or "unknown"


def draft_flags(draft: Path) -> list[str]:
    return ["-md", str(draft), "--spec-type", "draft-dspark"]


class LlamaCppArm:
    def __init__(self, gguf: Path, context: int, flags: Sequence[str] = (), slots: int = 1) -> None:
        port = free_port()
        self._url = f"http://127.0.0.1:{port}"
        command = [PROGRAM, "-m", str(gguf), "-c", str(context * slots), "-np", str(slots), *flags]
        address = ["--host", "127.0.0.1", "--port", str(port)]
        self._process = subprocess.Popen(command + address, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            wait_until_healthy(self._url, self._process, f"`{' '.join(command)}`")
        except BaseException:
            self.close()
            raise

    def __call__(self, task: Task) -> ReplyTiming:
        sampling = {name: getattr(task.sampling, name) for name in ("temperature", "top_p", "top_k", "min_p")}
        asked = {"prompt": task.prompt, "n_predict": task.max_tokens, "seed": task.seed, "cache_prompt": task.warm}
        try:
            answer = ask(f"{self._url}/completion", asked | sampling | {"return_tokens": True})
        except OSError as cause:
            raise Error(f"llama.cpp failed ({cause}). Check that the GGUF is of the same model.") from None
        clock = answer["timings"]
        return ReplyTiming(
            tokens=answer["tokens"],
            prompt_tokens=len(task.prompt),
            cached_tokens=len(task.prompt) - clock["prompt_n"],
            first_token_seconds=clock["prompt_ms"] / 1000,
            decode_seconds=clock["predicted_ms"] / 1000,
            accepted=clock.get("draft_n_accepted", 0),
        )

    def slot(self, action: Literal["save", "restore"], filename: str) -> None:
        """Saves or restores what its one slot has read. The file is in the folder of `--slot-save-path`."""
        ask(f"{self._url}/slots/0?action={action}", {"filename": filename})

    def batch(self, prompts: Sequence[list[int]], max_tokens: int) -> BatchTiming:
        began = time.perf_counter()

        def answer(prompt: list[int]) -> tuple[ReplyTiming, float]:
            return self(Task(prompt, max_tokens)), time.perf_counter() - began

        with ThreadPoolExecutor(len(prompts)) as clients:
            answers = list(clients.map(answer, prompts))
        first, last = [end - timing.decode_seconds for timing, end in answers], [end for _, end in answers]
        return BatchTiming(max(last), [len(timing.tokens) for timing, _ in answers], first, last)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
