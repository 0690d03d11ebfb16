"""How many threads run, given a made-up /proc and /sys."""

import os

import pytest

from minicpm_edge import InputError
from minicpm_edge.kernels.cpu.cores import thread_count

SIBLINGS = {f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 8},{n % 8 + 8}\n" for n in range(16)}
NEW, OLD = {"proc/self/cgroup": "0::/pods/mine\n"}, {"proc/self/cgroup": "4:cpu,cpuacct:/docker/abc\n3:memory:/\n"}


def speeds(name, *values):
    return {f"sys/devices/system/cpu/cpu{n}/{name}": f"{value}\n" for n, value in enumerate(values)}


# Two fast cores, four efficient ones and two for idling; then a board with four large cores and four little ones.
LAPTOP = speeds("cpufreq/cpuinfo_max_freq", *[4_800_000] * 2, *[3_800_000] * 4, *[2_500_000] * 2)
BOARD = speeds("cpu_capacity", *[414] * 4, *[1024] * 4) | speeds("cpufreq/cpuinfo_max_freq", *[18] * 4, *[24] * 4)


@pytest.mark.parametrize(
    ("allowed", "files", "expected"),
    [
        (range(6), {}, 6),
        (range(8), LAPTOP, 6),
        ([6, 7], LAPTOP, 2),
        (range(8), BOARD, 4),
        (range(16), SIBLINGS, 8),
        ([0, 1, 8, 10], SIBLINGS, 3),
        (range(16), NEW | {"sys/fs/cgroup/pods/mine/cpu.max": "max 100000\n"}, 16),
        (range(16), NEW | {"sys/fs/cgroup/pods/mine/cpu.max": "20000 100000\n"}, 1),
        (range(16), NEW | {"sys/fs/cgroup/pods/mine/cpu.max": "8 1", "sys/fs/cgroup/pods/cpu.max": "25 10"}, 2),
        (range(2), NEW | {"sys/fs/cgroup/cpu.max": "400000 100000\n"}, 2),
        (
            range(16),
            OLD | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "400", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100"},
            4,
        ),
        (
            range(16),
            OLD | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100"},
            16,
        ),
    ],
)
def test_threads_follow_the_cores_that_are_allowed(tmp_path, monkeypatch, allowed, files, expected):
    monkeypatch.delenv("MINICPM_EDGE_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(allowed))
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert thread_count(tmp_path) == expected


def test_the_count_can_be_set(monkeypatch):
    monkeypatch.setenv("MINICPM_EDGE_THREADS", "7")
    assert thread_count() == 7
    for bad in ("0", "-1", "two", "1000"):
        monkeypatch.setenv("MINICPM_EDGE_THREADS", bad)
        with pytest.raises(InputError, match="MINICPM_EDGE_THREADS"):
            thread_count()
