import io
import sys

import pytest

from lm_modules import load
from lm_modules.inference import generation
from lm_modules.inference.text import Conversation, tokenizer_of
from tests.harness import cli
from tests.inference.local import OVER, save_chat_model, script


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("chat"))


def pipe(monkeypatch, content):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content), "utf-8"))


def test_from_a_pipe_each_line_is_a_turn_and_stdout_has_only_the_replies(folder, monkeypatch):
    pipe(monkeypatch, "\ufeffthe café\r\n\r\na dog".encode())
    result = cli("chat", "--weights", folder, "--system", "null", "--max_tokens", 5, "--temperature", 0)
    conversation = Conversation(load(folder), "null", 5, temperature=0)
    assert result.out == conversation.reply("the café") + "\n" + conversation.reply("a dog") + "\n"
    assert result.err.count("was cut off") == 2


def test_input_that_is_not_text_is_refused(folder, monkeypatch):
    pipe(monkeypatch, "café\n".encode("cp1252"))
    assert "not utf-8 text" in cli("chat", "--weights", folder, status=2).err


def test_at_a_terminal_ctrl_c_ends_one_reply_and_ctrl_d_the_chat(folder, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    def interrupted(*arguments):
        if (token := sample(*arguments)) is None:
            raise KeyboardInterrupt
        return token

    encode = tokenizer_of(load(folder)).encode
    script(monkeypatch, [*encode("x"), None, *encode("y"), OVER])
    sample = generation.sample
    monkeypatch.setattr(generation, "sample", interrupted)
    monkeypatch.setattr(sys, "stdin", Terminal("one\n\ntwo\n"))
    assert cli("chat", "--weights", folder).out == "x\ny\n"


def test_a_variable_that_the_template_never_reads_is_refused_before_the_first_turn(folder, monkeypatch):
    pipe(monkeypatch, b"")
    result = cli("chat", "--weights", folder, "--chat_template_kwargs.enable_thinking", "false", status=2)
    assert "no place for enable_thinking" in result.err and result.err.count("\n") == 1
