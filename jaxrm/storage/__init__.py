"""Files on a disk or in a bucket: naming, replacing whole, leases and local copies."""
