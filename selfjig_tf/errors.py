"""Errors that the user can correct."""


class SelfJigError(ValueError):
    """Invalid input or environment. The message names the cause and can be shown unchanged."""


class ImageError(SelfJigError):
    """One image cannot be decoded. The message is the reason; the code that catches it adds the file name."""


class UnreadableImageError(SelfJigError):
    """An image that the job requires cannot be read. The message names the file and the reason."""
