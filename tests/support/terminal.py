"""Runs carrot on a pseudo-terminal."""

import os
import pty
import select
import subprocess
from contextlib import suppress

from tests.support.project import CARROT_EXECUTABLE


def run_on_terminal(project, *arguments, replies=()):
    """Run `carrot etl <arguments>`, and return the terminal output. `replies` are `(prompt, keystrokes)` pairs."""
    master_fd, slave_fd = pty.openpty()
    replies, output, answered_offset = list(replies), b"", 0
    with subprocess.Popen(
        [CARROT_EXECUTABLE, "etl", "--config", "config.yml", *arguments],
        cwd=project.directory,
        env=os.environ | {"TERM": "xterm", "COLUMNS": "120", "LINES": "40"},
        **dict.fromkeys(("stdin", "stdout", "stderr"), slave_fd),
    ) as process:
        os.close(slave_fd)
        with suppress(OSError), os.fdopen(master_fd, "r+b", buffering=0) as terminal:
            for _ in range(300):
                if select.select([terminal], [], [], 0.3)[0]:
                    output += terminal.read(1 << 16)
                # Reply only when output is idle: input that arrives before the prompt sets raw mode is discarded.
                elif replies and replies[0][0].encode() in output[answered_offset:]:
                    terminal.write(replies.pop(0)[1].encode())
                    answered_offset = len(output)
            process.kill()
    return output.decode()
