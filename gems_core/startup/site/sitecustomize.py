"""``gems run`` puts this folder on ``PYTHONPATH``, so each Python under it starts by running this file.

torch's entry point does nothing in a Python without gems, under ``TORCH_DEVICE_BACKEND_AUTOLOAD=0`` (which
torch_npu sets), or in a program that never imports torch. This file covers those. It runs in any version
of Python 3, and before the script's folder is on the path, so it imports as little as it can.
"""

import os
import sys

_STARTED_BY_GEMS_RUN = os.environ.get("_GEMS_RUN_PID") == str(os.getpid())
_warned = False


def _has_gems() -> bool:
    global _warned
    try:
        __import__("gems_core.startup")
    except Exception as error:
        if not _warned:
            _warned = True
            sys.stderr.write(
                "gems: not enabled: " + sys.executable + " cannot import gems (" + str(error) + ")\n"
            )
        return False
    return True


class TorchWatcher:
    """An import finder that finds nothing. It only notices that torch is importing its own parts."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if not name.startswith("torch.") or not os.environ.get("GEMS_ENABLE"):
            return
        if getattr(getattr(sys.modules.get("torch"), "__spec__", None), "_initializing", False):
            if not _warned and _has_gems():
                sys.modules["gems_core.startup"].autoload()
            elif _STARTED_BY_GEMS_RUN and os.environ.get("_GEMS_RUN_REQUIRED"):
                sys.exit(2)


def _start() -> None:
    sys.meta_path.insert(0, TorchWatcher())
    reports = os.environ.get("GEMS_REPORT") or os.environ.get("GEMS_VERIFY")
    # The first Python of a run speaks for all of it, even if it never imports torch.
    speaks = os.environ.get("GEMS_ENABLE") and reports and not os.environ.get("_GEMS_RUN_LOG")
    if (_STARTED_BY_GEMS_RUN and reports) or speaks:
        if _has_gems():
            from gems_core.startup.enabling import report_at_exit

            report_at_exit()
    elif _STARTED_BY_GEMS_RUN:
        _has_gems()


sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
_start()
# Hand over to the sitecustomize that this one hides. If there is none, `site` expects the ImportError.
del sys.modules["sitecustomize"]
__import__("sitecustomize")
