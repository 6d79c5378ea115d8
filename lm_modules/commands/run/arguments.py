# ruff: noqa: ANN001, ANN201, ANN206
from ..command_line import read_command_line


class Arguments:  # SHIM: use command_line.read_command_line
    @classmethod
    def split(cls, argv):
        self = cls()
        self.line = read_command_line(argv)
        self.files, self.typed = self.line.files, self.line.has_flag
        return self

    def given(self, name):
        return self.line.value(name) is not None
