"""A real Slurm of one node, from Debian's packages: private files, and daemons that listen on loopback only."""

import contextlib
import getpass
import os
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.features.sweep.support import wait_for

_CONFIGURATION = """
ClusterName=xcheck
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=10
MessageTimeout=30
GresTypes=npu
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=4000 Gres=npu:1
PartitionName=main Nodes=localhost Default=YES MaxTime=INFINITE State=UP
PartitionName=other Nodes=localhost MaxTime=INFINITE State=UP
"""


def ask(*command):
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


def _free_ports():
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        return first.getsockname()[1], second.getsockname()[1]


def _listening_addresses(ports):
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    local = [row[1].split(":") for row in rows if row[3] == "0A"]
    return [address for address, port in local if int(port, 16) in ports]


@contextlib.contextmanager
def running(find_program, set_variable):
    with tempfile.TemporaryDirectory(prefix="slurm-") as name, contextlib.ExitStack() as daemons:
        folder, ports = Path(name), _free_ports()
        folder.chmod(0o755)
        (folder / "slurm.conf").write_text(_CONFIGURATION.format(folder=folder, ports=ports, user=getpass.getuser()))
        (folder / "gres.conf").write_text("Name=npu Count=1 Flags=CountOnly\n")
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        set_variable("SLURM_CONF", str(folder / "slurm.conf"))
        # The daemons listen on the address of their host's name.
        as_localhost = {**os.environ, "LD_PRELOAD": "libnss_wrapper.so", "NSS_WRAPPER_HOSTNAME": "localhost"}

        def start(program, *arguments):
            log = daemons.enter_context((folder / f"{program}.out").open("wb"))
            daemon = subprocess.Popen([find_program(program), *arguments], env=as_localhost, stdout=log, stderr=log)
            daemons.callback(daemon.wait)
            daemons.callback(daemon.terminate)

        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        start("munged", "--foreground", *(f"--{flag}={folder}/munge.{suffix}" for flag, suffix in files.items()))
        try:
            wait_for((folder / "munge.socket").exists, 30)
            start("slurmctld", "-D")
            start("slurmd", "-D", "-N", "localhost")
            wait_for(lambda: ask("sinfo", "--noheader", "--format=%T") == "idle", 60)
        except AssertionError:
            raise AssertionError("\n".join(log.read_text() for log in folder.glob("*.out"))) from None
        assert _listening_addresses(ports) == ["0100007F"] * 2
        try:
            yield
        finally:
            ask("scancel", "--me")
            wait_for(lambda: not ask("squeue", "--noheader"), 60)
