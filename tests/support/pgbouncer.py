"""A real PgBouncer in transaction mode, on loopback, in front of the tests' PostgreSQL server."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.daemon import wait_until
from tests.support.postgres import PASSWORD

CONFIG = """\
[databases]
* = host=127.0.0.1 port={server_port}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = plain
auth_file = users.txt
pool_mode = transaction
default_pool_size = {pool_size}
server_round_robin = 1
query_wait_timeout = 20
"""


def is_listening(port):
    """Return whether the loopback `port` accepts a connection."""
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def run_pgbouncer(server, pool_size):
    """Yield a function that turns a URL of `server` into the pooler's URL for that database."""
    program = shutil.which("pgbouncer", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))
    assert program, "These tests need PgBouncer. On Debian: apt-get install pgbouncer"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as directory:
        config = CONFIG.format(server_port=server.port, port=port, pool_size=pool_size)
        Path(directory, "pgbouncer.ini").write_text(config)
        Path(directory, "users.txt").write_text(f'"carrot" "{PASSWORD}"\n')
        # PgBouncer does not run as root.
        account = {"user": "nobody"} if os.geteuid() == 0 else {}
        if account:
            shutil.chown(directory, "nobody")
        with subprocess.Popen([program, "-q", "pgbouncer.ini"], cwd=directory, **account) as process:
            try:
                wait_until(lambda: is_listening(port))
                yield lambda url: url.replace(f":{server.port}/", f":{port}/")
            finally:
                process.kill()
