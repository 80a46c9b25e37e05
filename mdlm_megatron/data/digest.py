"""Names for contents."""

import hashlib


def digest_of(*parts: bytes | str | int) -> str:
    """32 hex digits. Checkpoints store these, so never change how they are made."""
    digest = hashlib.blake2b(digest_size=16)
    for part in parts:
        content = part if isinstance(part, bytes) else str(part).encode(errors="surrogateescape")
        digest.update(b"%d:" % len(content) + content)
    return digest.hexdigest()
