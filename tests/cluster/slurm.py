"""Talks to the cluster of tools/slurm_cluster.py."""

import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED", "NODE_FAIL")
AWKWARD = "a b'c\"d $(touch hacked) `touch hacked` $HOME %j 100% #é\r\n#SBATCH --nodes=9\n*"


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@dataclass
class Queued:
    id: str
    folder: Path

    @property
    def log(self):
        path = self.folder / f"job-{self.id}.log"
        return path.read_text() if path.exists() else ""

    def field(self, name):
        return call("squeue", "--noheader", "--states=all", f"--jobs={self.id}", f"--Format={name}:500")

    def until(self, condition, seconds=600):
        deadline = time.monotonic() + seconds
        while True:
            state = self.field("State")
            if condition():
                return
            assert state not in ENDED and time.monotonic() < deadline, (state, self.log)
            if state == "PENDING" and self.field("Reason") == "BeginTime":  # a requeued job would wait two minutes
                time.sleep(1)
                subprocess.run(["scontrol", "update", f"job={self.id}", "StartTime=now"], capture_output=True)
            time.sleep(0.2)

    def end(self):
        """The final state, and how often the job was requeued."""
        self.until(lambda: self.field("State") in ENDED)
        return self.field("State"), int(self.field("RestartCnt"))


def preempt():
    call("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")
