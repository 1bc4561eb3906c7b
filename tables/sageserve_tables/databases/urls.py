"""Parsing a database's URL. No message quotes a URL that is not valid, since any part of it may be a password."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from urllib.parse import unquote

from sageserve.errors import InvalidInputError

DATABASE_VARIABLE = "SAGESERVE_DATABASE"
_SQLITE_HEADER = b"SQLite format 3\0"
_CONNECT_TIMEOUT_SECONDS = 10
_SECRET_PARAMETER = re.compile(r"password|secret|scram_")
_HOST = r"(?:\[[^\]@/]*\]|[^:@/?,]*)(?::\d+)?"
# Stricter than libpq, whose errors quote the part of a URL that it cannot parse. +DRIVER is SQLAlchemy's.
_POSTGRESQL_URL = re.compile(
    r"(?!.*(?:\s|%00|%(?![0-9a-fA-F]{2})))postgres(?:ql)?(?:\+\w+)?://"
    r"(?:(?P<user>[^:@/?]*)(?P<password>:[^@/]*)?@)?"
    rf"(?P<address>{_HOST}(?:,{_HOST})*(?:/[^@?]*)?)"
    r"(?:\?(?P<parameters>\w+=[^&=@]*(?:&\w+=[^&=@]*)*)?)?"
)


@dataclass(frozen=True)
class DatabaseUrl:
    system: Literal["postgresql", "sqlite"]
    public: str  # with no password, for messages and files. For SQLite, the file's path.
    connection_uri: str = field(repr=False)
    has_password: bool = False


def select_database(declared: str | None, directory: Path) -> DatabaseUrl | None:
    """`declared` has priority. If it has no password, SAGESERVE_DATABASE may give the same URL with one."""
    from_environment = os.environ.get(DATABASE_VARIABLE, "")
    if not declared:
        return parse_database_url(from_environment, Path(), DATABASE_VARIABLE) if from_environment else None
    url = parse_database_url(declared, directory, "`database`")
    if url.system == "postgresql" and not url.has_password and from_environment.strip().startswith("postgres"):
        other = parse_database_url(from_environment, Path(), DATABASE_VARIABLE)
        return other if other.public == url.public else url
    return url


def parse_database_url(text: str, directory: Path, subject: str) -> DatabaseUrl:
    """The path of an SQLite file is relative to `directory`. `subject` names `text` in errors."""
    if match := _POSTGRESQL_URL.fullmatch(text.strip()):
        parameters = match["parameters"].split("&") if match["parameters"] else []
        public = [each for each in parameters if not _SECRET_PARAMETER.search(unquote(each.partition("=")[0]).lower())]
        user = match["user"] or ""
        return DatabaseUrl(
            "postgresql",
            _format_url(user, match["address"], public),
            # Of two values of a parameter, libpq takes the later.
            _format_url(
                user + (match["password"] or ""),
                match["address"],
                [f"connect_timeout={_CONNECT_TIMEOUT_SECONDS}", "fallback_application_name=sageserve", *parameters],
            ),
            has_password=bool(match["password"]) or public != parameters,
        )
    path = directory / text.removeprefix("sqlite:///")
    if os.path.isfile(path):
        return DatabaseUrl("sqlite", str(path), f"{path.resolve().as_uri()}?mode=ro")
    if re.search(r"[:@=]", text.removeprefix("sqlite:///")):
        raise InvalidInputError(
            f"{subject} is not an SQLite file or a valid PostgreSQL URL. Write it as "
            "postgresql://USER:PASSWORD@HOST:PORT/NAME, and percent-encode special characters: @ is %40 and / is %2F."
        )
    raise InvalidInputError(f"{subject} is {path}, and there is no such SQLite file.")


def is_sqlite_file(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER
    return False


def _format_url(credentials: str, address: str, parameters: list[str]) -> str:
    query = "?" + "&".join(parameters) if parameters else ""
    return f"postgresql://{credentials + '@' if credentials else ''}{address}{query}"
