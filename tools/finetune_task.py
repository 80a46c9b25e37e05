"""Fine-tunes a tiny model on a made-up task, and checks that it answers new prompts and stops, whatever its room.

The task: given a number and some letters, write that many of them in capitals. `3badge` has the answer `BAD`.
"""

import argparse
import json
import random
import tempfile
from collections.abc import Sequence
from pathlib import Path

from mdlm_megatron import load
from mdlm_megatron.cli import main as mdlm

CONFIG = Path(__file__).parents[1] / "configs" / "tiny.yaml"
ROOMS = (1, 2, 8)
# The plain template's 19 bytes would be most of the work.
TEMPLATE = "{% for m in messages %}{{ m.content + ('=' if m.role == 'user' else eos_token) }}{% endfor %}"


def questions(letters: str, longest: int, held_out: int, count: int) -> tuple[list[str], list[str]]:
    """Those to train on, and others."""
    rng = random.Random(0)
    drawn = [str(rng.randint(1, longest)) + "".join(rng.choices(letters, k=longest)) for _ in range(count)]
    unseen = list(dict.fromkeys(drawn))[:held_out]
    return [question for question in drawn if question not in unseen], unseen


def answer(question: str) -> str:
    return question[1:][: int(question[0])].upper()


def fine_tune(folder: Path, asked: Sequence[str], seq_len: int, room: float | None, settings: Sequence[str]) -> Path:
    turns = ([{"role": "user", "content": q}, {"role": "assistant", "content": answer(q)}] for q in asked)
    (folder / "chats.jsonl").write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in turns))
    (folder / "template.jinja").write_text(TEMPLATE)
    data, run = folder / "data", folder / "run"
    options = ["--tokenizer=bytes", f"--seq-len={seq_len}", f"--chat-template={folder / 'template.jinja'}"]
    options += [] if room is None else [f"--room={room}"]
    for command in (
        ["prepare", str(folder / "chats.jsonl"), f"--out={data}", "--workers=1", *options],
        ["train", str(CONFIG), f"data.path={data}", f"run.dir={run}", *settings],
    ):
        if status := mdlm(command):
            raise SystemExit(status)
    return run


def shares_right(run: Path, unseen: Sequence[str]) -> dict[int, float]:
    """For each room, the share of answers that are exactly right and followed by the end-of-text token."""
    right = dict.fromkeys(ROOMS, 0)
    with load(run) as model:
        for room in ROOMS:
            for length in sorted({len(answer(question)) for question in unseen}):
                asked = [question for question in unseen if len(answer(question)) == length]
                results = model.generate(asked, room * (length + 1), chat=True, temperature=0)
                right[room] += sum(r["completion"] == answer(q) for q, r in zip(asked, results, strict=True))
    return {room: count / len(unseen) for room, count in right.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", metavar="key=value", nargs="*", help="as for mdlm train")
    parser.add_argument("--objective", choices=["mdlm", "any_order", "block", "causal"], default="mdlm")
    parser.add_argument("--room", type=float, help="as for mdlm prepare")
    arguments = parser.parse_args()
    seen, unseen = questions("abcdefghijkl", 5, held_out=200, count=60_000)
    name = arguments.objective
    settings = ["model.layers=2", "model.hidden=64", "model.ffn_hidden=128", "train.steps=800", "optimizer.lr=4e-3"]
    settings += [f"objective.name={name}", *["objective.block_size=4"] * (name == "block"), *arguments.settings]
    with tempfile.TemporaryDirectory() as folder:
        for room, share in shares_right(fine_tune(Path(folder), seen, 56, arguments.room, settings), unseen).items():
            print(f"{name}, {room}x the room: {share:.1%} of {len(unseen)} new prompts right, and stopped")
