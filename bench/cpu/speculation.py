"""The heats that show what the draft gains at MiniCPM5's shapes. How often it is right is set, not measured."""

import tempfile
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from bench.cpu.heats import Heat, PeerFlags, Track, drafting_flags, recited
from bench.cpu.script import PASSAGE, RATES, script
from bench.simulation.policies import FixedLength
from bench.synthetic import target_values
from minicpm_edge.benchmark.arms import EngineArm, Task
from minicpm_edge.benchmark.llama_cpp import LlamaCppArm
from minicpm_edge.benchmark.workloads import filler
from minicpm_edge.runtime.prompt_cache.folder import CacheFolder

SCRIPT = script(target_values())
_REPLY, _WARM_UP = 64, 62
_FIXED_LENGTHS = (2, 3, 5, 7)
# llama.cpp's attention settings, by the length of the context. On a CPU its flash attention is far the slower at
# length, with any type of cache, and each setting that is tried must read the prompt again.
_ATTENTION: dict[int, PeerFlags] = {
    64: {"no flash attention": ["-fa", "off"], "flash attention": ["-fa", "on"]},
    8192: {"no flash attention": ["-fa", "off"], "8-bit keys": ["-fa", "off", "-ctk", "q8_0"]},
}


def _settings(draft: Path, length: int, folder: str) -> PeerFlags:
    """A plain server comes last, since what it saves of a prompt has no part for the draft."""
    speculating = drafting_flags(draft, 7) | drafting_flags(draft, 3)
    speculating |= drafting_flags(draft, 7, 0.4) | drafting_flags(draft, 7, 0.7) | {"plain": []}
    return {
        f"{name}; {attention}": [*flags, *more, "--slot-save-path", folder]
        for (name, flags), (attention, more) in product(speculating.items(), _ATTENTION[length].items())
    }


def _read_once(servers: dict[str, LlamaCppArm], prompt: list[int], folder: Path) -> None:
    """The first server with each attention setting reads the prompt, and the others restore it from a file."""
    for name, server in servers.items():
        filename = name.rpartition("; ")[2].replace(" ", "-")
        if (folder / filename).exists():
            server.slot("restore", filename)
        else:
            server(Task(prompt, 1))
            server.slot("save", filename)


def speculation_heats(track: Track, draft: Path) -> Iterator[Heat]:
    for length in _ATTENTION:
        prompt = track.session.tokenize(filler(2 * length))[:length]
        with (
            tempfile.TemporaryDirectory() as folder,
            track.servers(_settings(draft, length, folder), context=length + 256) as theirs,
        ):
            # Our arms share the prompt through the prompt cache.
            session = track.session.for_connection(CacheFolder(Path(folder) / "ours"))
            ours = {"auto": EngineArm(session, "auto"), "off": EngineArm(session, "off")}
            ours |= {f"{n} drafted": EngineArm(session, "auto", FixedLength(n)) for n in _FIXED_LENGTHS}
            ours["auto"](Task(prompt, 1))
            session.drop(lambda owner: False)  # This waits until the prompt is on the disk.
            _read_once(theirs, prompt, Path(folder))
            warm_up = Task([*prompt, SCRIPT[PASSAGE * len(RATES)]], _WARM_UP, warm=True)
            for index, rate in enumerate(RATES):
                firsts = SCRIPT[index * PASSAGE :][:PASSAGE:_REPLY]
                tasks = [warm_up, *(Task([*prompt, first], 1 + _REPLY, warm=True) for first in firsts)]
                yield track.run(f"{rate} tokens a round after {length:,}, tokens/s", recited, tasks, ours, theirs)
            session.drop(lambda owner: False)
