"""`cache`: show or prune the cache of prepared data and downloads."""

import time
from collections import Counter

from tqdm import tqdm

from ..data.files.cache import cache_folder, remove, usage
from ..errors import UserError
from .run.parsing import run_function


def cache(keep_days: float | None = None, keep_gb: float | None = None) -> None:
    """Show the cache of prepared data and downloads, or prune it. What is deleted is made again when a run needs it.

    Args:
        keep_days: Delete what no run has opened for so many days.
        keep_gb: Delete what was opened longest ago, until so many gigabytes are left. 0 empties the cache.
    """
    for name, limit in ("keep_days", keep_days), ("keep_gb", keep_gb):
        if limit is not None and not limit >= 0:
            raise UserError(f"--{name} must be at least 0, not {limit}.")
    kept: Counter[str] = Counter()
    deleted, newer = [], 0
    for used, size, folder in usage():
        newer += size
        stale = keep_days is not None and time.time() - used > keep_days * 86400
        if (stale or (keep_gb is not None and newer > keep_gb * 1e9)) and remove(folder):
            deleted.append(size)
        else:
            kept[folder.parent.name] += size
    if keep_days is not None or keep_gb is not None:
        print(f"Deleted {len(deleted):,} entries, {tqdm.format_sizeof(sum(deleted), 'B')}.")
    print(f"{cache_folder()} holds {tqdm.format_sizeof(kept.total(), 'B')}.")
    for kind, size in kept.most_common():
        print(f"  {kind:<12}{tqdm.format_sizeof(size, 'B')}")


def main(argv: list[str]) -> None:
    run_function(cache, argv)
