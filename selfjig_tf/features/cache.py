"""Feature caches. On disk, SQLite makes concurrent and interrupted runs safe."""

import logging
import math
import os
import shutil
import sqlite3
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from cachetools import LRUCache

from ..errors import SelfJigError
from ..storage import ADAPTED_DIRECTORY, GRAPH_DIRECTORY, LITERT_DIRECTORY, UNPACKED_DIRECTORY, get_cache_directory

logger = logging.getLogger(__name__)

_DEFAULT_MEGABYTES = 2048
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, value BLOB NOT NULL);
    CREATE TABLE IF NOT EXISTS uses (key BLOB PRIMARY KEY, time REAL NOT NULL) WITHOUT ROWID;
    CREATE INDEX IF NOT EXISTS by_time ON uses (time);
"""


def get_cache_path() -> Path:
    return get_cache_directory() / "features-1.sqlite"


def get_size_limit() -> int:
    """In bytes. Zero turns the cache off."""
    value = os.environ.get("SELFJIG_CACHE_MB") or _DEFAULT_MEGABYTES
    try:
        return max(0, int(float(value) * 2**20))
    except (ValueError, OverflowError) as error:
        raise SelfJigError(f"SELFJIG_CACHE_MB must be a number. Received: {value}") from error


def clear_cache() -> None:
    """Deletes the features, the adapted and converted extractors, and the images unpacked from TFDS."""
    for path in get_cache_directory().glob(f"{get_cache_path().name}*"):
        path.unlink(missing_ok=True)
    for name in (UNPACKED_DIRECTORY, ADAPTED_DIRECTORY, LITERT_DIRECTORY, GRAPH_DIRECTORY):
        shutil.rmtree(get_cache_directory() / name, ignore_errors=True)


class MemoryCache:
    """The last `limit` bytes of features, in memory. For images that later runs will not need."""

    def __init__(self, limit: int) -> None:
        self._entries = LRUCache[bytes, np.ndarray](limit, lambda features: features.nbytes)
        self._lock = threading.Lock()

    def get(self, key: bytes) -> np.ndarray | None:
        with self._lock:
            return self._entries.get(key)

    def update(self, features: Mapping[bytes, np.ndarray]) -> None:
        with self._lock:
            self._entries.update(
                {key: row.copy() for key, row in features.items()}
            )  # a view would hold its whole batch


class DiskCache:
    """Maps keys to float32 vectors, and drops the least recently used past its size limit.

    It never fails a run: after an error with its file it logs one warning and is disabled.
    """

    def __init__(self) -> None:
        self._limit = get_size_limit()
        self._lock = threading.Lock()
        self._database: sqlite3.Connection | None = None
        if self._limit:
            with self._lock_database():
                get_cache_path().parent.mkdir(parents=True, exist_ok=True)
                self._database = sqlite3.connect(get_cache_path(), timeout=60, check_same_thread=False)
                self._database.executescript(f"PRAGMA synchronous = NORMAL; {_SCHEMA}")

    def get(self, key: bytes) -> np.ndarray | None:
        with self._lock_database() as database:
            if database and (row := database.execute("SELECT value FROM features WHERE key = ?", (key,)).fetchone()):
                return np.frombuffer(row[0], np.float32)
        return None

    def update(self, features: Mapping[bytes, np.ndarray]) -> None:
        """Stores those of `features` that are new, and marks all of them as just used."""
        with self._lock_database() as database:
            if not database:
                return
            with database:
                rows = ((key, value.tobytes()) for key, value in features.items())
                database.executemany("INSERT OR IGNORE INTO features VALUES (?, ?)", rows)
                database.executemany("REPLACE INTO uses VALUES (?, ?)", ((key, time.time()) for key in features))
                self._evict_oldest(database)

    def _evict_oldest(self, database: sqlite3.Connection) -> None:
        pages, free_pages, page_size = (
            database.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "freelist_count", "page_size")
        )
        used_bytes = (pages - free_pages) * page_size
        if used_bytes > self._limit:
            (count,) = database.execute("SELECT count(*) FROM uses").fetchone()
            eviction_count = math.ceil(count * (1 - 0.9 * self._limit / used_bytes))
            oldest = database.execute("SELECT key FROM uses ORDER BY time LIMIT ?", (eviction_count,)).fetchall()
            for table in ("features", "uses"):
                database.executemany(f"DELETE FROM {table} WHERE key = ?", oldest)

    @contextmanager
    def _lock_database(self) -> Iterator[sqlite3.Connection | None]:
        with self._lock:
            try:
                yield self._database
            except (sqlite3.Error, OSError) as error:
                logger.warning("Continuing without the feature cache (%s). `selfjig cache --clear` resets it.", error)
                self._database = None
