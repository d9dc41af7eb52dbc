"""Every error that the SDK raises on purpose derives from `Error`."""


class Error(Exception):
    """Base class. The message gives the offending value and the remedy."""


class InputError(Error, ValueError):
    """An argument is of the wrong kind or out of range."""


class ImageError(InputError):
    """An image cannot be read."""

    def __init__(self, source: str, cause: str) -> None:
        super().__init__(source, cause)
        self.source = source
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.source}: {self.cause}"


class BundleError(Error):
    """A model bundle is missing, damaged or of the wrong kind."""


class BackendError(Error):
    """A backend cannot run here, or failed while it ran."""


class StoreError(Error):
    """A store cannot be opened, read or written."""
