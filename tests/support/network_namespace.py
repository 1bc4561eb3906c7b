"""Run a command with only a loopback interface: `python -m tests.support.network_namespace COMMAND...`

TensorFlow's multi-worker strategy listens on the wildcard address, and no setting changes that. In the namespace,
that address is loopback alone. The command also gets its own process ids, so all that it starts ends with it.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

PREFIX = [sys.executable, "-m", "tests.support.network_namespace"]
_UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
_SET_INTERFACE_FLAGS, _INTERFACE_UP = 0x8914, 1


def is_isolated():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def count_unroutable_packets():
    """Return how often a process of the namespace has addressed anything beyond loopback."""
    names, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    ipv6_path = Path("/proc/net/snmp6")
    ipv6_counters = dict(map(str.split, ipv6_path.read_text().splitlines())) if ipv6_path.exists() else {}
    return int(values[names.index("OutNoRoutes")]) + int(ipv6_counters.get("Ip6OutNoRoutes", 0))


def run_as_init(command):
    """Return the command's exit status. The first process of a namespace must collect its orphans."""
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _INTERFACE_UP))
    process = subprocess.Popen(command)
    while (ended := os.wait())[0] != process.pid:
        pass
    return os.waitstatus_to_exitcode(ended[1])


if __name__ == "__main__":
    if os.getpid() != 1 or not is_isolated():
        os.execvp("unshare", [*_UNSHARE, *PREFIX, *sys.argv[1:]])
    sys.exit(run_as_init(sys.argv[1:]))
