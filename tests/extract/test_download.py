"""The `url_file_download` task: conditional requests, retries, checksums, TLS and secrets."""

import hashlib
import subprocess

import pytest

from carrot.engine import retries
from carrot.extract import http
from tests.support.asset_project import make_load_asset, make_task_asset
from tests.support.http_server import serve_http


@pytest.fixture(autouse=True)
def disable_retry_delays(monkeypatch):
    monkeypatch.setattr(http, "RETRY", http.RETRY.new(backoff_factor=0))
    monkeypatch.setattr(retries, "INITIAL_RETRY_DELAY_SECONDS", 0)


def make_download_asset(url, **params):
    default_params = {"source_url": url, "destination_file_path": "./data/t.csv"}
    return make_task_asset("get", "url_file_download", default_params | params)


@pytest.mark.parametrize("last_modified", [None, "Mon, 01 Jan 2024 00:00:00 GMT"])
def test_download_repeats_only_when_local_or_remote_file_changes(asset_project, http_server, last_modified):
    http_server.files["/t.csv"], http_server.modified = b"n\n1\n", last_modified
    asset_project.define_assets(make_load_asset("t", "data/t.csv"), make_download_asset(f"{http_server.url}/t.csv"))
    assert asset_project.run_for_results()["get"]["metadata"]["file_size"] == 4
    assert asset_project.build_assets() == ["get"]
    assert "t is up to date" in asset_project.run("plan").stdout
    asset_project.write("data/t.csv", "edited")
    assert asset_project.build_assets() == ["get"]
    http_server.files["/t.csv"], http_server.modified = (
        b"n\n2\n",
        last_modified and last_modified.replace("2024", "2025"),
    )
    assert asset_project.build_assets() == ["get", "t"]
    assert (http_server.statuses, asset_project.read_rows("t")) == ([200, 304, 200, 200], [(2,)])


@pytest.mark.parametrize(
    ("faults", "expected_message"),
    [(["truncated"] * 3, "was interrupted"), ([500] * 5, "status 500"), ([403], "status 403")],
)
def test_download_retries_transient_errors_and_keeps_file_on_failure(
    asset_project, http_server, faults, expected_message
):
    http_server.files["/t.csv"], http_server.faults = b"n\n1\n", [503, 429, "truncated"]
    asset_project.define_assets(
        make_download_asset(f"{http_server.url.replace('//', '//me:s3cret@')}/t.csv?key=s3cret")
    )
    asset_project.run()
    http_server.files["/t.csv"] = b"n\n22\n"
    http_server.faults = faults
    message = asset_project.run_failing()
    assert expected_message in message and "s3cret" not in message and not http_server.faults
    assert [path.read_text() for path in (asset_project.directory / "data").iterdir()] == ["n\n1\n"]


def test_download_sha256_is_verified_and_matching_file_skips_request(asset_project, http_server):
    http_server.files["/t.csv"] = b"other"
    asset_project.define_assets(
        make_download_asset(f"{http_server.url}/t.csv", sha256=hashlib.sha256(b"right").hexdigest().upper())
    )
    assert "correct `sha256`" in asset_project.run_failing()
    assert not (asset_project.directory / "data/t.csv").exists()
    asset_project.write("data/t.csv", "right")
    assert (asset_project.build_assets(), asset_project.build_assets(), len(http_server.requests)) == (["get"], [], 1)


def test_download_rejects_untrusted_certificate_and_redirect_to_http(asset_project, http_server, monkeypatch):
    certificate_path = asset_project.directory / "site.pem"
    openssl_command = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
    openssl_options = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", certificate_path, "-out", certificate_path]
    subprocess.run(["openssl", *openssl_command.split(), *openssl_options], check=True, capture_output=True)
    with serve_http(certificate_path) as tls_server:
        tls_server.files["/t.csv"] = b"n\n1\n"
        asset_project.define_assets(make_download_asset(f"{tls_server.url}/t.csv"))
        assert "cannot be verified" in asset_project.run_failing()
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate_path))
        asset_project.run()
        tls_server.files["/t.csv"] = f"{http_server.url}/t.csv"
        assert "without TLS" in asset_project.run_failing()
    assert not http_server.requests


def test_download_cross_origin_redirect_drops_custom_headers(asset_project, http_server):
    with serve_http() as other_server:
        http_server.files["/t.csv"], other_server.files["/t.csv"] = f"{other_server.url}/t.csv", b"n\n1\n"
        asset_project.define_assets(make_download_asset(f"{http_server.url}/t.csv", headers={"X-Token": "s3cret"}))
        asset_project.run()
    assert ["X-Token" in server.requests[0][1] for server in (http_server, other_server)] == [True, False]


def test_download_error_shows_environment_variable_name_not_value(asset_project, http_server, monkeypatch):
    monkeypatch.setenv("TOKEN", "s3cret")
    asset_project.define_assets(make_download_asset(http_server.url + "/${TOKEN}/t.csv"))
    assert "/${TOKEN}/t.csv answered" in asset_project.run_failing()
    assert "s3cret" not in asset_project.run("status").output
