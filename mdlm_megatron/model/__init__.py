"""The Megatron-Core plugin: a language model that runs a `Batch`."""
