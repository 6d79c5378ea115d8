"""The distribution, installed without this checkout on the path."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.conftest import ROOT, missing

pytestmark = pytest.mark.slow

SOURCES = ("lm_modules", "callbacks", "configs", "cli.py", "setup.cfg", "pyproject.toml", "MANIFEST.in", "README.md")


def run(*command, **options):
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def files_in(folder):
    return {path.relative_to(folder) for pattern in ("*.py", "*.yaml") for path in folder.rglob(pattern)}


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    folder.mkdir()
    for name in SOURCES:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, folder)
    return folder


def wheel(source):
    run(sys.executable, "-m", "build", "--no-isolation", source)  # The wheel is built from the sdist.
    return next(source.glob("dist/*.whl"))


def git_url(source):
    if not shutil.which("git"):
        missing("needs git")
    run("git", "init", source)
    run("git", "add", ".", cwd=source)
    run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "All", cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_the_installed_program_trains_in_an_empty_folder(package, source, tmp_path):
    site, empty = tmp_path / "site", tmp_path / "empty"
    empty.mkdir()
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--target", site]
    run(sys.executable, "-m", "pip", "install", *options, package(source))
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"bin", "lm_modules"}
    beside = {name / path for name in map(type(ROOT), ("callbacks", "configs")) for path in files_in(ROOT / name)}
    assert files_in(site / "lm_modules") == files_in(ROOT / "lm_modules") | beside

    place = {"cwd": empty, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert (
        run(sys.executable, "-c", "import lm_modules; print(*lm_modules.__path__)", **place) == f"{site}/lm_modules\n"
    )
    assert "rwkv.yaml" in run(site / "bin" / "lm-modules", "--help", **place)
    if package is git_url:  # It has the same files, which train only once here.
        return
    output = run(site / "bin" / "lm-modules", "fit", "--config", "rwkv.yaml", "--trainer.max_steps=2", **place)
    assert "Validation loss" in output
    assert list(empty.glob("runs/rwkv-*/rwkv-0.pth"))
