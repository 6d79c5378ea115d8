import pytest
import yaml

from tests.commands.tiny import TINY, write_corpus
from tests.harness import cli


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LM_MODULES_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("lm_modules.commands.fit._sample", lambda *_: None)  # It takes longer than the run.


@pytest.fixture(scope="session")
def fit(tmp_path_factory):
    """Runs `fit` on a tiny model for four steps, in epochs of two."""
    folder = tmp_path_factory.mktemp("recipe")
    (folder / "tiny.yaml").write_text(yaml.safe_dump(TINY))
    command = ["fit", "--config", folder / "tiny.yaml", "--trainer.max_steps=4"]
    command += ["--data.path", write_corpus(folder / "words.txt")]
    return lambda *more, status=0: cli(*command, *more, status=status)
