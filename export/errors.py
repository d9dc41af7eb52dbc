from sdk.errors import Error


class ExportError(Error):
    """A graph or an engine was refused, or cannot be written."""
