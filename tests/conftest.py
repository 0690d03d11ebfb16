import itertools
import os
import signal

# The models here are narrow, and several tests run at once.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest
from hypothesis import settings

import minicpm_edge  # It loads the BLAS, so it comes before anything that imports MLX.

# isort: split
from minicpm_edge.kernels.choice import choose_kernels
from minicpm_edge.runtime.threads import MLX_THREAD
from tests.pairs import ROOT, random_pair, scripted_pair

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# A shell starts a background job with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="session")
def compiled():
    """Here, and not inside whichever test comes first, where it would add a line and a wait."""
    choose_kernels(None, False, print, MLX_THREAD.call)


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    """No test reads or writes the user's settings and chats."""
    (tmp_path / "config.toml").touch()
    monkeypatch.setenv("MINICPM_EDGE_CONFIG", str(tmp_path / "config.toml"))
    monkeypatch.setenv("MINICPM_EDGE_HOME", str(tmp_path / "data"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.delenv("NO_COLOR", raising=False)


@pytest.fixture
def mlx_kernels(monkeypatch):
    """`native` then means what it does on a Mac."""
    monkeypatch.setenv("MINICPM_EDGE_KERNELS", "mlx")


@pytest.fixture(params=["native", "mlx"])
def either_kernels(request, monkeypatch):
    monkeypatch.setenv("MINICPM_EDGE_KERNELS", request.param)


@pytest.fixture(scope="session")
def babbler(tmp_path_factory):
    return random_pair(tmp_path_factory.mktemp("babbler"))


@pytest.fixture(scope="session")
def yes(tmp_path_factory):
    return scripted_pair(tmp_path_factory.mktemp("yes"), ["Yes", "."])


@pytest.fixture
def engine(babbler):
    with babbler.load() as loaded:
        yield loaded


@pytest.fixture
def scripted(tmp_path):
    numbers = itertools.count()
    return lambda script, **options: scripted_pair(tmp_path / f"pair{next(numbers)}", script, **options)


@pytest.fixture(scope="session")
def demo():
    try:
        loaded = minicpm_edge.Engine.load("demo", precision="float32")
    except minicpm_edge.DownloadError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))
    with loaded:
        yield loaded
