"""From flags and configs to a settled run."""
