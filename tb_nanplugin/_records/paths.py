"""Logdirs as people give them: local paths, and the URLs of whatever store fsspec can reach."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

# `pathlib` turns s3://bucket into s3:/bucket.
_URL = re.compile(r"(?:([a-z][a-z0-9+.-]+)://|(s3|gs):/)(.*)", re.DOTALL)
_PACKAGES = {"s3": "s3fs", "gs": "gcsfs"}


def as_logdir(logdir: Any) -> str:
    """A URL that can be served, or an absolute path, so that a later change of the working directory moves nothing."""
    if not isinstance(logdir, str | os.PathLike):
        raise TypeError(f'the logdir is a {type(logdir).__name__}; give a path, as in "logs/run1"')
    path = os.fsdecode(logdir).removeprefix("file://")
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


class _InlineExecutor(ThreadPoolExecutor):
    """Python shuts thread pools down before it runs exit handlers, and a driver needs one even to connect."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Future[Any]:
        future: Future[Any] = Future()
        try:
            future.set_result(function(*arguments, **options))
        except Exception as error:
            future.set_exception(error)
        return future
