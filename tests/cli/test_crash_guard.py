"""`CliProject.run_cli` fails the test if the command raises an unexpected exception."""

import pytest

from carrot.extract.shell_command import ShellCommandTask
from tests.support.asset_project import make_shell_asset


def test_crash_guard_unexpected_exception_fails_despite_expected_status(asset_project, monkeypatch):
    def raise_key_error(task, context):
        raise KeyError

    monkeypatch.setattr(ShellCommandTask, "run", raise_key_error)
    asset_project.define_assets(make_shell_asset("command", "true"))
    with pytest.raises(AssertionError, match="KeyError"):
        asset_project.run(status=1)
