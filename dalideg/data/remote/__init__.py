"""Read data at fsspec URLs: listings, verified and retried requests, and caching on the local disk."""

from dalideg.data.remote.paths import RemotePath, fetch_local_path, get_path_stamp, resolve_location, to_path

__all__ = ["RemotePath", "fetch_local_path", "get_path_stamp", "resolve_location", "to_path"]
