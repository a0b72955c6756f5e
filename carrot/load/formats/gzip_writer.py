"""Writes gzip on all cores, with one gzip member for each block. Readers treat consecutive members as one stream."""

import gzip
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import BinaryIO

from carrot.engine.cancellation import raise_if_cancelled
from carrot.engine.concurrency import get_worker_count
from carrot.files import start_writeback

# gzip's default of 6 takes several times as long, for 10% fewer bytes.
COMPRESSION_LEVEL = 2


def write_blocks(file: BinaryIO, blocks: Iterable[bytes], compress: bool) -> None:
    """Write `blocks` to `file` in order, as gzip if `compress` is true."""
    with ThreadPoolExecutor(get_worker_count()) as pool:
        if compress:
            compress_block = partial(gzip.compress, compresslevel=COMPRESSION_LEVEL)
            blocks = pool.map(compress_block, blocks, buffersize=2 * get_worker_count())
        for block in blocks:
            raise_if_cancelled()
            file.write(block)
            start_writeback(file.fileno())
