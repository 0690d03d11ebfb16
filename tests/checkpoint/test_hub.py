"""Downloads, through the command and the real client. The hub's settings are read once, so each run is a process."""

import os
import shutil
import signal
import socketserver
import subprocess
import sys
import threading
import time
from pathlib import Path

import filelock
import pytest

from bench.gguf_files import write_gguf
from bench.synthetic import draft_values, target_values, write_hollow_model
from minicpm_edge import Engine, ModelError, ModelFiles
from minicpm_edge.checkpoint.sources import TARGET_FILES, HubSettings, locate
from tests.hub import Hub
from tests.terminal import COMMAND, run

PAIR = ["--model", "org/target", "--draft", "org/draft"]


@pytest.fixture
def hub(babbler, tmp_path, monkeypatch):
    with Hub() as server:
        server.publish(
            "org/target", babbler.target, extra=["pytorch_model.bin", "modeling.py", "onnx/model.safetensors"]
        )
        server.publish("org/draft", babbler.draft)
        for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield server
        server.closing.set()
        server.shutdown()


def test_pull_says_what_it_fetches_takes_only_that_and_later_starts_need_no_request(hub, tmp_path):
    pulled = run("pull", *PAIR)
    target, draft = map(Path, pulled.stdout.splitlines())
    size = sum(file.stat().st_size for file in target.iterdir() if file.name != "config.json")
    assert f"Fetching org/target ({size / 1000:.0f} kB) into {tmp_path / 'hf'}" in pulled.stderr
    assert "Fetching org/draft" in pulled.stderr
    assert sorted(os.listdir(target)) == [
        "chat_template.jinja",
        "config.json",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
    ]
    assert sorted(os.listdir(draft)) == ["config.json", "model.safetensors"]
    hub.requests.clear()
    answered = run("run", *PAIR, "--max-tokens", "5", "Go")
    assert len(answered.stdout) == 6
    assert "Fetching" not in answered.stderr
    assert hub.requests == []


@pytest.mark.parametrize(
    ("status", "advice"), [(401, "HF_TOKEN"), (403, "accept its terms"), (404, "Check the name"), (429, "Wait a few")]
)
def test_each_refusal_has_its_own_message_and_suggests_the_demo(hub, status, advice):
    hub.status = status
    failed = run("run", "Hello", code=1)
    (line,) = failed.stderr.splitlines()
    assert all(part in line for part in ("mlx-community/MiniCPM5-2B-8bit", f"({status})", advice, "--model demo"))
    assert not failed.stdout


def test_no_network_and_offline(hub, monkeypatch):
    assert "cannot be loaded offline" in run("pull", *PAIR, "--offline", code=1).stderr
    with monkeypatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        assert "cannot be loaded offline" in run("run", *PAIR, "Go", code=1).stderr
    assert not hub.requests
    hub.shutdown()
    hub.server_close()
    assert f"{hub.url} cannot be reached" in run("pull", *PAIR, code=1).stderr


@pytest.mark.slow
def test_a_cut_download_is_not_taken_for_complete_and_goes_on(hub):
    hub.cut = "model.safetensors"
    assert "the connection was cut" in run("pull", *PAIR, code=1).stderr.splitlines()[-1]
    run("run", *PAIR, "--offline", "Go", code=1)
    hub.cut, hub.requests = None, []
    target = Path(run("pull", *PAIR).stdout.splitlines()[0])
    assert hub.downloads() == ["model.safetensors"] * 2
    for name in ("tokenizer.json", "chat_template.jinja"):
        (target / name).resolve().unlink()
        hub.requests.clear()
        offline = subprocess.run(
            [*COMMAND, "run", *PAIR, "--offline", "--max-tokens=1", "Go"], input="", capture_output=True, text=True
        )
        assert name in offline.stderr
        run("run", *PAIR, "--max-tokens=1", "Go")
        assert hub.downloads() == [name]


def test_a_download_that_the_disk_cannot_hold_is_refused_first(hub):
    class Vast(bytes):
        def __len__(self):
            return 10**16

    hub.commits[hub.refs["org/target", "main"]]["model.safetensors"] = Vast()
    assert "Free some space" in run("pull", *PAIR, code=1).stderr
    assert "model.safetensors" not in hub.downloads()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_disk_that_fills_during_a_download(hub):
    program = (
        "import pathlib; from minicpm_edge.cli.main import main; real = pathlib.Path.open\n"
        "full = lambda p: pathlib.Path('/dev/full') if p.suffix == '.incomplete' else p\n"
        "pathlib.Path.open = lambda p, *a, **k: real(full(p), *a, **k)\n"
        "main()"
    )
    failed = subprocess.run([sys.executable, "-c", program, "pull", *PAIR], capture_output=True, text=True)
    assert failed.returncode == 1
    assert "is full" in failed.stderr


def test_tokens_and_revisions(hub, babbler, monkeypatch):
    hub.token, commit = "hf_secret", hub.publish("org/target", babbler.target, "v2")
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert run("pull", *PAIR, "--revision", "v2").stdout.splitlines()[0].endswith(commit)
    run("pull", *PAIR, "--revision", commit, "--offline")
    assert "no such revision" in run("pull", *PAIR, "--revision", "v3", code=1).stderr


def test_two_processes_fetch_at_once(hub):
    both = [subprocess.Popen([*COMMAND, "pull", *PAIR], stdout=subprocess.PIPE) for _ in range(2)]
    assert both[0].communicate()[0] == both[1].communicate()[0]
    assert [process.returncode for process in both] == [0, 0]


def test_the_default_is_the_8_bit_pair_and_a_missing_draft_is_never_passed_over(hub, tmp_path):
    for repo, config in (("8bit", target_values()), ("DSpark", draft_values(target_values()))):
        folder = write_hollow_model(tmp_path / repo, config)
        (folder / "model.safetensors").write_text("not the real one")
        hub.publish(f"{'mlx-community' if repo == '8bit' else 'openbmb'}/MiniCPM5-2B-{repo}", folder)
        failed = run("pull", code=1).stderr
        assert "openbmb/MiniCPM5-2B-DSpark" in failed
        assert ("--draft none" in failed) == (repo == "8bit")
    assert "truncated or damaged" in failed


@pytest.mark.long
def test_whoever_has_only_the_4_bit_build_is_told_and_their_chat_keeps_it(hub, babbler, yes):
    hub.publish("openbmb/MiniCPM5-2B-MLX", babbler.target)
    hub.publish("mlx-community/MiniCPM5-2B-8bit", yes.target)
    assert "4bit" not in run("run", "--offline", "Go", code=1).stderr
    before = run("run", "--model", "4bit", "--max-tokens", "3", "Go").stdout
    assert run("run", "--offline", "Go", code=1).stderr.split()[-3:] == ["pass", "--model", "4bit."]
    hub.requests.clear()
    assert len(run("run", "--continue", "--max-tokens", "3", "On").stdout) == len(before)
    assert not hub.requests
    told = " ".join(run("run", "Go").stderr.split())
    assert 0 <= told.index("wrong answers") < told.index("--model 4bit") < told.index("Fetching mlx-community/")
    assert "4bit" not in run("run", "Go").stderr
    listed = run("models")
    assert [line.split()[0] for line in listed.stdout.splitlines()] == ["NAME", "4bit", "8bit"]
    assert all(part in listed.stderr for part in ("8bit (default)", "estimates", "MiniCPM#374"))


def test_the_library_downloads_in_silence_and_progress_can_abort_it(hub):
    program = """
from minicpm_edge import Engine
def refuse(step):
    raise PermissionError(step.stage)
try:
    Engine.load("org/target", draft="none", progress=refuse)
except PermissionError as error:
    assert str(error) == "notice"
steps = []
Engine.load("org/target", draft="none", progress=steps.append)
last = [step for step in steps if step.stage == "download"][-1]
assert last.done == last.total > 100_000
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert hub.downloads().count("model.safetensors") == 1


@pytest.mark.parametrize("transport", ["xet", "http"])
def test_ctrl_c_stops_a_stalled_download_and_leaves_no_partial_file(hub, tmp_path, transport):
    hub.xet, hub.stall = ("stall", None) if transport == "xet" else (None, "model.safetensors")
    with subprocess.Popen([*COMMAND, "pull", *PAIR], stderr=subprocess.PIPE, text=True) as process:
        while not (
            any("/reconstructions/" in path for _, path in hub.requests) or "model.safetensors" in hub.downloads()
        ):
            assert process.poll() is None
            time.sleep(0.02)
        time.sleep(0.2)
        assert list(tmp_path.rglob("*.incomplete"))
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
        assert "Traceback" not in process.stderr.read()
    assert not list(tmp_path.rglob("*.incomplete"))


def test_a_xet_failure_gets_advice_that_fits(hub):
    hub.xet = 403
    assert (
        "Xet storage answered with error 403. Try again, or set HF_HUB_DISABLE_XET=1"
        in run("pull", *PAIR, code=1).stderr
    )


@pytest.mark.long
def test_a_named_quantization_alone_is_fetched_and_models_are_listed_and_removed(hub, babbler, tmp_path):
    (tmp_path / "repo").mkdir()
    write_gguf(babbler.target, tmp_path / "repo" / "M-F16.gguf")
    hub.publish("org/gguf", tmp_path / "repo", extra=["M-Q4_K_M.gguf"])
    assert "convert org/gguf:Q4_K_M" in run("run", "--model", "org/gguf", "Go", code=1).stderr
    run("convert", "org/gguf:f16", tmp_path / "out")
    assert hub.downloads() == ["M-F16.gguf"]
    target = Path(run("pull", *PAIR).stdout.splitlines()[0])
    for copied in (target.parent.parent, target.parent, target / "config.json"):
        assert locate(copied, TARGET_FILES, HubSettings()).folder == target
    assert [line.split()[0] for line in run("models").stdout.splitlines()] == ["NAME", "org/target", "org/draft"]
    assert "--yes" in run("models", "rm", "org/target", code=1).stderr
    run("models", "rm", "org/target", stdin=b"y\n")
    assert sorted(path.name for path in (tmp_path / "hf" / "hub").glob("models--*")) == [
        "models--org--draft",
        "models--org--gguf",
    ]


def test_a_login_page_and_a_wait_are_named(hub):
    hub.page = b"<html>Welcome to the hotel</html>"
    assert "login page" in run("pull", *PAIR, code=1).stderr
    hub.page, hub.wait = None, 280
    with subprocess.Popen([*COMMAND, "pull", *PAIR], stderr=subprocess.PIPE, text=True) as process:
        said = process.stderr.readline()
        process.kill()
    assert "Waiting 281 s" in said


def test_pull_removes_what_a_killed_download_left_and_not_what_another_is_writing(hub, tmp_path):
    blobs, locks = (tmp_path / "hf/hub" / name for name in ("models--org--target/blobs", ".locks/models--org--target"))
    for folder in (blobs, locks):
        folder.mkdir(parents=True)
    for file in (blobs / "aa.1.incomplete", blobs / "bb.2.incomplete", locks / "aa.lock"):
        file.touch()
    with filelock.FileLock(locks / "bb.lock"):
        run("pull", *PAIR)
    assert [file.name for file in blobs.glob("*.incomplete")] == ["bb.2.incomplete"]


def test_a_cached_copy_that_lacks_its_template_does_not_pass_for_a_base_model(hub, tmp_path):
    Path(run("pull", *PAIR).stdout.splitlines()[0], "chat_template.jinja").unlink()
    with Engine.load("org/target", draft="none", offline=True, cache_dir=tmp_path / "hf/hub") as engine:
        with pytest.raises(ModelError, match="no chat template"):
            engine.generate("Hello")
        assert engine.generate("Hello", raw=True, max_tokens=1).text


def test_an_app_asks_fetches_and_removes_with_no_load(hub, tmp_path):
    program = """
import os, sys
from pathlib import Path
from minicpm_edge import InputError, ModelFiles
files, steps, cache = ModelFiles("org/target", draft="org/draft"), [], Path(os.environ["HF_HOME"], "hub")
size = files.size()
assert not files.is_downloaded() and not list(cache.glob("models--*"))
ModelFiles("org/target", draft="none").fetch()
assert not files.is_downloaded() and files.size() == size
files.fetch(progress=steps.append)
assert files.is_downloaded() and (steps[-1].text, steps[-1].done) == ("org/draft", steps[-1].total)
assert size == files.size() == sum(file.stat().st_size for file in cache.glob("*/blobs/*"))
try:
    ModelFiles(cache).remove()
except InputError:
    files.remove(), files.remove()
print(files.is_downloaded(), list(cache.glob("models--*")), "mlx.core" in sys.modules)"""
    assert run("-c", program, command=[sys.executable]).stdout == "False [] False\n"


def test_a_draft_goes_with_the_last_model_that_uses_it(babbler, tmp_path, monkeypatch):
    monkeypatch.setattr("minicpm_edge.checkpoint.hub.inventory.draft_for", lambda config: "org/draft")
    for number, (name, folder) in enumerate({"a": babbler.target, "b": babbler.target, "draft": babbler.draft}.items()):
        shutil.copytree(folder, tmp_path / "hub" / f"models--org--{name}" / "snapshots" / (str(number) * 40))
    for name, left in [("org/a", ["models--org--b", "models--org--draft"]), ("org/b", [])]:
        ModelFiles(name, cache_dir=tmp_path / "hub").remove()
        assert sorted(os.listdir(tmp_path / "hub")) == left


class Socks(socketserver.BaseRequestHandler):
    """A SOCKS5 proxy that leads only to the test's hub."""

    def handle(self):
        self.request.recv(3)
        self.request.sendall(b"\5\0")
        self.request.recv(300)
        self.request.sendall(b"\5\0\0\1" + bytes(6))
        self.server.used = True
        self.server.hub.finish_request(self.request, self.client_address)


@pytest.mark.parametrize("scheme", ["socks5", "socks"])
def test_a_download_goes_through_a_socks_proxy(hub, monkeypatch, scheme):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Socks) as proxy:
        proxy.hub, proxy.used = hub, False
        threading.Thread(target=proxy.serve_forever, args=(0.05,), daemon=True).start()
        monkeypatch.setenv("all_proxy", f"{scheme}://127.0.0.1:{proxy.server_address[1]}")
        run("pull", "org/target", "--draft", "none")
        proxy.shutdown()
    assert proxy.used
    assert "model.safetensors" in hub.downloads()
