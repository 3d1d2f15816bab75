"""Logdirs as people give them: local paths, and the URLs of whatever store fsspec can reach."""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, Any
from urllib.parse import unquote

# `pathlib` turns s3://bucket into s3:/bucket.
_URL = re.compile(r"(?:([a-z][a-z0-9+.-]+)://|(s3|gs):/)(.*)", re.DOTALL)
_FILE_URL = re.compile(r"file:(?://?(?:localhost|127\.0\.0\.1)(?=/)|//|(?=/))(.*)", re.DOTALL | re.IGNORECASE)
_PACKAGES = {"s3": "s3fs", "gs": "gcsfs"}


def as_logdir(logdir: Any) -> str:
    """A URL that can be served, or an absolute path, so that a later change of the working directory moves nothing."""
    if not isinstance(logdir, str | os.PathLike):
        raise TypeError(f'the logdir is a {type(logdir).__name__}; give a path, as in "logs/run1"')
    path = os.fsdecode(logdir)
    if local := _FILE_URL.fullmatch(path):  # TensorFlow's writers leave %20 as it is, and `Path.as_uri` means a space.
        path = local[1] if os.path.exists(local[1]) else unquote(local[1])
    if not path or "\0" in path:
        raise ValueError(f'the logdir {"holds a null byte" if path else "is empty"}; give a path, as in "logs/run1"')
    url = _URL.fullmatch(path)
    if url is None:
        return os.path.abspath(os.path.expanduser(path))
    scheme, place = url[1] or url[2], url[3].rstrip("/")
    if not place:
        raise ValueError(f'the logdir {path} names no bucket; give one, as in "{scheme}://bucket/logs/run1"')
    try:
        import fsspec

        fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        remedy = f"pip install {_PACKAGES[scheme]}" if scheme in _PACKAGES else f"install it ({error})"
        raise ValueError(f"the logdir {path} needs fsspec's driver for {scheme}://; {remedy}") from error
    except ValueError as error:
        raise ValueError(f"the logdir {path} has a scheme that fsspec does not know; try s3:// or gs://") from error
    return f"{scheme}://{place}"


def is_remote(logdir: str) -> bool:
    """For what `as_logdir` returns."""
    return _URL.fullmatch(logdir) is not None


def remote_store(url: str) -> tuple[Any, str]:
    """The fsspec file system and the path in it. Credentials and endpoints come from the driver's usual places."""
    import fsspec

    store, path = fsspec.core.url_to_fs(url)
    store.invalidate_cache()  # fsspec shares its file systems, and they remember listings for good.
    if store.async_impl and not threading.main_thread().is_alive():
        store.loop.set_default_executor(_InlineExecutor())
    return store, path


def upload(url: str, write: Callable[[Any, str], object]) -> None:
    """Calls `write` with the store and the path. Where directories are real, as over SFTP, it makes those that lack."""
    store, path = remote_store(url)
    try:
        write(store, path)
    except Exception:  # Each store's driver has exceptions of its own.
        if hasattr(store, "split_path"):  # It has buckets and no directories, and `makedirs` would create a bucket.
            raise
        with contextlib.suppress(Exception):
            store.makedirs(posixpath.dirname(path), exist_ok=True)
        write(store, path)


def join_path(logdir: str, *names: str) -> str:
    return posixpath.join(logdir, *(name for name in names if name != "."))


def open_file(path: str) -> IO[bytes]:
    if is_remote(path):
        store, key = remote_store(path)
        return store.open(key, "rb")
    if not os.path.isfile(path):  # Opening a pipe would wait for ever.
        raise OSError("not a regular file")
    return open(path, "rb")


def list_folder(path: str) -> tuple[list[str], list[str]]:
    """The names of its files and of its folders, in order. Both are empty if it cannot be listed."""
    try:
        if is_remote(path):
            store, key = remote_store(path)
            listed = ((each["name"].rstrip("/"), each["type"] == "directory") for each in store.ls(key, detail=True))
            entries = sorted((posixpath.basename(name), is_folder) for name, is_folder in listed if name != key)
        else:
            with os.scandir(path) as found:
                entries = sorted((entry.name, entry.is_dir()) for entry in found)
    except Exception:
        return [], []
    return [name for name, is_folder in entries if not is_folder], [name for name, is_folder in entries if is_folder]


def modified_time(path: str) -> float | None:
    """In seconds since 1970, if the store tells."""
    try:
        if not is_remote(path):
            return os.path.getmtime(path)
        store, key = remote_store(path)
        return store.modified(key).timestamp()
    except Exception:
        return None


class _InlineExecutor(ThreadPoolExecutor):
    """Python shuts thread pools down before it runs exit handlers, and a driver needs one even to connect."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Future[Any]:
        future: Future[Any] = Future()
        try:
            future.set_result(function(*arguments, **options))
        except Exception as error:
            future.set_exception(error)
        return future
