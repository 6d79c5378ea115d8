"""The `lm-modules` program, for use from a checkout."""

import sys

from lm_modules.commands.main import main

if __name__ == "__main__":
    sys.exit(main())
