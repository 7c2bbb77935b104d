"""Writing a new plugin from the templates beside this file."""

from __future__ import annotations

import re
import shutil
from pathlib import Path
from string import Template

from gems_core import __version__
from gems_core.backends.discovery import plugins
from gems_core.errors import ConfigError
from gems_core.plugin import API_VERSION

MAX_NAME_LENGTH = 40

_TEMPLATES = Path(__file__).with_name("templates")
_RESERVED = ("auto", "core", "interpreter", "portable")


def write_plugin(typed_name: str, parent: Path) -> tuple[str, Path]:
    """Write the plugin to a new folder in `parent`. Returns its backend's name and that folder."""
    name = _backend_name(typed_name)
    package = f"gems_{name}"
    words = {
        "name": name,
        "package": package,
        "distribution": package.replace("_", "-"),
        "core_version": __version__,
        "api_version": API_VERSION,
    }
    folder = parent / package
    try:
        folder.mkdir()
    except FileExistsError:
        raise ConfigError(f"{folder} exists already, and was left as it is") from None
    except OSError as error:
        raise ConfigError(f"cannot make the folder {folder}: {error.strerror}") from error
    try:
        for template in _TEMPLATES.rglob("*.template"):
            place = template.relative_to(_TEMPLATES).with_suffix("").as_posix()
            path = folder / place.replace("package", package)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(Template(template.read_text("utf-8")).substitute(words), "utf-8")
    except OSError as error:
        shutil.rmtree(folder, ignore_errors=True)
        raise ConfigError(f"cannot write to {folder}: {error.strerror}") from error
    return name, folder


def _backend_name(typed: str) -> str:
    """`typed` in lower case and without a leading ``gems-``. It must suit a package and a distribution."""
    name = re.sub(r"^gems[-_]", "", typed.strip().lower())
    if len(name) > MAX_NAME_LENGTH:
        raise ConfigError(f"a plugin's name has {MAX_NAME_LENGTH} characters at most, not {len(name)}")
    if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", name):
        raise ConfigError(
            f"{typed!r} cannot name a plugin: start with a letter, and use ASCII letters and digits "
            "with single underscores between them, as in acme or acme_x1"
        )
    if name in _RESERVED:
        raise ConfigError(f"{typed!r} cannot name a plugin: gems reserves {', '.join(_RESERVED)}")
    for plugin in plugins().found:
        if name in (plugin.name, plugin.distribution.lower().replace("-", "_").removeprefix("gems_")):
            raise ConfigError(
                f"{typed!r} cannot name a plugin: {plugin.distribution} is installed and has that name. "
                "Choose another; a plugin of any name can add kernels to an installed backend"
            )
    return name
