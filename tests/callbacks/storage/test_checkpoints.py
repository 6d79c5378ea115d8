"""Damage is found before a file is used."""

import json
import zipfile

import pytest
import torch

from lm_modules.callbacks import RunCheckpoint
from lm_modules.callbacks.errors import SettingError
from lm_modules.callbacks.storage.checkpoints import file_crc32, is_valid, save_file, write_manifest
from tests.callbacks.damage import flip
from tests.callbacks.strangers import fit, same_weights, saved


@pytest.mark.slow
def test_a_flipped_bit_anywhere_in_a_file_is_found_or_changes_nothing(tmp_path):
    content = {"a": torch.arange(6.0), "b": torch.ones(3)}
    save_file(content, tmp_path / "clean.pth")
    clean, found = (tmp_path / "clean.pth").read_bytes(), 0
    for place in range(len(clean)):
        path = tmp_path / f"{place}.pth"
        path.write_bytes(clean[:place] + bytes([clean[place] ^ 1 << place % 8]) + clean[place + 1 :])
        if is_valid(path):
            torch.testing.assert_close(torch.load(path, weights_only=True), content, rtol=0, atol=0)
        else:
            found += 1
    assert found > len(clean) / 3  # The rest is padding, and fields that nothing reads.


def test_a_file_of_several_blocks_is_checked_to_its_end(tmp_path):
    save_file({"a": torch.rand(700_000), "b": torch.rand(10)}, path := tmp_path / "a.pth")
    assert is_valid(path) and file_crc32(path) == zipfile.crc32(path.read_bytes())
    flip(path)
    assert not is_valid(path)


def test_files_without_checksums_and_repacked_ones_pass(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        save_file({"a": torch.rand(50)}, tmp_path / "bare.pth")
    finally:
        torch.serialization.set_crc32_options(True)
    save_file({"a": torch.rand(50)}, tmp_path / "a.pth")
    with zipfile.ZipFile(tmp_path / "a.pth") as old, zipfile.ZipFile(tmp_path / "b.pth", "w", 8) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert is_valid(tmp_path / "bare.pth") and is_valid(tmp_path / "b.pth")


def test_a_folder_is_valid_only_with_all_its_files_unchanged(tmp_path):
    shard = tmp_path / "shard"
    shard.write_bytes(b"12345")
    assert not is_valid(tmp_path)
    write_manifest(tmp_path, {"shard": file_crc32(shard)})
    assert is_valid(tmp_path)
    flip(shard, 2)
    assert not is_valid(tmp_path)
    (tmp_path / "manifest.json").write_text(json.dumps({"version": 1, "sizes": {"shard": 5}}))  # The first release's.
    assert is_valid(tmp_path)
    shard.write_bytes(b"1234")
    assert not is_valid(tmp_path)


def zero_the_pickle(path):
    content = path.read_bytes()
    path.write_bytes(content[:100] + bytes(40) + content[140:])


@pytest.mark.parametrize("damage", [flip, zero_the_pickle, lambda path: path.write_bytes(path.read_bytes()[:-30])])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, damage):
    saver = RunCheckpoint(tmp_path, every_n_steps=3)
    whole = fit(tmp_path, [saver], max_steps=6)
    damage(newest := saver.latest())
    with pytest.warns(UserWarning, match="step-6.ckpt is damaged"):
        previous = saver.latest()
    assert previous.name == "step-3.ckpt"
    assert same_weights(whole, fit(tmp_path, [saver], max_steps=6, ckpt_path=previous))
    assert saver.latest() == newest and saved(tmp_path / "earlier-1") == ["step-6.ckpt"]


def test_a_damaged_checkpoint_is_refused_when_it_is_named(tmp_path):
    fit(tmp_path, [RunCheckpoint()], max_steps=2)
    flip(path := tmp_path / "checkpoints/step-2.ckpt")
    with pytest.raises(SettingError, match="step-2.ckpt is damaged"):
        fit(tmp_path, [RunCheckpoint()], max_steps=4, ckpt_path=path)
