"""The mesh and its hosts: devices, slots and their placement, launchers, the one `shard_map`."""
