"""Lists, hashes and temporarily unpacks the members of a zip that holds a whole dump.

A member is unpacked only while it is read, into the state directory.
"""

import fcntl
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

import xxhash

from carrot.engine.cancellation import raise_if_cancelled
from carrot.engine.ledger import Ledger
from carrot.errors import InputError
from carrot.extract.discovery import HIDDEN_PREFIXES
from carrot.files import get_stat_signature

MAX_MEMBER_COUNT = 100_000
MAX_UNPACKED_BYTES = 500 * 10**9
BLOCK_BYTES = 1 << 20
ENCRYPTED_FLAG = 0x1
UNPACK_DIRECTORY = "unpacked"


@dataclass(frozen=True)
class ZipMember:
    """A member is one file in a zip. `name` is its path there, with forward slashes."""

    archive_path: Path
    name: str
    info: ZipInfo

    @property
    def _display_path(self) -> Path:
        return self.archive_path / self.name

    def get_stat_signature(self) -> str:
        """Return the member's equivalent of a file's stat signature, which likewise starts with the size."""
        return f"{self.info.file_size}:{self.info.CRC}:{get_stat_signature(self.archive_path)}"

    def get_digest(self, ledger: Ledger) -> str:
        """Return the digest that the unpacked file would have. `ledger` caches it until the zip's content changes."""

        def compute_digest() -> str:
            digest = xxhash.xxh3_128()
            for block in self._read_blocks():
                digest.update(block)
            return digest.hexdigest()

        cache_key = f"member {str(self._display_path)!a}"
        return str(ledger.get_or_compute(cache_key, ledger.get_file_digest(self.archive_path), compute_digest))

    @contextmanager
    def unpack_temporarily(self, ledger: Ledger) -> Iterator[Path]:
        """Yield a private copy in the state directory, and delete it afterwards.

        Raises:
            InputError: The member is unreadable, or the block raised one. The message names the member, not the copy.
        """
        parent = ledger.create_subdirectory(ledger.directory / UNPACK_DIRECTORY)
        # The shared lock keeps `clean_up_archives` in another process from deleting the copy.
        with _lock_directory(parent, fcntl.LOCK_SH), TemporaryDirectory(dir=parent) as directory:
            # `column=value` directories are preserved, because they supply the partition columns of a Parquet file.
            member_path = PurePosixPath(self.name)
            partitions = [name for name in member_path.parent.parts if "=" in name]
            copy_path = Path(directory, *partitions, member_path.name)
            copy_path.parent.mkdir(parents=True, exist_ok=True)
            if self.info.file_size > shutil.disk_usage(parent).free:
                raise InputError(
                    f"Cannot unpack {self._display_path}: it needs {self.info.file_size:,} bytes in {parent}. "
                    "Free some disk space, or change `state_dir`."
                )
            with copy_path.open("wb") as file:
                file.writelines(self._read_blocks())
            try:
                yield copy_path
            except InputError as error:
                raise InputError(str(error).replace(str(copy_path), str(self._display_path))) from None

    def _read_blocks(self) -> Iterator[bytes]:
        path = self._display_path
        if self.info.flag_bits & ENCRYPTED_FLAG:
            raise InputError(f"{path} is encrypted. Unpack the zip, or use an extract hook.")
        # `zipfile` decompresses the other methods with no limit on memory.
        if self.info.compress_type not in (ZIP_STORED, ZIP_DEFLATED):
            raise InputError(
                f"{path} uses zip compression method {self.info.compress_type}, and only Deflate "
                "is supported. Unpack the zip, or use an extract hook."
            )
        signature = get_stat_signature(self.archive_path)
        with _translate_errors(path), _open_archive(self.archive_path.absolute(), signature).open(self.info) as stream:
            while block := stream.read(BLOCK_BYTES):
                raise_if_cancelled()
                yield block


def list_members(archive: Path) -> dict[str, ZipMember]:
    """Return the visible files of `archive` by name.

    Raises:
        InputError: The zip is damaged, exceeds a limit, or has an unsafe or duplicate name.
    """
    with _translate_errors(archive), ZipFile(archive) as file:
        entries = file.infolist()
    if len(entries) > MAX_MEMBER_COUNT:
        raise InputError(f"{archive} has {len(entries):,} members, and the limit is {MAX_MEMBER_COUNT:,}. Unpack it.")
    if (byte_count := sum(entry.file_size for entry in entries)) > MAX_UNPACKED_BYTES:
        raise InputError(
            f"{archive} unpacks to {byte_count:,} bytes, and the limit is {MAX_UNPACKED_BYTES:,}. Unpack it."
        )
    members: dict[str, ZipMember] = {}
    for entry in entries:
        # Windows PowerShell writes backslashes.
        posix_name = entry.filename.replace("\\", "/")
        path = PurePosixPath(posix_name)
        if path.is_absolute() or ".." in path.parts:
            raise InputError(
                f"{archive} has the member {entry.filename!r}, whose path leaves the archive. "
                "Create the zip again with relative paths."
            )
        is_hidden = any(part.startswith(HIDDEN_PREFIXES) for part in path.parts)
        if is_hidden or not path.parts or posix_name.endswith("/"):
            continue
        if (name := str(path)) in members:
            raise InputError(f"{archive} has two members named {name}. Create the zip again.")
        members[name] = ZipMember(archive, name, entry)
    return members


def clean_up_archives(ledger: Ledger) -> None:
    """Close the open zips, and delete the unpacked copies that a killed process did not delete."""
    _open_archive.cache_clear()
    parent = ledger.directory / UNPACK_DIRECTORY
    # The lock raises `BlockingIOError` while a running process has a copy in `parent`.
    with suppress(FileNotFoundError, BlockingIOError), _lock_directory(parent, fcntl.LOCK_EX | fcntl.LOCK_NB):
        for directory in parent.iterdir():
            shutil.rmtree(directory)


@lru_cache(maxsize=8)
def _open_archive(archive: Path, stat_signature: str) -> ZipFile:
    """Open `archive` once for all of its members. `stat_signature` invalidates the cache."""
    return ZipFile(archive)


@contextmanager
def _lock_directory(directory: Path, operation: int) -> Iterator[None]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, operation)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    """Convert the errors of `zipfile` to an `InputError` that names `path`."""
    try:
        yield
    except BadZipFile, EOFError, NotImplementedError, ValueError, zlib.error:
        raise InputError(f"Cannot read {path}: the zip is damaged or truncated. Copy it again.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
