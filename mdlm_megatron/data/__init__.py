"""Text in, token shards on disk, and samples back out in an order that no layout changes."""
