"""Keys and passwords are hidden in settings and in URLs."""

import pytest

from lm_modules.callbacks.core.metrics import run_settings
from lm_modules.callbacks.storage.secrets import without_secrets


def test_recorded_settings_are_plain_and_hold_no_secret(tmp_path):
    given = {
        "wandb": {"api_key": "abc", "project": "p"},
        "hf_token": "abc",
        "data": {"path": ["https://me:abc@example.org/a.txt?X-Amz-Signature=abc&part=1", tmp_path], "val_tokens": 9},
        "tokenizer": "byte",
        "plugin": object(),
    }
    assert run_settings(None, given) == {
        "wandb": {"api_key": "<hidden>", "project": "p"},
        "hf_token": "<hidden>",
        "data": {
            "path": ["https://<hidden>@example.org/a.txt?X-Amz-Signature=<hidden>&part=1", str(tmp_path)],
            "val_tokens": 9,
        },
        "tokenizer": "byte",
        "plugin": "<object>",
    }


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://AKIA:ab/c+d@bucket/run", "s3://<hidden>@bucket/run"),
        ("https://me:p@ss@example.org/a", "https://<hidden>@example.org/a"),
        ("zip://a.txt::ftp://me:pass@example.org/a.zip", "zip://a.txt::ftp://<hidden>@example.org/a.zip"),
        (
            "https://example.org/a?AWSAccessKeyId=a&password=b",
            "https://example.org/a?AWSAccessKeyId=<hidden>&password=<hidden>",
        ),
        *((url, url) for url in ("hf://datasets/owner/name@main/a.txt", "http://localhost:80/a@b", "owner/name@v1")),
    ],
)
def test_no_key_in_a_url_is_shown(url, shown):
    assert without_secrets(url) == shown
