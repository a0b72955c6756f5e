"""The daemon's pid file."""

import pytest

from carrot.engine.daemon import PidFile
from carrot.errors import ConfigError


def test_pid_file_acquire_other_content_raises_and_unlocks(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("some notes")
    with pytest.raises(ConfigError, match="is not a pid file"):
        PidFile(path).acquire()
    assert PidFile(path).get_running_pid() is None
    assert path.read_text() == "some notes"
