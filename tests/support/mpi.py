"""Debian's two MPI libraries."""

import os
import subprocess
from pathlib import Path

import pytest

from .tiers import needs

FAMILIES = ["openmpi", "mpich"]
LIBRARIES = {"openmpi": "libmpi.so.40", "mpich": "libmpi.so.12"}


class Mpi:
    def __init__(self, family, folder):
        needs("MPI")
        self.family, self.folder = family, folder
        # Shared memory alone, so that no test opens a port on the network.
        # Over TCP, MPICH 4.0 now and then hangs in MPI_Finalize, traced or not.
        self.env = {
            "OMPI_MCA_rmaps_base_oversubscribe": "1",
            "OMPI_MCA_btl": "self,vader",
            "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
            "OMPI_MCA_pml": "ob1",
            "OMPI_MCA_oob_tcp_if_include": "lo",
            "OMPI_MCA_mpi_yield_when_idle": "1",
            "UCX_TLS": "self,posix",
            # By name, since a rank in another user namespace may not open its peer's /proc/PID/fd.
            "UCX_POSIX_USE_PROC_LINK": "n",
            "MPI4PY_LIBMPI": LIBRARIES[family],
        }
        if family == "mpich":
            # mpi4py's wheel wants the library under the name that MPICH's own build gives it.
            (folder / "libmpi.so.12").symlink_to(next(Path("/usr/lib").glob("*/libmpich.so.12")))
            self.env["LD_LIBRARY_PATH"] = str(folder)
        if os.geteuid() == 0:
            self.env |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}

    def run(self, ranks):
        return [
            f"mpirun.{self.family}",
            *(["-iface", "lo"] if self.family == "mpich" else []),
            "-n",
            str(ranks),
        ]

    def build(self, source, *flags):
        compiler = "mpif90" if source.suffix == ".f90" else "mpicc"
        output = self.folder / "-".join([source.name.replace(".", "_"), *flags])
        if not output.exists():
            command = [f"{compiler}.{self.family}", "-O1", "-g", *flags, source, "-o", output]
            subprocess.run(command, check=True, cwd=self.folder)
        return output


@pytest.fixture(scope="session", params=FAMILIES)
def mpi(request, tmp_path_factory):
    return Mpi(request.param, tmp_path_factory.mktemp(request.param))
