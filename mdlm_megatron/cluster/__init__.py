"""Before a run: what it will cost, and whether the machine works."""
