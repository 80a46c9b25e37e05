"""One line of the doctor's report."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    status: Literal["ok", "skip", "FAIL"]
    name: str
    detail: str
    remedy: str = ""

    def __str__(self) -> str:
        return f"{self.status:<5}{self.name}: {self.detail}" + (
            f"\n       remedy: {self.remedy}" if self.remedy else ""
        )
