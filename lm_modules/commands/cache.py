"""`cache`: show or prune the cache of prepared data and downloads."""

import time
from collections import Counter

from tqdm import tqdm

from ..data.files.cache import cache_folder, delete_entry, list_entries
from ..errors import UserError
from .parsing import run_function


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
    deleted, size_so_far = [], 0
    for last_used, size, folder in list_entries():
        size_so_far += size
        is_too_old = keep_days is not None and time.time() - last_used > keep_days * 86400
        is_too_much = keep_gb is not None and size_so_far > keep_gb * 1e9
        if (is_too_old or is_too_much) and delete_entry(folder):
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
