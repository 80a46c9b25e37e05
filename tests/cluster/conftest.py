import getpass
import os
import tempfile
from pathlib import Path

import pytest

from tests.cluster.slurm import call
from tools import slurm_cluster


@pytest.fixture(scope="session")
def cluster():
    if missing := slurm_cluster.missing():
        reason = f"needs {', '.join(missing)}: apt-get install slurmctld slurmd slurm-client munge"
        (pytest.fail if os.environ.get("MDLM_REQUIRE_SLURM") else pytest.skip)(reason)
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder:  # a socket's path must be short
        conf = slurm_cluster.start(Path(folder))
        try:
            yield conf
        finally:
            slurm_cluster.stop(Path(folder))


@pytest.fixture
def slurm(cluster, monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_", "SQUEUE_", "SCANCEL_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("SLURM_CONF", str(cluster))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    monkeypatch.chdir(tmp_path)
    yield
    call("scancel", f"--user={getpass.getuser()}")
