"""Parses a postgresql:// URL, or a section of an INI file, to libpq's parameters. No error quotes a password."""

import configparser
import re
from contextlib import suppress

import psycopg2
from psycopg2 import extensions

from carrot.config.connections import IniSection
from carrot.errors import ConfigError, format_os_error, suggest_name


def parse_connection_url(url: str) -> dict[str, str]:
    """Return the libpq parameters of a postgresql:// URL. The `ConfigError` for an invalid URL never quotes it."""
    # libpq would take part of an unescaped password for the host or the database, and quote it in errors.
    credentials = url.removeprefix("postgresql://").rpartition("@")[0]
    if "@" not in credentials and "/" not in credentials.partition("?user=")[0].rstrip("/"):
        with suppress(psycopg2.Error):
            return dict(extensions.parse_dsn(url))
    raise ConfigError(
        "the database URL cannot be read. Write postgresql://user:password@host:5432/name, with "
        "%40 for each @, %2F for each / and %25 for each % in the user or password."
    )


def read_ini_parameters(section: IniSection) -> dict[str, str]:
    """Return the libpq parameters in one section of an ini file, or raise `ConfigError`."""
    parser, path, name = configparser.ConfigParser(interpolation=None), section.ini, section.connection_name
    try:
        parser.read_string(path.read_text("utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"cannot read {format_os_error(error)}. Correct `ini`.") from None
    except configparser.Error, UnicodeError:
        raise ConfigError(f"{path} must be UTF-8 text, with `key=value` lines under each [name] line.") from None
    if name not in parser.sections():
        raise ConfigError(f"{path} has no [{name}]. {suggest_name(name, parser.sections())}")
    # Quotes and comment characters may be part of a password.
    values = {key: text if key.endswith("password") else _parse_ini_value(text) for key, text in parser[name].items()}
    try:
        return dict(extensions.parse_dsn(extensions.make_dsn(**values)))
    except psycopg2.Error, TypeError:
        hint = "The usual ones are host, port, database, user and password."
        raise ConfigError(f"{path}: [{name}] has a key that PostgreSQL does not know. {hint}") from None


def _parse_ini_value(text: str) -> str:
    """Return `text` without its enclosing quotes and trailing comment."""
    if quoted := re.fullmatch(r"""(["'])(.*?)\1\s*(?:[#;].*)?""", text):
        return quoted[2]
    return re.split(r"\s[#;]", text)[0].strip()
