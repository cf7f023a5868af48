"""The one exception and the one warning that autopar raises."""


class AutoparError(Exception):
    """Something that autopar was given cannot be used. The message names the cause and the fix."""


class AutoparWarning(UserWarning):
    """The result is right, but comes by a slower path than it could."""
