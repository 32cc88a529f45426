"""Fetches a file that is named by its place on Hugging Face."""

import re
from pathlib import Path
from urllib.parse import unquote

from ..errors import InputError, TacitError

_REPOSITORY = r"(?P<repo_id>[\w.-]+/[\w.-]+)"
_FORMS = (
    re.compile(rf"hf://{_REPOSITORY}(?:@(?P<revision>[^/]+))?/(?P<filename>.+)"),
    # As copied from the browser's address bar, or from the download button.
    re.compile(
        rf"https://(?:huggingface|hf)\.co/{_REPOSITORY}/(?:blob|resolve)/(?P<revision>[^/]+)/(?P<filename>[^?#]+).*"
    ),
)


def local_path(name: str) -> Path:
    """`name` itself, or for an address, the file in Hugging Face's cache, which is downloaded the first time."""
    if not name.startswith(("hf://", "https://", "http://")):
        return Path(name).expanduser()
    match = next(filter(None, (form.fullmatch(name) for form in _FORMS)), None)
    if match is None:
        raise InputError(
            f"{name} names no file on Hugging Face. Write hf://OWNER/REPOSITORY/FILE, or download it first."
        )
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError as error:
        raise TacitError("Downloading needs a newer huggingface_hub: `pip install -U huggingface_hub`.") from error

    repository, filename = match["repo_id"], unquote(match["filename"])
    try:
        return Path(hf_hub_download(repository, filename, revision=match["revision"] and unquote(match["revision"])))
    except errors.LocalEntryNotFoundError as error:
        raise TacitError(f"Cannot reach Hugging Face, and {filename} is not cached. Check the connection.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise InputError(
            f"Hugging Face has no repository {repository} that is open to you. Check the name; if it is private or "
            "gated, accept its terms and run `hf auth login`."
        ) from error
    except (errors.EntryNotFoundError, errors.RevisionNotFoundError) as error:
        revision = match["revision"] or "main"
        raise InputError(
            f"{repository} has no file {filename} at {revision}. Copy its path from the Files tab."
        ) from error
