"""Processes, their groups, and the pipeline. Importing this package does not import Megatron."""
