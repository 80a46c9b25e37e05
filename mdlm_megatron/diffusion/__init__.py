"""The mathematics. Nothing here knows of Megatron, process groups or files."""
