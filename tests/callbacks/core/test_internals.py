"""Lightning's private names: where they may stand, and that this Lightning still has them.

What each one does is held by the tests of resuming, stopping, logging and the strategies.
"""

import ast
import importlib
import inspect
import re
import shutil
import sys
import warnings
from functools import cache
from pathlib import Path

import lightning_fabric
import pytest
import pytorch_lightning as pl

from tests.conftest import ROOT

INTERNALS = [ROOT / "callbacks/core/internals.py", *ROOT.glob("lm_modules/strategies/*internals.py")]


def private(name):
    return bool(re.fullmatch(r"_[A-Za-z]\w*", name))


@cache
def defined(path):
    return set(re.findall(r"(?:def |class |self\.|trainer\.)(_[A-Za-z]\w*)[(:, ]", path.read_text()))


@pytest.fixture(scope="module")
def lightnings():
    files = [path for package in (pl, lightning_fabric) for path in Path(package.__file__).parent.rglob("*.py")]
    return set().union(*map(defined, files))


def reached(path):
    """The private names that a file imports from Lightning, or takes from an object other than `self`."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and "lightning" in (node.module or ""):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) not in ("self", "cls"):
            names.add(node.attr)
    return set(filter(private, names))


def inherited(path):
    """The private names of Lightning's classes that a file's subclasses of them use or override."""
    text, names = path.read_text(), set()
    if not re.search(r"^class \w+\(.*(Strategy|Launcher|Callback|Module|CLI|Bar|Steps|Log|Saver|IO)", text, re.M):
        return names
    parts = path.relative_to(ROOT).with_suffix("").parts
    module = importlib.import_module(".".join(parts if parts[0] == "lm_modules" else ("lm_modules", *parts)))
    for node in ast.parse(text).body:
        if isinstance(node, ast.ClassDef) and node.name in vars(module):
            bases = [base for base in vars(module)[node.name].__mro__ if "lightning" in base.__module__]
            theirs = set().union(*(defined(Path(inspect.getfile(base))) for base in bases))
            names |= set(re.findall(r"(?:def |\bself\.)(_[A-Za-z]\w*)", ast.unparse(node))) & theirs
    return names


@pytest.mark.parametrize("path", INTERNALS, ids=lambda path: path.parent.name)
def test_lightning_has_every_private_name_that_is_used(path, lightnings):
    methods = set(re.findall(r"(?:    def |self\.)(_[a-z]\w*)", path.read_text()))
    assert (used := reached(path) | methods) and used <= lightnings, used - lightnings


@pytest.mark.slow
def test_no_other_file_uses_one(lightnings):
    files = [path for folder in ("callbacks", "lm_modules") for path in (ROOT / folder).rglob("*.py")]
    found = {
        str(path.relative_to(ROOT)): (reached(path) - defined(path)) & lightnings | inherited(path)
        for path in files
        if path not in INTERNALS and "build" not in path.parts
    }
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(("version", "warns"), [(pl.__version__, False), ("2.7.0.dev1", True), ("2.5.5", True)])
def test_a_copy_warns_on_an_untested_lightning(tmp_path, monkeypatch, version, warns):
    name = tmp_path.name
    shutil.copytree(ROOT / "callbacks", tmp_path / name)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(pl, "__version__", version)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        importlib.import_module(f"{name}.file_log")
    assert [version in str(each.message) for each in seen if "tested with" in str(each.message)] == [True] * warns
    for loaded in [loaded for loaded in sys.modules if loaded.startswith(name)]:
        del sys.modules[loaded]


@cache
def imports(path):
    """The files of the folder that one imports, in any way."""
    found = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            target = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            found |= {target / f"{alias.name}.py" for alias in node.names} if target.is_dir() else {target}
    return {each.with_suffix(".py") for each in found}


def needs(path, seen=()):
    assert path not in seen, f"A cycle: {[each.name for each in (*seen, path)]}"
    return imports(path).union(*(needs(each, (*seen, path)) for each in imports(path)))


def test_no_import_goes_round_and_epoch_weights_need_no_other_callback():
    needed = {path.name: needs(path) for path in (ROOT / "callbacks").glob("[!_]*.py")}
    assert {path.name for path in needed["epoch_checkpoint.py"] if path.parent.name == "callbacks"} == {"errors.py"}
