"""Exclusive locks between processes."""

import os
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout


def create_file_lock(path: Path) -> BaseFileLock:
    """Return a context manager that holds an exclusive lock on the file `path`, which is created if it is missing.

    The holder may delete the file before it releases the lock. Entering the context raises `filelock.Timeout` at once
    if another holder has the lock, and another `OSError` if the file system has no locks.
    """

    def validate_lock_file(descriptor: int) -> None:
        """Reject a lock on a file that its previous holder deleted. NFS renames such a file while it is open."""
        if not (path.exists() and os.path.samestat(path.stat(), os.fstat(descriptor))):
            raise Timeout(str(path))

    # A soft lock would outlive a killed holder and block every later job.
    return FileLock(path, blocking=False, fallback_to_soft=False, on_acquired=validate_lock_file)
