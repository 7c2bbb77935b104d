"""The errors and warnings that gems raises on its own account."""


class GemsError(RuntimeError):
    """Base of every error below."""


class ConfigError(GemsError, ValueError):
    """An argument or environment variable holds a value that gems does not accept."""


class BackendError(GemsError):
    """The named backend cannot run here, or a plugin's declaration is at fault."""


class FallbackError(GemsError):
    """No kernel can serve a call, and the fallback policy is ``error``."""


class NoKernelError(FallbackError, NotImplementedError):
    """No kernel can serve a call, and the device has no stock kernel to fall back on."""


class SimulationError(GemsError):
    """A kernel broke a rule of the hardware that it was simulated on."""


class VerificationError(GemsError):
    """A kernel's result differs from the reference by more than rounding explains."""


class IndexRangeError(GemsError, IndexError):
    """An index that was checked on the host is out of range. Nothing has been launched."""


class GemsWarning(UserWarning):
    """Something that gems worked around, such as a call left to stock PyTorch."""


def one_line(error: BaseException) -> str:
    """Its message, after the name of its type unless it is gems' own."""
    message = " ".join(str(error).split())
    return message if isinstance(error, GemsError) else f"{type(error).__name__}: {message}"
