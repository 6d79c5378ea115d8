"""Ways to damage a file, and to fill a disk."""

import resource
import zipfile
from contextlib import contextmanager


def flip(path, place=None):
    """Flip one bit: by default in the largest tensor, which leaves the file loadable."""
    content = bytearray(path.read_bytes())
    if place is None:
        with zipfile.ZipFile(path) as archive:
            tensors = (record for record in archive.infolist() if "/data/" in record.filename)
            largest = archive.read(max(tensors, key=lambda record: record.file_size))
        place = content.index(largest) + len(largest) // 2
    content[place] ^= 1
    path.write_bytes(content)


@contextmanager
def room_for(size):
    """Make the kernel refuse to grow a file beyond `size`, which is how a full disk looks to a writer."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        yield lambda *_: resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
