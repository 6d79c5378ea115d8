import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"

os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["WANDB_MODE"] = "offline"
os.environ["MASTER_ADDR"] = "127.0.0.1"
if "PYTEST_XDIST_WORKER" in os.environ:  # The workers already fill the cores.
    os.environ.setdefault("OMP_NUM_THREADS", "1")


def missing(reason):
    """Skip a test for something that a user's clone may lack. CI has everything, so there it is a failure."""
    (pytest.fail if os.environ.get("LM_MODULES_NO_SKIPS") else pytest.skip)(reason)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def shared():
    """The folder of reference values and corpora beside the checkout."""
    if not (SHARED / "reference").is_dir():
        missing("needs the reference files in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def hub():
    """A function from a hub model's name to its local folder."""

    def download(name):
        from huggingface_hub import snapshot_download

        try:
            return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
        except Exception as error:
            missing(f"needs {name} from the Hugging Face hub ({type(error).__name__})")

    return download


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep prepared data out of the user's own cache."""
    os.environ["LM_MODULES_CACHE"] = str(tmp_path_factory.mktemp("cache"))
