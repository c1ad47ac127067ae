"""This package handles files on disks and in buckets: paths, atomic writes, locks and caches."""
