"""The bytes behind an image's URL, from the places that the operator allows and no others."""

import asyncio
import base64
import binascii
import os
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import unquote, urlsplit

from headrace.config.engine import EngineConfig
from headrace.errors import StartupError

MOST_BYTES = 32 * 2**20
MOST_REDIRECTS = 5
FETCH_SECONDS = 10
REDIRECTS = (301, 302, 303, 307, 308)
MOST_DOWNLOADS = 32  # at once, for all requests and models; the others wait their turn

_downloads = threading.Semaphore(MOST_DOWNLOADS)


class BadImage(Exception):
    """The message completes "Image 1 ..."."""


def check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise BadImage(f"is larger than the limit of {MOST_BYTES >> 20} MiB")


class Sources:
    def __init__(self, config: EngineConfig) -> None:
        self._hosts = {_host(domain) for domain in config.allowed_media_domains}
        self._folder: Path | None = None
        if config.allowed_local_media_path:
            given = config.allowed_local_media_path
            folder = os.path.expanduser(given)  # noqa: PTH111 (pathlib's calls raise on odd names)
            if not os.path.isdir(folder):  # noqa: PTH112
                raise StartupError(f"allowed_local_media_path={given!r} is not a folder.")
            self._folder = Path(folder).resolve()

    def read(self, url: str) -> bytes:
        """Blocks for as long as a download takes."""
        scheme = url[:6].partition(":")[0].lower()
        if scheme == "data":
            return _read_data(url)
        if scheme == "file":
            return self._read_file(url)
        if scheme in ("http", "https"):
            # The caller's thread may have a loop, as in a notebook.
            with _downloads, ThreadPoolExecutor(1) as thread:
                return thread.submit(asyncio.run, self._download(url)).result()
        raise BadImage("must be given as a data:, http:, https: or file: URL")

    def _read_file(self, url: str) -> bytes:
        if self._folder is None:
            raise BadImage(
                "is a local file, and allowed_local_media_path is not set. Send a data: URL"
            )
        try:
            parts = urlsplit(url)
            path = Path(os.path.realpath(unquote(parts.path)))
            if parts.netloc not in ("", "localhost") or not path.is_relative_to(self._folder):
                raise BadImage("is not inside allowed_local_media_path")
            # Opening a named pipe would wait for its writer.
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
            try:
                if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                    raise BadImage("is not a plain file")
                with os.fdopen(descriptor, "rb", closefd=False) as file:
                    data = file.read(MOST_BYTES + 1)
            finally:
                os.close(descriptor)
        except (OSError, ValueError) as error:
            raise BadImage(f"cannot be read: {getattr(error, 'strerror', error)}") from None
        check_size(len(data))
        return data

    async def _download(self, address: str) -> bytes:
        import aiohttp
        from yarl import URL

        try:
            url = URL(address)  # the host is checked as the client itself reads it
            async with asyncio.timeout(FETCH_SECONDS), aiohttp.ClientSession() as session:
                for hop in range(MOST_REDIRECTS + 1):
                    if url.scheme not in ("http", "https") or url.raw_host not in self._hosts:
                        place = f"{url.scheme}://{url.host or ''}"
                        raise BadImage(
                            f"{'redirects to' if hop else 'is at'} {place}, which is not among "
                            "allowed_media_domains. Send a data: URL"
                        )
                    async with session.get(url, allow_redirects=False) as response:
                        if response.status in REDIRECTS and "Location" in response.headers:
                            url = url.join(URL(response.headers["Location"]))
                            continue
                        if response.status != 200:
                            raise BadImage(f"cannot be fetched: the status is {response.status}")
                        check_size(response.content_length or 0)
                        data = bytearray()
                        async for piece in response.content.iter_any():
                            data += piece
                            check_size(len(data))
                        return bytes(data)
        except TimeoutError:
            raise BadImage(f"was not fetched within {FETCH_SECONDS} seconds") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise BadImage(f"cannot be fetched: {str(error)[:200]}") from None
        raise BadImage(f"redirects more than {MOST_REDIRECTS} times")


def _read_data(url: str) -> bytes:
    """The media type is passed over: clients often get it wrong, and the bytes tell."""
    header, _, text = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise BadImage("must have the form data:image/png;base64,...")
    check_size(len(text) // 2)  # before it is copied; line breaks do not count in the end
    text = "".join(unquote(text).split()).rstrip("=")
    check_size(len(text) * 3 // 4)
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), b"-_", validate=True)
    except (binascii.Error, ValueError):
        raise BadImage("is not valid base64") from None


def _host(domain: str) -> str | None:
    from yarl import URL

    try:
        if "*" not in domain and domain:
            return URL.build(scheme="http", host=domain.strip("[]")).raw_host
    except ValueError:
        pass
    raise StartupError(
        f"allowed_media_domains holds {domain!r}. Give whole host names, such as "
        "images.example.com, with no scheme, port or wildcard."
    )
