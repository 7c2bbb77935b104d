"""``build.py wait|detach LIBRARY COMMAND...``: compile once, however many processes ask.

It is a script without torch, so that it starts at once. A failure leaves a ``.log`` beside the library.
"""

import fcntl
import os
import subprocess
import sys
from pathlib import Path


def build(library: Path, command: list[str]) -> None:
    log, draft = library.with_suffix(".log"), library.with_suffix(f".{os.getpid()}.draft")
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if library.exists() or log.exists():
            return
        try:
            subprocess.run([*command, "-o", str(draft)], capture_output=True, check=True)
            draft.replace(library)
        except subprocess.CalledProcessError as failure:
            log.write_bytes(failure.stderr)
        except OSError as error:
            log.write_text(str(error))


if __name__ == "__main__":
    mode, path, *words = sys.argv[1:]
    if mode == "detach":
        if os.fork():
            sys.exit()
        os.setsid()
    build(Path(path), words)
