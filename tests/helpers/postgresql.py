"""A temporary PostgreSQL server on the loopback interface, which requires a password."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import pytest

PASSWORD = "s3cr@t/w?rd:#"  # with the characters that delimit the parts of a URL


def skip_unless(is_available, reason):
    """Skip the test, or fail it if INFLUENCE_REQUIRE_DATABASES is set, as it is in CI."""
    if not is_available:
        (pytest.fail if os.environ.get("INFLUENCE_REQUIRE_DATABASES") else pytest.skip)(reason)


@contextmanager
def start_postgresql():
    """Yield the URL of an empty database, and stop the server afterwards."""
    initdb = max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=shutil.which("initdb"))
    skip_unless(initdb, "PostgreSQL's initdb is not installed (on Debian: apt-get install postgresql)")
    skip_unless(find_spec("psycopg"), "psycopg is not installed (the postgresql extra)")
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # Only its owner can enter pytest's own temporary directory.
    with tempfile.TemporaryDirectory(prefix="postgresql-") as directory:
        if user:
            shutil.chown(directory, user)
        password_file = Path(directory, "password")
        password_file.write_text(PASSWORD)
        password_file.chmod(0o644)

        def run_program(name, *arguments):
            command = [Path(initdb).with_name(name), "-D", "data", *arguments]
            subprocess.run(command, cwd=directory, user=user, check=True, timeout=120)

        authentication = ["-U", "tester", "-A", "scram-sha-256", "--pwfile", password_file]
        run_program("initdb", *authentication, "-E", "UTF8", "--no-locale", "--no-sync")
        settings = f"-h 127.0.0.1 -p {port} -k '' -c fsync=off -c timezone=UTC"
        run_program("pg_ctl", "start", "--wait", "-l", "server.log", "-o", settings)
        try:
            yield f"postgresql://tester:{PASSWORD}@127.0.0.1:{port}/postgres"
        finally:
            run_program("pg_ctl", "stop", "--wait", "-m", "immediate")
