"""A folder that Windows closes to the user, on any system and for root too."""

import contextlib
from unittest import mock


@contextlib.contextmanager
def refusing_new_files():
    """There tempfile takes a refusal for a name that is taken, and tries the next one."""
    refusal = PermissionError(13, "Permission denied")
    with (
        mock.patch("tempfile.TemporaryFile", side_effect=AssertionError("this would hang on Windows")),
        mock.patch("pathlib.Path.touch", side_effect=refusal),
    ):
        yield
