from .files.test_remote import SECRET, s3  # noqa: F401  # SHIM
