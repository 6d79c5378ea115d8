from .files import hash_file as hash_file  # SHIM
from .store import Checksum as Checksum  # SHIM
from .store import download as download  # SHIM
from .store import split_checksum as split_checksum  # SHIM
from .store import version_of as version_of  # SHIM
