"""How much more memory this job can take before the machine swaps, or a container or Slurm kills it."""

from collections.abc import Iterator
from pathlib import Path

# For each version of control groups: where they are, the file with a group's limit, and the key of what it holds
# besides cached files.
_VERSION_2 = ("sys/fs/cgroup", "memory.max", "anon")
_VERSION_1 = ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss")


def free_bytes(root: Path = Path("/")) -> int:
    return min([1024 * _value(root / "proc/meminfo", "MemAvailable:"), *_left_in_groups(root)])


def _left_in_groups(root: Path) -> Iterator[int]:
    """The limit may be on any group above this process's own."""
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.is_file() else ():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, held = _VERSION_1 if controllers else _VERSION_2
        own = Path(name.lstrip("/"))
        for folder in (root / mount / each for each in (own, *own.parents)):
            if (folder / limit_file).is_file() and (limit := (folder / limit_file).read_text().strip()) != "max":
                yield int(limit) - _value(folder / "memory.stat", held)


def _value(path: Path, key: str) -> int:
    """0 where a sandbox's kernel does not tell."""
    lines = map(str.split, path.read_text().splitlines() if path.is_file() else ())
    return next((int(words[1]) for words in lines if words[:1] == [key]), 0)
