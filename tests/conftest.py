import gc
import os
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
HUB_SUFFIXES = (".json", ".jinja", ".txt", ".safetensors")

os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["WANDB_MODE"] = "offline"
os.environ["MASTER_ADDR"] = "127.0.0.1"
if "PYTEST_XDIST_WORKER" in os.environ:  # The workers already fill the cores.
    os.environ.setdefault("OMP_NUM_THREADS", "1")

# A full collection visits every object of torch and transformers, which takes a third of a second.
gc.set_threshold(50_000)


if "standin" in sys.modules:  # tests/test_standin.py has started this process.
    from benchmarks import standin_kernels

    standin_kernels.install()


def missing(reason):
    """Skip a test for something that a user's clone may lack. CI has everything, so there it is a failure."""
    (pytest.fail if os.environ.get("LM_MODULES_NO_SKIPS") else pytest.skip)(reason)


def pytest_collection_modifyitems(items):
    """A fast path that falls back gives the right results, so its test would pass without having run it."""
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.filterwarnings("error:.*is not usable"))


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
        from huggingface_hub import hf_hub_download, model_info

        try:  # File by file, since a caching proxy may not serve the tree that `snapshot_download` asks for.
            files = [each.rfilename for each in model_info(name).siblings if "/" not in each.rfilename]
            paths = [hf_hub_download(name, file) for file in files if file.endswith(HUB_SUFFIXES)]
            return Path(paths[0]).parent
        except Exception as error:
            if getattr(getattr(error, "response", None), "status_code", None) in (403, 404):
                pytest.skip(f"the Hugging Face hub does not serve {name}")
            missing(f"needs {name} from the Hugging Face hub ({type(error).__name__})")

    return download


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    """A store that fails is tried again as often as ever, without the waits."""
    if retries := sys.modules.get("lm_modules.callbacks.storage.retries"):
        monkeypatch.setattr(retries, "RETRY_WAITS", [0] * len(retries.RETRY_WAITS))


@pytest.fixture(autouse=True)
def own_models_of_transformers():
    """Importing fla puts its Mamba, which needs a GPU, in the place of transformers'. References need the latter."""
    if "fla.models" in sys.modules:
        from transformers import CONFIG_MAPPING, MambaConfig

        CONFIG_MAPPING.register("mamba", MambaConfig, exist_ok=True)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep prepared data out of the user's own cache."""
    os.environ["LM_MODULES_CACHE"] = str(tmp_path_factory.mktemp("cache"))
