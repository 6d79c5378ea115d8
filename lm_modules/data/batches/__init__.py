"""From files to batches, in the order in which the modules import each other.

`settings` says what to read. `preparation` tokenizes it into the cache. `corpus` divides it into a training split and
held-out splits, by the rules in `holdout`. `splits` lays those out in `rows` of a sequence length, which `auto` may
choose. `loader` draws the rows and makes batches of them.
"""
