"""Score trajectories exactly, and plain text by its bound."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from mdlm_megatron.cli.model_options import add_model_arguments, as_json, check_out, open_model, write_lines


def add_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("--input", metavar="F.jsonl", type=Path, required=True, help="lines with tokens and steps, tokens, or text")
    add("--out", metavar="F.jsonl", type=Path, help="default: stdout")
    add("--samples", metavar="N", type=int, default=64, help="draws per plain text (default: %(default)s)")
    add("--seed", metavar="S", type=int, default=0)
    add("--ties", choices=["isolated", "ordered"], help="default: each line's own, else the checkpoint's")
    add("--decoder", help="any_order scores trajectories under a model that was not trained for it")


def run(arguments: Namespace) -> None:
    from mdlm_megatron.data.records import read_records

    check_out(arguments.out, arguments.input)
    options = {name: getattr(arguments, name) for name in ("samples", "seed", "ties", "decoder")}
    with open_model(arguments) as model:
        write_lines(as_json(model.score_records(read_records(arguments.input), **options)), arguments.out)
