"""Opens a compressed table file as a stream of its uncompressed bytes."""

import lzma
import shutil
import zlib
from collections.abc import Iterator
from compression import zstd
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import IO
from zipfile import BadZipFile, ZipFile, ZipInfo

import pyarrow as pa

from carrot.engine.cancellation import raise_if_cancelled
from carrot.errors import InputError
from carrot.extract.readers.formats import ARROW_CODECS, COMPRESSED_SUFFIXES

# What zipfile raises for a corrupt archive or member, besides OSError.
ZIP_ERRORS = (BadZipFile, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError)
COPY_BLOCK_BYTES = 1 << 20
NON_TABLE_PREFIXES = (".", "~$", "readme", "license", "licence")


def is_compressed(path: Path) -> bool:
    """Return whether `path` has the extension of a supported compression format, including `.zip`."""
    return path.suffix.lower() in COMPRESSED_SUFFIXES


def find_table_member(archive: ZipFile, path: Path) -> ZipInfo:
    """Return the only file of the archive at `path` that is not hidden, a README or a license."""
    members = [
        member
        for member in archive.infolist()
        if not member.is_dir() and not PurePosixPath(member.filename).name.lower().startswith(NON_TABLE_PREFIXES)
    ]
    if len(members) != 1:
        raise InputError(f"{path} is not an archive of one table: it holds {len(members):,} files. Unpack it.")
    return members[0]


def open_uncompressed(path: Path, file: IO[bytes], stack: ExitStack) -> IO[bytes]:
    """Return a stream of the uncompressed bytes of `file`, which was opened from `path`.

    Each `read(size)` expands only about `size` bytes. `stack` closes what is opened here.
    """
    suffix = path.suffix.lower()
    if suffix == ".zip":
        archive = stack.enter_context(ZipFile(file))
        member = find_table_member(archive, path)
        try:
            file = stack.enter_context(archive.open(member))
        except RuntimeError:
            raise InputError(f"{path} is encrypted, or uses an unsupported compression method. Unpack it.") from None
        suffix = PurePosixPath(member.filename).suffix.lower()
    if suffix in ARROW_CODECS:
        file = pa.CompressedInputStream(file, ARROW_CODECS[suffix])
    return file


def get_uncompressed_name(path: Path) -> str:
    """Return the name of the file that the compressed file at `path` holds."""
    if path.suffix.lower() != ".zip":
        return path.stem
    with ZipFile(path) as archive:
        member = PurePosixPath(find_table_member(archive, path).filename)
    return member.stem if member.suffix.lower() in ARROW_CODECS else member.name


@contextmanager
def decompress_temporarily(path: Path, suffix: str) -> Iterator[Path]:
    """Yield a private uncompressed copy of `path`, for a format that cannot be streamed.

    Raises:
        InputError: The copy would take over half of the free space, or the caller raised one.
            The message names `path` and not the copy.
    """
    with TemporaryDirectory() as directory:
        copy_path = Path(directory, f"table{suffix}")
        max_bytes = shutil.disk_usage(directory).free // 2
        with ExitStack() as stack, path.open("rb") as file, copy_path.open("wb") as output:
            stream = open_uncompressed(path, file, stack)
            while data := stream.read(COPY_BLOCK_BYTES):
                raise_if_cancelled()
                if output.tell() + len(data) > max_bytes:
                    raise InputError(
                        f"{path} unpacks to over {max_bytes:,} bytes, half of the free space in "
                        f"{copy_path.parent.parent}. Unpack it, or set TMPDIR."
                    )
                output.write(data)
        try:
            yield copy_path
        except InputError as error:
            raise InputError(str(error).replace(str(copy_path), str(path))) from None
