"""Identify the file system that holds a path."""

from functools import cache
from pathlib import Path

import psutil

NETWORK_TYPES = {
    *("nfs", "nfs4", "lustre", "gpfs", "beegfs", "panfs", "wekafs", "ceph", "afs"),
    *("cifs", "smb3", "smbfs", "fuse.ceph-fuse", "fuse.glusterfs", "fuse.sshfs"),
}


@cache
def get_file_system_type(path: Path) -> str:
    """Return a type such as `ext4` or `nfs4`. `path` need not exist."""
    types = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    path = path.resolve()
    return next((types[p] for p in (path, *path.parents) if p in types), "unknown")


def is_on_network(path: Path) -> bool:
    return get_file_system_type(path) in NETWORK_TYPES
