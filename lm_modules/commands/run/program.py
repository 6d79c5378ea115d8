# ruff: noqa: ANN001, ANN204
from jsonargparse import Namespace

from ..build import choose_model
from ..config import exit_with_help, parse_config
from .arguments import Arguments


class Program:  # SHIM: use config.parse_config and build.choose_model
    def __init__(self, command, argv, weights_of):
        exit_with_help(command, argv)
        self.arguments = Arguments.split(argv)
        config = parse_config(command, self.arguments.line)
        self.config = Namespace(data=config._parsed.data, weights=config.weights)
        self.choice = choose_model(config, weights_of(self))
