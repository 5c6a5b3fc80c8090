"""Files on the Hugging Face Hub, addressed as `hf://owner/repo[@revision][/path]`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from trtamp.errors import InputError, MachineError, listed, one_line, printable
from trtamp.files import HUB
from trtamp.graph.other_formats import SUFFIXES, folder_advice

_USUAL = ("model.onnx", "onnx/model.onnx")
# How exporters mark a copy that is already quantized, narrowed or tuned for ONNX Runtime.
_DERIVED = re.compile(r"[_.-](quant(ized)?|optimized|O[1-4]|(bf|fp?)16|fp8|q?u?int[48]|q\d(f16)?|bnb4)(?=[_.-])", re.I)
_MOST_LISTED = 12


@dataclass(frozen=True)
class Address:
    repository: str
    revision: str | None
    path: str

    @classmethod
    def parse(cls, text: str) -> Address:
        owner, _, rest = text.removeprefix(HUB).partition("/")
        name, _, path = rest.partition("/")
        name, _, revision = name.partition("@")
        if not (owner and name):
            raise InputError(f"{text!r} names no repository. Write hf://owner/repo, or hf://owner/repo/path/to/file.")
        return cls(f"{owner}/{name}", revision or None, path.strip("/"))

    def __str__(self) -> str:
        return f"{HUB}{self.repository}{f'@{self.revision}' * bool(self.revision)}/{self.path}".removesuffix("/")

    def fetch(self) -> Path:
        """Download the file into Hugging Face's cache, or find it there."""
        from huggingface_hub import hf_hub_download

        with _reaching(self):
            return Path(hf_hub_download(self.repository, self.path, revision=self.revision))

    def fetch_beside(self, location: str) -> None:
        """A file that this one refers to. A location outside its folder is left for the reader to refuse."""
        if not (location.startswith("/") or ".." in PurePosixPath(location).parts):
            replace(self, path=str(PurePosixPath(self.path).parent / location)).fetch()


def download(address: str) -> Path:
    if not (parsed := Address.parse(address)).path:
        raise InputError(f"{address!r} names no file. Write hf://owner/repo/path/to/file.")
    return parsed.fetch()


def find_model(text: str) -> Address:
    """The ONNX file that is named, or the usual one of a repository or of a folder in it."""
    address = Address.parse(text)
    suffix = PurePosixPath(address.path).suffix.lower()
    if suffix == ".onnx":
        return address
    usual = [str(PurePosixPath(address.path, name)) for name in _USUAL]
    files = _files(address, usual)
    if address.path in files:
        if suffix in SUFFIXES:  # before gigabytes are downloaded
            raise InputError(f"{address} is not an ONNX model. {_way_out(address, files)}")
        return address
    inside = [name for name in files if PurePosixPath(name).is_relative_to(address.path)]
    if address.path and not inside:
        raise InputError(f"{replace(address, path='')} has no file or folder {address.path!r}. Check the address.")
    if not (models := _models(inside)):
        raise InputError(f"{address} has no ONNX file. {_way_out(address, files)}")
    if chosen := next((name for name in usual if name in models), models[0] if len(models) == 1 else None):
        return replace(address, path=chosen)
    raise InputError(f"{address} has several ONNX files: {listed(models, _MOST_LISTED)}. {_way_out(address, models)}")


def _models(files: Sequence[str]) -> list[str]:
    models = [name for name in files if name.lower().endswith(".onnx")]
    return [name for name in models if not _DERIVED.search(PurePosixPath(name).name)] or models


def _way_out(address: Address, files: Sequence[str]) -> str:
    if models := _models(files):
        return f"Name an ONNX file, as in {replace(address, path=models[0])}."
    return folder_advice(address.repository, files)


def _files(address: Address, usual: Sequence[str]) -> Sequence[str]:
    from huggingface_hub import HfApi, try_to_load_from_cache

    try:
        with _reaching(address):
            return sorted(HfApi().list_repo_files(address.repository, revision=address.revision))
    except MachineError:
        # The cache holds only what was downloaded, so with no network only a name that leaves no doubt will do.
        found = {name: try_to_load_from_cache(address.repository, name, revision=address.revision) for name in usual}
        if cached := [name for name, path in found.items() if isinstance(path, str)]:
            return cached
        raise


@contextmanager
def _reaching(address: Address) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except Exception as error:
        refused = isinstance(error, errors.HfHubHTTPError) and error.response.status_code < 429
        offline = isinstance(error, errors.LocalEntryNotFoundError)
        wrong = (refused or isinstance(error, errors.EntryNotFoundError | ValueError)) and not offline
        advice = "Check the address and your access to it." if wrong else "Check the network and the disk."
        raise (InputError if wrong else MachineError)(
            f"Cannot download {printable(str(address))}: {one_line(error, 240)}. {advice}"
        ) from error
