"""Stores the tokenizer in a process of its own. Here `transformers` would bring torch: seconds, and most of a GB."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mdlm_megatron.data.tokenizer_setup import store_tokenizer
from mdlm_megatron.errors import RunError, UserError

_NO_FRAMEWORK = {"USE_TORCH": "0", "USE_TF": "0", "USE_FLAX": "0", "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1"}


@contextmanager
def storing_tokenizer(source: str, owner: Path, mask_token: str | None, eos_token: str | None) -> Iterator[None]:
    """It is stored by the end of the block."""
    if source == "bytes" or "transformers" in sys.modules:
        store_tokenizer(source, owner, mask_token, eos_token)
        yield
        return
    line = [sys.executable, "-P", "-m", __name__, json.dumps([source, str(owner), mask_token, eos_token])]
    environment = os.environ | _NO_FRAMEWORK | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(line, env=environment, stdout=subprocess.PIPE) as process:
        try:
            yield
            printed, _ = process.communicate()
        finally:
            process.kill()
    if process.returncode == 2:
        raise UserError(json.loads(printed.splitlines()[-1]))
    if process.returncode:
        raise RunError(f"storing --tokenizer {source} failed with status {process.returncode}")


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends it
    name, folder, *markers = json.loads(sys.argv[1])
    try:
        store_tokenizer(name, Path(folder), *markers)
    except (UserError, OSError) as error:
        print(f"\n{json.dumps(str(error))}")
        sys.exit(2)
