"""The service as a process: started, killed, upgraded and installed."""

import json
import os
import platform
import plistlib
import shlex
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from minicpm_edge import Engine, ServiceError
from minicpm_edge.api.remote.address import socket_path
from minicpm_edge.service import login, process
from tests.pairs import ROOT
from tests.service.test_sharing import until
from tests.terminal import COMMAND, has_ended, invoke, run


@pytest.fixture(autouse=True)
def stopped(own_folders):
    yield
    process.stop()


def fake(tmp_path, monkeypatch, name, script):
    (tmp_path / "bin").mkdir(exist_ok=True)
    (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")


def test_a_day_in_its_life(babbler, tmp_path, monkeypatch):
    fake(tmp_path, monkeypatch, "caffeinate", f"echo $$ $@ > {tmp_path}/awake; exec sleep 600")
    (tmp_path / "config.toml").write_text(f'model = "{babbler.target}"\nport = 0\nidle_unload = 0.3\napi_key = "k"')
    assert "No service" in run("service", "status", code=3).stdout
    with ThreadPoolExecutor(2) as threads:
        starts = list(threads.map(lambda _: run("service", "start", "--draft", babbler.draft), range(2)))
    assert sorted("already running" in start.stderr for start in starts) == [False, True]
    status = json.loads(invoke("service", "status", "--json"))
    assert all(str(status[name]) in start.stdout for start in starts for name in ("process", "url", "model", "version"))
    assert httpx.get(f"{status['url']}/api/tags", trust_env=False).status_code == 401
    with pytest.raises(ServiceError, match="other flags"):
        invoke("service", "start", "--port", 1)

    until(lambda: process.status()["state"] == "unloaded" and not process.status()["memory"]["weights"])
    program = "import sys, atexit; atexit.register(lambda: print('mlx' in sys.modules)); import minicpm_edge.__main__"
    answer, imported = run(
        "run", "--max-tokens", 5, "Hush", command=[sys.executable, "-c", program]
    ).stdout.splitlines()
    assert (len(answer), imported) == (5, "False")

    with subprocess.Popen([*COMMAND, "run", "On"], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as vanishing:
        vanishing.stdout.read(1)
        until(lambda: os.path.exists(f"{tmp_path}/awake") and alive(int((tmp_path / "awake").read_text().split()[0])))
        holder, *arguments = (tmp_path / "awake").read_text().split()
        assert (process.status()["requests"]["running"], arguments) == (1, ["-i", "-w", str(status["process"])])
        vanishing.kill()
    until(lambda: process.status()["requests"] == {"running": 0, "waiting": 0, "served": 2})
    assert not alive(int(holder))
    log = invoke("service", "logs")
    assert "Hush" not in log
    assert "cancelled" in log
    assert "GET /api/tags 401" in log

    with Engine.connect() as engine:
        (chat := engine.chat()).send("Before", max_tokens=2)
        stream = chat.stream("On")
        os.kill(status["process"], signal.SIGKILL)
        with pytest.raises(ServiceError, match="has stopped"):
            list(stream)
        chat.save(tmp_path / "kept.json")
        assert run("run", "--draft", "none", "--max-tokens", 1, "Past a stale socket").stderr.count("service") == 0
        invoke("service", "start", "--draft", babbler.draft)
        assert (len(chat.send("After", max_tokens=2).tokens), len(chat.messages)) == (2, 4)
    assert [invoke("service", "stop") for _ in range(2)] == ["The service has stopped.\n", "No service is running.\n"]


def alive(number):
    try:
        os.kill(number, 0)
    except ProcessLookupError:
        return False
    return True


def test_a_start_that_fails_says_why_and_leaves_nothing(tmp_path):
    with pytest.raises(ServiceError, match=r"could not start.*absent does not exist"):
        invoke("service", "start", "--port", 0, "--model", "./absent")
    assert not process.running_process()


def test_an_upgrade_under_it(yes, tmp_path, monkeypatch):
    old = shutil.copytree(
        ROOT / "minicpm_edge", tmp_path / "old" / "minicpm_edge", ignore=shutil.ignore_patterns("demo")
    )
    with open(old / "errors.py", "a") as source:
        source.write("# Another commit.\n")
    with monkeypatch.context() as patched:
        patched.setenv("PYTHONPATH", str(old.parent))
        run(
            "service",
            "start",
            *yes.flags,
            "--port",
            0,
            "--precision",
            "float32",
            command=[sys.executable, "-P", "-m", "minicpm_edge"],
        )
    shutil.rmtree(old)
    before, body = process.status(), {"messages": [{"role": "user", "content": "Go"}], "schema": {"type": "boolean"}}
    assert httpx.post(f"{before['url']}/v1/chat/completions", json=body, trust_env=False, timeout=60).status_code == 200
    with pytest.raises(ServiceError, match="Replace it"):
        Engine.connect()
    invoke("service", "start")
    with Engine.connect() as engine:
        assert engine.generate("Go").text == "Yes."
        assert process.running_process() != before["process"]


@pytest.mark.parametrize("system", ["Darwin", "Linux"])
def test_installing(yes, tmp_path, monkeypatch, system):
    """The stand-in for the system's manager runs the command that the file names."""
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    monkeypatch.setenv("MINICPM_EDGE_HOME", str(tmp_path / "a 100% $odd 家"))
    monkeypatch.chdir(yes.target.parent)
    asked, children = [], []
    file = tmp_path / (
        "Library/LaunchAgents/minicpm-edge.plist" if system == "Darwin" else ".config/systemd/user/minicpm-edge.service"
    )

    def manager(*command, may_fail=False):
        asked.append(command[1 if system == "Darwin" else 2])
        if "bootstrap" in command:
            agent = plistlib.loads(file.read_bytes())
            assert agent["ProcessType"] == "Interactive"
            assert agent["RunAtLoad"]
            children.append(
                subprocess.Popen(
                    agent["ProgramArguments"], env=agent["EnvironmentVariables"] | {"PYTHONPATH": str(ROOT)}, cwd="/"
                )
            )
        elif command[2:4] == ("enable", "--now"):
            start = next(line for line in file.read_text().splitlines() if line.startswith("ExecStart="))
            children.append(subprocess.Popen(shlex.split(start[10:].replace("%%", "%").replace("$$", "$")), cwd="/"))

    monkeypatch.setattr("minicpm_edge.service.login._run", manager)
    flags = ["--model", "target", "--draft", "none", "--port", 0, "--api-key", "hush", "--precision", "float32"]
    assert "starts at login" in invoke("service", "install", *flags)
    assert "hush" not in file.read_text()
    with Engine.connect() as engine:
        assert engine.generate("Go").text == "Yes."
    if system == "Linux" and shutil.which("systemd-analyze"):
        assert (
            subprocess.run(["systemd-analyze", "verify", file], capture_output=True, text=True).stderr.count(file.name)
            == 0
        )
    invoke("service", "uninstall")
    assert not file.exists()
    assert children[0].wait(20) == 0
    assert asked == (
        ["enable", "bootstrap", "bootout"] if system == "Darwin" else ["daemon-reload", "enable", "disable"]
    )


def test_version_1_of_the_installed_flags_starts_it(yes):
    process.prepare_folders()
    flags = {"model": str(yes.target), "draft": "none", "port": 0, "stop": ["."], "allow_origin": ["app://*"]}
    process.log_path().with_name("installed.json").write_text(json.dumps({"version": 1, "flags": flags}))
    assert str(yes.target) in invoke("service", "start")


def test_an_install_that_the_system_refuses_leaves_nothing(yes, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    monkeypatch.setattr(login, "_BOOTOUT_SECONDS", 0)
    for manager in ("systemctl", "launchctl"):
        fake(tmp_path, monkeypatch, manager, "echo No bus >&2; exit 1")
    with pytest.raises(ServiceError, match=r"No bus.*service start"):
        invoke("service", "install", *yes.flags)
    assert not list(tmp_path.rglob("minicpm-edge.*")) + list(tmp_path.rglob("installed.json"))


def test_it_opens_no_port_and_mends_its_socket_and_a_start_loads_changed_files(yes, tmp_path, monkeypatch):
    mine = yes.copy(tmp_path)
    process.prepare_folders()
    stored = {"version": 1, "flags": {"model": str(mine.target), "draft": "none"}}
    process.log_path().with_name("installed.json").write_text(json.dumps(stored))
    monkeypatch.setenv("MINICPM_EDGE_API_KEY", "k")
    assert "Address   none" in invoke("service", "start")
    first = process.status()
    assert first["flags"] == stored["flags"] | {"api_key": "k"}
    assert psutil.Process(first["process"]).net_connections("inet") == []

    socket_path().unlink()
    assert process.status()["process"] == first["process"]

    os.utime(mine.target / "model.safetensors", (1, 1))
    assert "its files changed" in invoke("service", "status")
    assert "its files changed" not in invoke("service", "start")
    second = process.status()["process"]
    assert second != first["process"]

    shutil.rmtree(process.log_path().parent)
    until(lambda: has_ended(second))


@pytest.mark.slow
@pytest.mark.parametrize(("presses", "code"), [(1, 1), (2, 130)])
def test_ctrl_c_ends_a_run_whose_service_is_frozen(babbler, presses, code):
    invoke("service", "start", *babbler.flags)
    with subprocess.Popen([*COMMAND, "run", *babbler.flags, "On"], stdin=subprocess.DEVNULL, stdout=-1) as running:
        running.stdout.read(1)
        os.kill(process.running_process(), signal.SIGSTOP)
        for _ in range(presses):
            running.send_signal(signal.SIGINT)
            time.sleep(0.3)
        assert running.wait(30) == code


def test_a_second_install_waits_for_launchd_and_a_failure_leaves_the_first(tmp_path, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setenv("HOME", str(tmp_path))
    refusals = []

    def launchctl(*command, may_fail=False):
        if "bootstrap" in command and refusals:
            raise ServiceError(refusals.pop())

    monkeypatch.setattr(login, "_run", launchctl)
    login.install({"port": 1})
    refusals.append("The label is in use.")
    agent = login.install({"port": 2})
    assert login.installed_flags() == {"port": 2}
    monkeypatch.setattr(login, "_BOOTOUT_SECONDS", 0)
    refusals.append("Broken.")
    with pytest.raises(ServiceError, match="Broken"):
        login.install({"port": 3})
    assert login.installed_flags() == {"port": 2}
    assert agent.exists()
