"""`python -m lm_modules`."""

import sys

from .commands.main import main

sys.exit(main())
