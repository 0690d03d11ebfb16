"""The limits that a container, or systemd, sets on this process. Only Linux has them."""

from collections.abc import Iterator
from pathlib import Path


def words_of(file: Path) -> list[str]:
    try:
        return file.read_text().split()
    except OSError:
        return []


def _groups(root: Path, controller: str) -> Iterator[tuple[Path, Path]]:
    """This process's control groups and all their ancestors, each as its folder in version 2 and in version 1."""
    groups = root / "sys/fs/cgroup"
    for line in words_of(root / "proc/self/cgroup"):
        own = Path(line.split(":", 2)[-1].lstrip("/"))
        yield from ((groups / group, groups / controller / group) for group in (own, *own.parents))


def cpu_quotas(root: Path) -> Iterator[float]:
    """In cores."""
    for new, old in _groups(root, "cpu"):
        for quota in (
            words_of(new / "cpu.max"),
            words_of(old / "cpu.cfs_quota_us") + words_of(old / "cpu.cfs_period_us"),
        ):
            if len(quota) == 2 and quota[0].isdigit():
                yield int(quota[0]) / int(quota[1])


def memory_limits(root: Path) -> Iterator[int]:
    """In bytes. Past `memory.high` the process is not killed, but it is all but stopped."""
    for new, old in _groups(root, "memory"):
        files = new / "memory.max", new / "memory.high", old / "memory.limit_in_bytes"
        yield from (int(word) for file in files for word in words_of(file) if word.isdigit())
