"""Train a model, or resume the run in run.dir."""

from argparse import ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a YAML file")
    parser.add_argument("overrides", metavar="key=value", nargs="*", default=[], help="such as parallel.tp=2")


def run(arguments: Namespace) -> None:
    from mdlm_megatron.parallel.signals import stop_requests

    with stop_requests(then_ignore=True):  # before the slow imports, or an early signal would kill this rank
        from mdlm_megatron.config.files import load_config
        from mdlm_megatron.parallel.job import is_lead
        from mdlm_megatron.training.start import train

        checkpoint = train(load_config(arguments.config, arguments.overrides))
    if is_lead():
        print(checkpoint)
