"""Runs a script in bash, with `mdlm` answered by this process; or only finds its `mdlm` commands."""

import contextlib
import io
import itertools
import re
import shlex
import shutil
import socket
import subprocess
from pathlib import Path

# All that a script can start. So a block that lacks its mark fails, and never installs or submits anything.
PROGRAMS = ("cat", "cp", "head", "ls", "mkdir", "tail")
_PRELUDE = """
set -euo pipefail
mdlm() {{
  local status printed
  printf '%s\\0' "$#" "$PWD" "$@" >&{channel}
  read -r -d '' status <&{channel}
  IFS= read -r -d '' printed <&{channel}
  printf %s "$printed"
  return "$status"
}}
"""


def run_script(script, mdlm, programs):
    """`mdlm(arguments)` returns an exit status. `programs` is a folder for the script's PATH."""
    programs.mkdir(exist_ok=True)
    for name in PROGRAMS:
        if not (programs / name).exists():
            (programs / name).symlink_to(shutil.which(name))
    ours, theirs = socket.socketpair()
    line = [shutil.which("bash"), "-c", _PRELUDE.format(channel=theirs.fileno()) + script]
    with ours, ours.makefile("rb") as channel:
        with theirs:
            bash = subprocess.Popen(
                line, env={"PATH": str(programs)}, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]
            )
        try:
            while count := _word(channel):
                folder, *arguments = (_word(channel) for _ in range(1 + int(count)))
                with contextlib.chdir(Path(folder)), contextlib.redirect_stdout(io.StringIO()) as printed:
                    status = mdlm(arguments)
                ours.sendall(f"{status}\0{printed.getvalue().replace('\0', '')}\0".encode())
            return bash.wait()
        finally:
            bash.kill()
            bash.wait()


def _word(channel):
    return b"".join(itertools.takewhile(b"\0".__ne__, iter(lambda: channel.read(1), b""))).decode()


def commands_in(script):
    """The arguments of each `mdlm`, also under `srun`, `sbatch --wrap` or `torchrun`. A variable stands for 0."""
    for line in re.sub(r"\$\w+", "0", script.replace("\\\n", " ")).splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars="|&;<>")
        lexer.whitespace_split = True
        words = list(lexer)
        for index, word in enumerate(words):
            if word == "mdlm" or words[index - 1 : index + 1] == ["-m", "mdlm_megatron"]:
                yield list(itertools.takewhile(lambda word: not re.fullmatch("[|&;<>]+", word), words[index + 1 :]))
            elif re.search(r"\bmdlm ", word):
                yield from commands_in(word)
