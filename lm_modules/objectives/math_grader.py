"""A program that grades mathematics with math-verify. It reads a task from each line of JSON, and writes its reward.

It is a process of its own, since nothing but ending it stops arithmetic such as 9^9^9^9.
"""

import faulthandler
import json
import sys


def main() -> None:
    from math_verify import parse, verify

    results, sys.stdout = sys.stdout, sys.stderr
    parse("$1$", parsing_timeout=None)  # It builds its grammar now, outside any time limit.
    print("ready", file=results, flush=True)
    for line in sys.stdin:
        reference, text, time_limit = json.loads(line)
        # The timer is a thread that needs no lock of Python's, and it ends this process even if the trainer has died.
        faulthandler.dump_traceback_later(time_limit, exit=True)
        wanted = parse(reference, parsing_timeout=None)
        reward = float(verify(wanted, parse(text, parsing_timeout=None), timeout_seconds=None)) if wanted else None
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(reward), file=results, flush=True)


if __name__ == "__main__":
    main()
