from types import SimpleNamespace

import pytest

from tests.weights.tiny import NEW_COMMIT, OLD_COMMIT


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """A function that publishes a commit of owner/name, into the hub's cache, and returns its folder."""
    root = tmp_path / "hub/models--owner--name"
    (root / "refs").mkdir(parents=True)

    def model_info(_, name, revision=None, timeout=None):
        if revision not in (OLD_COMMIT, NEW_COMMIT):
            revision = (root / "refs/main").read_text()
        folder = root / "snapshots" / revision
        names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
        return SimpleNamespace(sha=folder.name, siblings=[SimpleNamespace(rfilename=name) for name in names])

    def publish(commit, *names):
        (root / "refs/main").write_text(commit)
        (folder := root / "snapshots" / commit).mkdir(parents=True)
        for name in names:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).touch()
        return folder

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.HfApi.model_info", model_info)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    return publish


@pytest.fixture
def own_code_cache(tmp_path, monkeypatch):
    """Keep the copies that transformers makes of a model's own code out of the user's cache."""
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))


@pytest.fixture(scope="package", autouse=True)
def short_closing_sample():
    """No test here reads the text that `fit` samples at its end."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lm_modules.commands.fit.SAMPLE_TOKENS", 1)
        yield
