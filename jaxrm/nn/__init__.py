"""Layers, written for one device's share of the work inside `shard_map`.

Axes in signatures: `rows` and `length` are one device's token slots, `reads` its read-outs,
`hidden` the model's whole width, and `heads`, `kv_heads` and `vocab` the device's share along
`tp`. Along `tp`, hidden states are replicated and their cotangents are partial sums. Along `cp`, a
device has only a stretch of each row, except inside a mixer: see `exchange`.
"""
