"""Check the installation, the kernels and the collectives on this hardware."""

from argparse import ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    keys = "parallel.tp, parallel.pp, parallel.dp, run.device, train.compile, fp8.recipe"
    parser.add_argument("overrides", metavar="key=value", nargs="*", default=[], help=keys)


def run(arguments: Namespace) -> None:
    from mdlm_megatron.cluster.doctor import doctor

    doctor(arguments.overrides)
