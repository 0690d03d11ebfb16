"""The API's tests run on both sides of its seam, unless they are marked as `local`."""

from contextlib import ExitStack

import pytest

from minicpm_edge import Engine
from tests.hosting import hosting
from tests.pairs import Folders


def pytest_generate_tests(metafunc):
    if {"babbler", "scripted", "wild"} & set(metafunc.fixturenames) and not metafunc.definition.get_closest_marker(
        "local"
    ):
        metafunc.parametrize("side", ["loaded", "connected"], indirect=True)


@pytest.fixture(autouse=True)
def side(request, tmp_path_factory, monkeypatch):
    """When connected, each pair that a test loads gets a service of its own."""
    load = Folders.load

    def connected(pair, **options):
        monkeypatch.setenv("MINICPM_EDGE_HOME", str(tmp_path_factory.mktemp("home")))
        service = stack.enter_context(hosting(load(pair, **options)))
        engine = Engine.connect()
        engine.hosted = service.loaded
        return engine

    with ExitStack() as stack:
        if getattr(request, "param", None) == "connected":
            monkeypatch.setattr(Folders, "load", connected)
        yield
