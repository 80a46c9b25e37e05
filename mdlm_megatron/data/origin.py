"""Where a run's order of data begins. A checkpoint stores it, and every later step follows from it."""

from pydantic import BaseModel


class DataOrigin(BaseModel, frozen=True):
    skipped_steps: int = 0
