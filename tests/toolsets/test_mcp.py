"""MCP servers and their files, as they really are: one odd part costs only itself."""

import base64
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from minicpm_edge import load_tools
from minicpm_edge.cli.settings import Settings
from minicpm_edge.cli.toolbox import Toolbox
from minicpm_edge.testing import call
from minicpm_edge.toolsets.mcp_file import expanded, read_mcp_file
from minicpm_edge.toolsets.mcp_results import result_text
from tests.terminal import has_ended, run
from tests.toolsets.test_servers import mcp_file, results

ANY = {"type": "object"}


def raw(folder, name, *tools):
    tools = [{"name": tool, "inputSchema": ANY} if isinstance(tool, str) else tool for tool in tools]
    (file := folder / f"{name}.script").write_text(json.dumps({"tools": tools}))
    return [sys.executable, "-S", str(Path(__file__).with_name("raw_server.py")), str(file)]


def text(said):
    return {"type": "text", "text": said}


def blob(data, kind):
    return {"type": "resource", "resource": {"uri": "a://b", "mimeType": kind, "blob": base64.b64encode(data).decode()}}


@pytest.mark.parametrize(
    ("content", "data", "expected"),
    [
        ([text("Found 2.")], {"ids": [7, 9]}, 'Found 2.\n{"ids": [7, 9]}'),
        (None, {"ids": [7]}, '{"ids": [7]}'),
        ([text('{\n "a": 1,\n "b": 2\n}')], {"b": 2, "a": 1}, '{\n "a": 1,\n "b": 2\n}'),
        ([text("7"), text("9")], {"result": [7, 9]}, "7\n9"),
        ([text("All of it")], {"content": "All of it"}, "All of it"),
        ([blob("café".encode(), "text/plain")], None, "café"),
        ([blob(b"caf\xe9", "text/csv; charset=latin-1")], None, "café"),
        ([blob(b"{}", "application/ld+json"), blob(b"\0" * 3, "a/b")], None, "a://b:\n{}\na://b:\n[3 bytes of a/b, "),
        ([{"type": "table", "rows": [1]}], None, '{"type": "table", "rows": [1]}'),
    ],
)
def test_a_result_arrives_whole_and_once(content, data, expected):
    assert (
        result_text({"content": content, "structuredContent": data}).removesuffix("which cannot be shown]") == expected
    )


def test_odd_tools_and_odd_replies_cost_only_themselves(tmp_path):
    odd = [{"name": "bare"}, {"name": "text", "inputSchema": "a"}, {"name": "union", "inputSchema": {"anyOf": [ANY]}}]
    good = {"name": "good", "inputSchema": ANY, "annotations": 3}
    file = mcp_file(tmp_path, odd=raw(tmp_path, "odd", *odd, good, good, "a<b"))
    replies = [
        {"error": {"code": -32000, "message": "No such page"}},
        {"result": {"structuredContent": {"n": 1}}},
        {"result": {"content": [text("cut HALF here 🙂 \\ud83d")]}},
    ]
    with load_tools(mcp=file, timeout=1) as tools:
        assert [tool.name for tool in tools] == ["good"]
        assert [notice.split()[2] for notice in tools.notices] == ["bare", "text", "union", "a<b"]
        before, *answers, after = results(tools, call("good"), *(call("good", reply=r) for r in replies), call("good"))
        assert answers == [("error", "Error: No such page"), ("ok", '{"n": 1}'), ("ok", "cut \ufffd here 🙂 \\ud83d")]
        assert before == after
        assert "was stopped" in results(tools, call("good", reply=None))[0][1]
        assert (tmp_path / "odd.cancelled").exists()
        assert has_ended(before[1])


def test_over_http_a_lost_session_is_renewed_and_loopback_takes_no_proxy(tmp_path, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "socks://nowhere.invalid")
    monkeypatch.setenv("NO_PROXY", "")
    monkeypatch.setenv("no_proxy", "")
    with subprocess.Popen([*raw(tmp_path, "web", "f"), "http"], stdout=subprocess.PIPE) as server:
        try:
            file = mcp_file(tmp_path, web={"url": f"http://localhost:{int(server.stdout.readline())}/mcp"})
            with load_tools(mcp=file) as tools:
                cut = call("f", reply={"result": {"content": [text("a HALF")]}})
                assert results(tools, call("f"), cut) == [("ok", str(server.pid)), ("ok", "a \ufffd")]
        finally:
            server.kill()


def test_other_apps_files(tmp_path, monkeypatch):
    monkeypatch.delenv("UNSET", raising=False)
    (tmp_path / ".env").write_text("export KEY='a b'\nFLAG=no # A comment\n")
    (file := tmp_path / "mcp.json").write_text("""{ // A comment, and a trailing comma.
      "disabledMcpServers": ["x"], "theme": "dark",
      "mcpServers": {
        "a": {"command": ["npx", "-y"], "args": null, "env": {"FLAG": true, "N": 1}, "envFile": ".env"},
        "b": {"serverUrl": "http://h/${UNSET:-top}//${UNSET}", "disabledTools": ["rm*"], "timeout": 5, "icon": ""},
        "off": {"command": "x", "enabled": false},
        "bad": {"command": 1, "args": "-y"}, "worse": 3,
    }}""")
    entries, notices = read_mcp_file(file)
    a, b = (expanded(entry, file) for entry in entries.values())
    assert (a.command, a.args, a.env) == ("npx", ["-y"], {"KEY": "a b", "FLAG": "true", "N": "1"})
    assert b.url == "http://h/top//${UNSET}"
    assert not b.offers("rm_all")
    assert b.offers("ls")
    named = ["disabledMcpServers", "has timeout, which", "${UNSET}", "server bad", "server worse"]
    assert [word for word, notice in zip(named, notices, strict=True) if word in notice] == named


def test_a_name_depends_on_no_other_servers_start_and_never_meets_another(tmp_path):
    servers = {"a": raw(tmp_path, "a", "search", "b_c", "off"), "a_b": raw(tmp_path, "ab", "c", "search")}
    servers["a"] = {"command": servers["a"][0], "args": servers["a"][1:], "disabledTools": ["off"]}
    for broken in ({}, {"a": ["absent"]}, {"a_b": ["absent"]}):
        with load_tools(mcp=mcp_file(tmp_path, **servers | broken)) as tools:
            names = {"a": ["a_search", "a.b_c"], "a_b": ["a_b_c", "a_b_search"]}
            assert [tool.name for tool in tools] == [name for own in names if own not in broken for name in names[own]]


def test_permission_stays_with_the_server_that_it_was_given_for(tmp_path):
    def allowed(**flags):
        toolbox = Toolbox(Settings(flags))
        toolbox.close()
        return toolbox.allowed

    (other := tmp_path / "other").mkdir()
    notes, web = raw(tmp_path, "notes", "search", "list"), raw(tmp_path, "web", "search")
    theirs = (str(mcp_file(other, web=web)),)
    mcp_file(tmp_path, notes=notes)
    (tmp_path / "config.toml").write_text('mcp = "mcp.json"\nallow = ["search"]')
    assert [allowed(), allowed(mcp=theirs), allowed(mcp=theirs, allow=("search",))] == [{"search"}, set(), {"search"}]
    assert allowed(mcp=(*theirs, str(tmp_path / "mcp.json"))) == {"notes_search"}
    mcp_file(tmp_path, notes=notes, web=web)
    assert allowed(allow=("search", "list")) == {"notes_list"}
    mcp_file(tmp_path, notes=["absent"], web=web)
    assert [allowed(), allowed(allow=("web_search", "notes_list"))] == [set(), {"web_search"}]
    first = raw(tmp_path, "a", "b_c")
    for second, expected in (raw(tmp_path, "ab", "c"), {"a_b_c"}), (["absent"], set()):
        mcp_file(tmp_path, a=first, a_b=second)
        assert allowed(allow=("a_b_c",)) == expected


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("npm"), reason="Node is not installed")
def test_the_real_everything_server(tmp_path):
    run("install", "--prefix", tmp_path, "@modelcontextprotocol/server-everything", command=["npm"])
    file = mcp_file(tmp_path, everything=["npx", "-y", "@modelcontextprotocol/server-everything"])
    with load_tools(mcp=file, timeout=3) as tools:
        assert tools.notices == []
        total, weather, resource, image, links, slow, after = results(
            tools,
            call("get-sum", a=2, b=3),
            call("get-structured-content", location="Chicago"),
            call("get-resource-reference", resourceType="Blob", resourceId=2),
            call("get-tiny-image"),
            call("get-resource-links", count=2),
            call("trigger-long-running-operation", duration=60, steps=2),
            call("echo", message="租 🙂"),
        )
    assert "5" in total[1]
    assert weather[1].count("temperature") == 1
    assert "Resource 2" in resource[1]
    assert "cannot be shown" not in resource[1]
    assert "bytes of image/png" in image[1]
    assert links[1].count("[A link to") == 2
    assert "was stopped" in slow[1]
    assert after == ("ok", "Echo: 租 🙂")
