"""What the service's users share, and what they do not."""

import os
import threading

import pytest

from minicpm_edge import Engine, ServiceError
from minicpm_edge.api.remote import address
from minicpm_edge.api.remote.session import RemoteSession
from minicpm_edge.cli.render.playback import telling_of_a_wait
from minicpm_edge.runtime.threads import DISK_THREAD
from minicpm_edge.service import process
from minicpm_edge.text.vocabulary import Vocabulary
from tests.hosting import hosting
from tests.pairs import SteadyCosts, edit_json, inside, traced, use_costs
from tests.terminal import invoke, until

SECRET = "The code is 4711, and nobody knows. " * 9


@pytest.fixture
def service(babbler):
    with hosting(babbler.load(), {"model": str(babbler.target), "draft": str(babbler.draft)}) as service:
        yield service


def cached(engine, prompt=SECRET):
    return engine.generate(prompt, max_tokens=1).stats.cached_tokens


def held(service):
    """All the text that the service keeps of its owner's."""
    contexts = inside(service.loaded, lambda scheduler: [context.tokens for context in scheduler.models.pool.idle])
    return "".join(map(service.loaded.detokenize, contexts))


def test_with_no_service_the_error_says_how_to_start_one():
    with pytest.raises(ServiceError, match="service start"):
        Engine.connect()


def test_the_owners_programs_share_warm_prompts_and_http_clients_get_none_of_them(service):
    with Engine.connect() as one, Engine.connect() as other:
        assert (cached(one), cached(service.loaded)) == (0, 0)
        assert min(cached(other), cached(service.loaded)) > 300
        assert cached(service.loaded, f"!{SECRET}") < 20
        assert cached(one, f"!{SECRET}") < 20
        with one.stream(f"?{SECRET}") as running:  # Nor of one that is running.
            next(event for event in running if hasattr(event, "text"))
            assert cached(service.loaded, f"?{SECRET}") < 20


def test_an_http_client_cannot_look_up_the_owners_replies(scripted):
    with hosting(scripted([f"w{n} " for n in range(9)]).load(draft="none")) as service, Engine.connect() as owner:
        use_costs(service.loaded, SteadyCosts())
        owner.generate("Go")
        assert [any(r.source == "lookup" for r in traced(engine, "Go")[1]) for engine in (service.loaded, owner)] == [
            False,
            True,
        ]


def test_several_engines_share_passes_and_give_the_tokens_of_a_loaded_one(service):
    asking = {"temperature": 1, "max_tokens": 40}
    engines = [Engine.connect() for _ in range(4)]
    endless = engines[0].stream("On")
    streams = [engine.stream("Go", seed=seed, **asking) for seed, engine in enumerate(engines)]
    assert [s.wait().tokens for s in streams] == [
        service.loaded.generate("Go", seed=s, **asking).tokens for s in range(4)
    ]
    assert endless.reply is None
    engines[0].close()
    assert endless.reply.finish_reason == "cancelled"
    assert engines[1].memory().weights > 0


def test_a_dropped_engine_finishes_its_reply_and_then_hangs_up(service):
    assert len(Engine.connect().stream("Go", max_tokens=30).wait().tokens) == 30
    until(lambda: not any(thread.name.endswith("socket") for thread in threading.enumerate()))


def test_deleting_a_chat_reaches_the_services_memory_and_its_disk(service, babbler, tmp_path):
    for text in (SECRET, "Another chat, which stays."):
        invoke("run", *babbler.flags, "--max-tokens", 3, text)
    until(lambda: DISK_THREAD.call(lambda: list((tmp_path / "data" / "prompt-cache").glob("*.safetensors"))))
    assert "4711" in held(service)
    assert service.served == 2
    invoke("run", "--delete", invoke("run", "--list", "4711").split()[0])
    assert "4711" not in held(service)
    assert "Another chat" in held(service)
    assert not list((tmp_path / "data" / "prompt-cache").glob("*.safetensors"))
    cached(service.loaded)
    invoke("run", "--delete", "all")
    assert held(service) == ""


def test_no_history_leaves_nothing_in_the_service(service, babbler, tmp_path):
    invoke("run", *babbler.flags, "--no-history", "--max-tokens", 3, SECRET)
    until(lambda: (service.served, held(service)) == (1, ""))
    assert not (tmp_path / "data" / "prompt-cache").exists()


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ([], None),
        (["--precision", "float32", "--max-concurrent", 8, "--offline", "--temperature", 1], None),
        (["--max-context", 999], "max_context"),
        (["--precision", "native"], "precision"),
        (["--draft", "none"], "draft"),
    ],
)
def test_a_command_with_other_settings_loads_its_own_and_says_so(service, babbler, capsys, monkeypatch, flags, named):
    monkeypatch.chdir(babbler.target.parent)
    assert invoke("run", "--model", "./target/", "--draft", "draft", *flags, "--max-tokens", 3, "Go")
    told = [line for line in capsys.readouterr().err.splitlines() if "service" in line]
    assert (service.served, [named in line and "loads its own" in line for line in told]) == (
        (0, [True]) if named else (1, [])
    )


def test_it_never_answers_for_another_model(yes, babbler, tmp_path, capsys, monkeypatch):
    mine = babbler.copy(tmp_path)
    with hosting(mine.load(), {"model": str(mine.target), "draft": str(mine.draft)}) as service:
        assert invoke("run", *yes.flags, "Go") == "Yes.\n"
        for wanted in ({}, {"model": str(mine.target), "adapter": "a/b"}):
            with pytest.raises(ServiceError, match="service's"):
                RemoteSession(wanted)
        with monkeypatch.context() as patched:
            patched.setattr("minicpm_edge.version.__version__", "9.9")
            invoke("run", *mine.flags, "--max-tokens", 1, "Go")
        os.utime(mine.target / "model.safetensors", (1, 1))
        invoke("run", *mine.flags, "--max-tokens", 1, "Go")
        model, version, files = [line for line in capsys.readouterr().err.splitlines() if "loads its own" in line]
        assert service.served == 0
        assert str(yes.target) in model
        assert "9.9" in version
        assert "changed" in files


def test_a_long_path_gets_a_short_socket_and_a_folder_that_others_can_write_is_refused(babbler, tmp_path, monkeypatch):
    with hosting(babbler.load()):
        assert address.socket_path().stat().st_mode & 0o777 == 0o600
    monkeypatch.setenv("MINICPM_EDGE_HOME", str(tmp_path / ("long" * 40)))
    with hosting(babbler.load()), Engine.connect() as engine:
        assert engine.tokenize("a")
    monkeypatch.setattr(address, "_MAX_PATH_BYTES", 1000)
    address.socket_path().touch()
    address.service_folder().chmod(0o777)
    with pytest.raises(ServiceError, match="only you can use"):
        Engine.connect()


@pytest.mark.parametrize("slots", [1, 4])
def test_a_question_never_waits_for_anothers_queue(babbler, slots):
    with hosting(babbler.load(max_concurrent=slots)) as service, Engine.connect() as script, Engine.connect() as person:
        rows = [script.stream(f"Row {n}", max_tokens=None if slots > 1 else 300) for n in range(12)]
        until(lambda: process.status()["requests"]["waiting"] >= 8)
        assert process.status()["requests"]["running"] <= slots
        before = sum(row.reply is not None for row in rows)
        for engine in (person, service.loaded):
            engine.generate("Quick", max_tokens=1)
        assert sum(row.reply is not None for row in rows) - before <= (0 if slots > 1 else 3)


def test_a_wait_is_said(babbler, capsys, monkeypatch):
    monkeypatch.setattr("minicpm_edge.cli.render.playback._MOMENT_SECONDS", 0)
    with babbler.load(max_concurrent=1) as engine:
        first, waiting = engine.stream("On"), telling_of_a_wait(engine.stream("Quick", max_tokens=1))
        (reader := threading.Thread(target=list, args=(waiting,))).start()
        until(lambda: "Waiting for the model" in capsys.readouterr().err)
        first.cancel()
        reader.join()


def test_the_owners_schema_is_not_compiled_for_http_clients_or_kept_after_a_deletion(service, monkeypatch):
    compiled, compile_it = [], Vocabulary._compile
    monkeypatch.setattr(Vocabulary, "_compile", lambda *given: (compiled.append(1), compile_it(*given))[1])
    with Engine.connect() as owner:
        counts = []
        for engine in (owner, owner, service.loaded, None, owner):
            engine.generate("Go", choices=["4821"]) if engine else invoke("run", "--delete", "all")
            counts.append(len(compiled))
    assert counts == [1, 1, 2, 2, 3]


@pytest.mark.parametrize("changed", ["end of turn", "template", "draft"])
def test_it_notices_any_change_to_its_files(babbler, tmp_path, changed):
    mine = babbler.copy(tmp_path)
    with hosting(mine.load(), {"model": str(mine.target), "draft": str(mine.draft)}):
        assert not process.status()["files_changed"]
        if changed == "end of turn":
            edit_json(mine.target / "config.json", eos_token_id=[1, 3, 20])
        elif changed == "template":
            (mine.target / "chat_template.jinja").write_text("Other")
        else:
            os.utime(mine.draft / "model.safetensors", (1, 1))
        assert process.status()["files_changed"]
