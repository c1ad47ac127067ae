"""This package holds layers that compute one device's share of the work inside `shard_map`.

A row is a packed sequence of token trees, and a **slot** is one place in it, which holds a token or
padding. In signatures, the axes `rows` and `length` are one device's slots, `reads` its read-outs,
and `hidden` the model's whole width. `heads`, `kv_heads` and `vocab` are the device's share along
`tp`.

Along `tp`, hidden states are replicated and their cotangents are partial sums. Along `cp`, a device
has only a part of each row, except inside attention or a delta net: see `context_parallel`.
"""
