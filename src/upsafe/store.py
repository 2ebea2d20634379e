"""The store keeps costly work under a hash of what it depends on. Snakemake never sees it, so never deletes it."""

from pathlib import Path

from upsafe.files import write_text
from upsafe.hashing import digest, file_sha256


class Store:
    """One job's view of the store.

    The entries that the job asks for are listed in `usage_log`, which tells `upsafe clean` what to keep.
    A forced job passes the time of its launch as `not_before`: it then sees only what it has itself written, so it
    computes everything again, yet a retry still resumes, and the old work stays until its successor is whole.
    """

    def __init__(self, root: Path, usage_log: Path, not_before: float = 0) -> None:
        self._root, self._usage_log, self._not_before = root, usage_log, not_before
        self._used: list[str] = []

    def entry(self, kind: str, *depends_on: object) -> Path:
        """The folder for one piece of work. It may not exist yet."""
        name = f"{kind}/{digest(*depends_on)}"
        self._used.append(name)
        self._usage_log.parent.mkdir(parents=True, exist_ok=True)
        with self._usage_log.open("a", encoding="utf-8") as log:
            log.write(f"{name}\n")
        return self._root / name

    def holds(self, path: Path) -> bool:
        return path.is_file() and path.stat().st_mtime >= self._not_before

    def release_earlier_entries(self) -> None:
        """Called when the job has succeeded: what only its earlier runs used may now be cleaned."""
        write_text(self._usage_log, "".join(f"{name}\n" for name in self._used))


REMEMBERED_HASHES = "hashes"


def remembered_sha256(root: Path, path: Path) -> str:
    """The hash of a large file, read again only when the file has been written to. Keeps dry runs quick."""
    status = path.stat()
    memo = root / REMEMBERED_HASHES / digest(str(path.resolve()), status.st_size, status.st_ctime_ns)
    if not memo.is_file():
        write_text(memo, file_sha256(path))
    return memo.read_text(encoding="utf-8")
