# ruff: noqa: ANN001, ANN201
from .. import build


def make_data(settings, program):  # SHIM: use build.make_data
    return build.make_data(settings, program.choice)
