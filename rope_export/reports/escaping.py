"""Keeping users' text as text."""


def printable(text: object) -> str:
    """Control characters are spelt out, so that a user's text cannot steer a terminal or break a format."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))
