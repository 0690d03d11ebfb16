"""Files of functions and MCP servers, as real processes."""

import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from minicpm_edge import InputError, ToolError, ToolResult, load_tools
from minicpm_edge.testing import ScriptedEngine, call
from tests.pairs import ROOT, marked
from tests.terminal import has_ended, run, until

AWKWARD = [sys.executable, str(Path(__file__).with_name("awkward_server.py"))]
FUNCTIONS = '''
import functools, os, subprocess, sys, time
from shutil import rmtree
from neighbour import BASE
calls = 0

class Helper: ...

def _private(): ...

@functools.cache
def add(a: int, b: int = BASE) -> int:
    """Add."""
    print("noise"); sys.stdin.read()
    return a + b

async def count():
    global calls
    return (calls := calls + 1)

def act(how: str):
    if how == "die": os._exit(3)
    if how == "exit": sys.exit(2)
    if how == "rewrite":
        try:
            file = open(__file__ + ".kept", "w"); time.sleep(600)
        finally:
            time.sleep(0.2); file.write("whole"); file.close()
    own_group = subprocess.Popen(["sleep", "600"], process_group=0, env={})
    daemon = subprocess.check_output("sleep 600 >&- & echo $!", shell=True, start_new_session=True, text=True)
    return f"{os.getpid()} {own_group.pid} {daemon}"
'''


def results(tools, *calls, **options):
    stream = ScriptedEngine(calls, "Done.").chat(tools=tools, tool_steps=1, **options).stream("Go")
    return [(event.status, event.text) for event in stream if isinstance(event, ToolResult)]


def mcp_file(folder, **servers):
    listed = {name: {"command": s[0], "args": s[1:]} if isinstance(s, list) else s for name, s in servers.items()}
    (folder / "mcp.json").write_text(json.dumps({"mcpServers": listed}), encoding="utf-8-sig")
    return folder / "mcp.json"


@pytest.fixture
def functions(tmp_path):
    (tmp_path / "neighbour.py").write_text("BASE = 10")
    (tmp_path / "mine.py").write_text(FUNCTIONS)
    return tmp_path / "mine.py"


def test_a_files_own_functions_run_apart_and_whatever_they_do_the_model_gets_the_truth(functions, monkeypatch):
    (here := functions.parent / "elsewhere").mkdir()
    (here / "json.py").write_text("raise SystemExit('the current folder ran')")
    monkeypatch.chdir(here)
    with load_tools(functions=functions, timeout=1) as tools:
        assert [tool.name for tool in tools] == ["add", "count", "act"]
        count, acts = call("count"), [call("act", how=how) for how in ("exit", "die", "rewrite", "family")]
        added, bad, *rest = results(tools, call("add", a=1), call("add", a="x"), count, acts[0], count, *acts[1:])
        first, exited, second, died, hung, (_, family) = rest
    assert (added, first, exited, second) == (("ok", "11"), ("ok", "1"), ("error", "SystemExit: 2"), ("ok", "2"))
    assert [status for status, _ in (bad, died, hung)] == ["error"] * 3
    assert "was not run" in bad[1]
    assert "process died" in died[1]
    assert "no result in 1 seconds" in hung[1]
    assert all(map(has_ended, family.split()))
    assert functions.with_suffix(".py.kept").read_text() == "whole"
    assert "has been closed" in results(tools, count)[0][1]


@pytest.mark.parametrize(
    ("source", "told"), [("x = 1\nimport absent", r"No module named 'absent' \(line 2\)"), ("x = 1", "no public")]
)
def test_a_file_that_cannot_be_used_says_why(tmp_path, source, told):
    (tmp_path / "f.py").write_text(source)
    with pytest.raises(ToolError, match=rf"f\.py could not start: .*{told}"):
        load_tools(functions=tmp_path / "f.py")


def test_no_child_outlives_a_process_that_is_killed_in_the_middle_of_a_call(functions):
    program = """
import asyncio, os, sys, threading
from minicpm_edge import load_tools
act = load_tools(functions=sys.argv[1])[-1]
print(asyncio.run(act.run({"how": "family"})), flush=True)
if not os.fork():  # It lives until the test ends it, with all that the app had open but its output.
    os.closerange(1, 3)
    while os.path.exists(sys.argv[1]): threading.Event().wait(0.1)
    os._exit(0)
threading.Timer(0.2, os.kill, (os.getpid(), 9)).start()
asyncio.run(act.run({"how": "rewrite"}))"""
    family = run("-c", program, functions, command=[sys.executable], code=-9).stdout.split()
    try:
        assert len(family) == 3
        until(lambda: all(map(has_ended, family)))
        assert functions.with_suffix(".py.kept").read_text() == "whole"
    finally:
        functions.unlink()


@pytest.mark.slow
def test_a_function_that_will_not_stop_is_killed(tmp_path):
    source = "import os, time\ndef f():\n while True:\n  try: time.sleep(9)\n  except BaseException: pass\n"
    (tmp_path / "f.py").write_text(source + "def number(): return os.getpid()")
    with load_tools(functions=tmp_path / "f.py", timeout=0.5) as tools:
        (_, number), (status, _) = results(tools, call("number"), call("f"))
        assert status == "error"
        assert has_ended(number)


def test_the_real_time_server_beside_an_awkward_one_and_one_that_is_broken(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("SECRET", "s")
    awkward = {"command": AWKWARD[0], "args": AWKWARD[1:], "env": {"GIVEN": "${env:SECRET}!"}, "autoApprove": ["act"]}
    clock, off = [sys.executable, "-m", "mcp_server_time"], {"command": "absent", "disabled": True}
    file = mcp_file(tmp_path, time=clock, awkward=awkward, gone=["absent-program"], off=off)
    with load_tools(mcp=file) as tools:
        assert [tool.name for tool in tools] == ["time_get_current_time", "time_convert_time", "awkward_act"]
        (notice,) = tools.notices
        assert "gone" in notice
        assert "no program absent-program" in notice
        noon = call("time_convert_time", source_timezone="UTC", time="12:00", target_timezone="Asia/Tokyo")
        acts = [call("awkward_act", how=how) for how in ("where", "picture", "fail", "family", "die")]
        tokyo, where, picture, failed, family, died = results(tools, noon, *acts)
        assert results(tools, acts[0], approve=lambda call: False)[0][0] == "refused"
    assert "T21:00:00+09:00" in tokyo[1]
    assert where == ("ok", f"{tmp_path} s! None")
    assert picture == ("ok", "A cat.\n[3,000 bytes of image/png, which cannot be shown]")
    assert failed[0] == "error"
    assert died[0] == "error"
    assert "out of cheese" in died[1]
    until(lambda: all(map(has_ended, family[1].split())))
    assert capfd.readouterr().err == ""


@pytest.mark.slow
def test_a_server_that_hangs_is_ended_and_started_again_and_clashing_names_get_their_servers(tmp_path):
    with load_tools(mcp=mcp_file(tmp_path, a=AWKWARD, b=AWKWARD), timeout=1) as tools:
        before, hung, after = results(tools, *(call("b_act", how=how) for how in ("family", "hang", "family")))
        until(lambda: all(map(has_ended, before[1].split())))
        assert ([tool.name for tool in tools], hung[0], after[0]) == (["a_act", "b_act"], "error", "ok")


@pytest.mark.slow
@pytest.mark.parametrize(("transport", "path"), [("streamable-http", "mcp"), ("sse", "sse?room=kitchen")])
def test_over_http_with_headers_until_the_server_goes(tmp_path, transport, path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    file = mcp_file(tmp_path, web={"url": f"http://127.0.0.1:{port}/{path}", "headers": {"X-Key": "k"}})
    with pytest.raises(ToolError, match=r"server web .* could not start"):
        load_tools(mcp=file)
    with subprocess.Popen([*AWKWARD, str(port), transport], stderr=subprocess.PIPE) as server:
        try:
            assert any(b"running on" in line for line in server.stderr)
            with load_tools(mcp=file) as tools:
                key, died, after = results(tools, *(call("act", how=how) for how in ("key", "die", "key")))
        finally:
            server.kill()
    assert key == ("ok", "k")
    assert "ended with no result" in died[1]
    assert "could not start" in after[1]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("npm"), reason="Node is not installed")
def test_the_real_filesystem_server_and_its_recipe(tmp_path, scripted):
    run("install", "--prefix", tmp_path, "@modelcontextprotocol/server-filesystem", command=["npm"])
    (notes := tmp_path / "notes").mkdir()
    (notes / "big.txt").write_text("租金 " * 500_000)
    file = mcp_file(tmp_path, files=["npx", "-y", "@modelcontextprotocol/server-filesystem", str(notes)])
    with load_tools(mcp=file) as tools:
        reads = [call("read_text_file", path=str(path)) for path in (notes / "big.txt", file)]
        big, outside = results(tools, *reads, tool_result_tokens=4)
    assert big == ("ok", "租金 租\n[Cut: these are the first 4 of 1,500,000 characters.]")
    assert outside[0] == "error"
    listing = f'<function name="list_directory"><param name="path">{notes}</param></function>'
    pair = scripted(marked(listing))
    recipe = [ROOT / "docs" / "examples" / "chat_with_files.py", file, pair.target]
    said = run(*recipe, command=[sys.executable], stdin=b"What is there?\ny\n").stdout
    assert said.index("list_directory") < said.index("big.txt")


@pytest.mark.parametrize("content", ["{", "[]", '{"mcpServers": {}}', '{"mcpServers": {"a": {"args": "-y"}}}'])
def test_a_file_that_is_no_list_of_servers_is_named_with_the_shape_that_it_should_have(tmp_path, content):
    (tmp_path / "m.json").write_text(content)
    with pytest.raises(InputError, match=r"m\.json .*It should be like"):
        load_tools(mcp=tmp_path / "m.json")
