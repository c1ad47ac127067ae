"""This package holds the mesh and its hosts: devices, sharding, launchers and the `shard_map`."""
