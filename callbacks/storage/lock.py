from .files import FolderLock as FolderLock  # SHIM
from .files import local_folder as local_folder  # SHIM
