"""Runs Python where it can reach nothing but itself: `python offline.py SCRIPT [ARGUMENTS]`, or `-m MODULE`.

Ray asks cloud metadata services where it is and looks up an outside address, even with its usage statistics off. So the
tests and benchmarks start it only in here: with those switched off, in a throwaway home, and in Linux namespaces that
have no network but loopback and that no process outlives. It needs `unshare` and iproute2's `ip`.
"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

SWITCHES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # a node then takes 127.0.0.1 as its address, without asking a route
    "GLOO_SOCKET_IFNAME": "lo",
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
}
SETUP = 'ip link set lo up; hostname localhost; mount --bind /dev/null /etc/resolv.conf; "$@"'
# Every Python inside imports this as it starts.
GUARD = """\
import socket

def connect(self, address, plain=socket.socket.connect):
    if isinstance(address, tuple) and address[0] not in ("127.0.0.1", "::1", "localhost"):
        with open({log!r}, "a") as log:
            log.write(f"offline: refused to connect to {{address}}\\n")
        raise OSError("there is no network here but loopback")
    plain(self, address)

socket.socket.connect = connect
"""


def _unshared(*command):
    user = ["--map-root-user"] if os.getuid() else []
    namespaces = ["--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
    return ["unshare", *user, *namespaces, "sh", "-ec", SETUP, "sh", *map(str, command)]


def is_possible():
    return bool(shutil.which("unshare")) and not subprocess.run(_unshared("true"), capture_output=True).returncode


def is_inside():
    return (
        SWITCHES.items() <= os.environ.items()
        and (Path.home() / "ray_bootstrap_config.yaml").exists()
        and socket.gethostname() == "localhost"
        and "offline-" in Path.home().name
    )


def python(*arguments, **options):
    """Takes the options of `subprocess.run`, and gives its result."""
    with tempfile.TemporaryDirectory(prefix="offline-") as home:
        # Ray asks the metadata services unless this file says how the cluster was launched.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        (log := Path(home, "refused")).touch()
        Path(home, "sitecustomize.py").write_text(GUARD.format(log=str(log)))
        kept = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy") and not k.startswith("RAY_")}
        path = os.pathsep.join(filter(None, [home, kept.get("PYTHONPATH")]))
        env = kept | SWITCHES | {"HOME": home, "TMPDIR": home, "RAY_TMPDIR": home, "PYTHONPATH": path}
        try:
            return subprocess.run(_unshared(sys.executable, *arguments), env=env, **options)
        finally:
            sys.stderr.write(log.read_text())


@contextmanager
def two_nodes():
    """Starts a Ray cluster of two nodes with a CPU each, and does not connect to it."""
    if not is_inside():
        raise SystemExit("Ray may be started only inside offline.py")
    import ray
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    cluster.add_node(num_cpus=1, object_store_memory=2**29, include_dashboard=False)
    cluster.add_node(num_cpus=1, object_store_memory=2**29)
    try:
        yield cluster
    finally:
        ray.shutdown()  # first, as a driver that loses its cluster exits with an error
        cluster.shutdown()


if __name__ == "__main__":
    sys.exit(python(*sys.argv[1:]).returncode)
