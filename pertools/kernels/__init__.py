"""Plain loops over arrays: trees, ranks, slots, draws and rows. They know nothing of schemes.

Only `bridge` and its `batches` see Python objects. A span of slots that a kernel is handed has
at most CHUNK of them, unless its docstring says otherwise.
"""
