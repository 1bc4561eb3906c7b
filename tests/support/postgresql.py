"""A real PostgreSQL server on loopback."""

import itertools
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import quote

from adbc_driver_manager import Error
from adbc_driver_postgresql import dbapi

from tests.support.processes import Process, find_free_port

PASSWORD = "s3cr3t/p@ss"


def find_binary_directory():
    """Debian keeps the server's programs off the PATH."""
    on_path = shutil.which("initdb")
    candidates = [Path(on_path)] if on_path else sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    assert candidates, "The tests need PostgreSQL. Run scripts/install-postgresql.sh."
    return candidates[-1].resolve().parent


class PostgreSQL(Process):
    """Requires a password. It refuses to run as root, so root runs it as `nobody`, in a directory of that user."""

    def __init__(self):
        self.port = find_free_port()
        self._database_numbers = itertools.count()
        self._directory = directory = Path(tempfile.mkdtemp(prefix="sageserve-postgresql-"))
        (directory / "password").write_text(PASSWORD)
        options = {"cwd": directory}
        if os.geteuid() == 0:
            user = pwd.getpwnam("nobody")
            options |= {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
            for path in directory, directory / "password":
                os.chown(path, user.pw_uid, user.pw_gid)
        binaries = find_binary_directory()
        initdb = [binaries / "initdb", "--pgdata=data", "--username=test", "--pwfile=password", "--auth=scram-sha-256"]
        subprocess.run(
            [*initdb, "--no-sync", "--encoding=UTF8", "--locale=C"], check=True, stdout=subprocess.DEVNULL, **options
        )
        # The time zone is not UTC, so that a result that depends on it fails a test.
        settings = ["listen_addresses=127.0.0.1", "unix_socket_directories=", "fsync=off", "timezone=Asia/Tokyo"]
        command = [binaries / "postgres", "-D", "data", "-p", self.port, *(f"--{setting}" for setting in settings)]
        super().__init__(command, directory / "postgresql.log", **options)

    def get_url(self, database="postgres"):
        return f"postgresql://test:{quote(PASSWORD, safe='')}@127.0.0.1:{self.port}/{database}"

    def is_ready(self):
        try:
            execute_sql(self.get_url(), "SELECT 1")
        except Error:
            return False
        return True

    def create_database(self, script="", tables=None):
        """Return the URL of a new database. `script` is run first, and then Arrow `tables` are appended, by name."""
        name = f"test{next(self._database_numbers)}"
        execute_sql(self.get_url(), f"CREATE DATABASE {name}")
        execute_sql(url := self.get_url(name), script)
        with dbapi.connect(url, autocommit=True) as connection, connection.cursor() as cursor:
            for table_name, table in (tables or {}).items():
                cursor.adbc_ingest(table_name, table, mode="create_append")
        return url

    def kill(self):
        self.signal(signal.SIGQUIT)  # an immediate shutdown, which also ends its children and frees shared memory
        self.process.wait()

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self._directory)


def execute_sql(url, script):
    if script:
        with dbapi.connect(url, autocommit=True) as connection, connection.cursor() as cursor:
            cursor.executescript(script)
