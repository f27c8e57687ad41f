"""Compiles the grammar on standard input, as a program of its own that imports nothing of kvpass.

llguidance cannot be interrupted, and a long chain of $ref overflows its stack. Neither may befall the server.
"""

import os
import sys
import threading
import time

from llguidance import LLMatcher

SECONDS = 2  # of CPU time
TOO_SLOW = 99  # as an exit status
_STACK_BYTES = 1 << 20  # far less than the server's threads have


def main() -> None:
    threading.stack_size(_STACK_BYTES)
    compiling = threading.Thread(target=LLMatcher.validate_grammar, args=[sys.stdin.read()])
    compiling.start()
    while compiling.is_alive():
        compiling.join(0.05)
        if time.process_time() > SECONDS:
            os._exit(TOO_SLOW)


if __name__ == "__main__":
    main()
