"""Headless Chromium with host name resolution disabled, for tests of generated pages."""

import os
import shutil
from contextlib import contextmanager

from selenium import webdriver

OFFLINE_FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--disable-dev-shm-usage"),
    "--host-resolver-rules=MAP * ~NOTFOUND",
)


@contextmanager
def open_chromium():
    """Yield a Selenium driver for a headless Chromium that records its console log."""
    driver_path = shutil.which("chromedriver")
    assert driver_path, "The tests need Chromium: apt-get install chromium chromium-driver"
    options = webdriver.ChromeOptions()
    for flag in OFFLINE_FLAGS:
        options.add_argument(flag)
    if os.geteuid() == 0:
        # Chromium's sandbox does not start as root.
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver_path)) as browser:
        yield browser
