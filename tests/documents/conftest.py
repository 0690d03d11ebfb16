import pytest

from minicpm_edge import read_documents


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(name, data):
        (tmp_path / name.partition(":")[0]).write_bytes(data.encode() if isinstance(data, str) else data)
        return read_documents(name)

    return read
