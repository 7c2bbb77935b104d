"""Showing text that came from a file, a device or a plugin."""


def printable(text: str) -> str:
    """`text` with an escape such as ``\\x1b`` for each character that a terminal or a file could not show."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
