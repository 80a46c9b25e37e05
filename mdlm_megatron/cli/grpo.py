"""Improve an any-order model by GRPO, or resume the run in run.dir."""

from argparse import Namespace

from mdlm_megatron.cli.train import add_arguments as add_arguments
from mdlm_megatron.cli.train import run_config


def run(arguments: Namespace) -> None:
    run_config(arguments, grpo=True)
