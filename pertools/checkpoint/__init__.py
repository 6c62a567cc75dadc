"""The checkpoint: an uncompressed zip file, whose checksums find damage.

- `checkpoint.json` has `format` ("pertools checkpoint"), `version`, `written_by` and `buffer`.
- Each `NNNN.npy` is an array, in NumPy's format.
- Each `NNNN.bin` holds texts (UTF-8) or pickles, each behind its length as 8 little-endian bytes.

The keys of `buffer` are:

- `scheme`: its `type` and keywords.
- `sampler`: its own `version`, the capacity, counters, the position in the random stream, and each
  slot's record, links and signals. Trees are rebuilt from the priorities.
- `storage`: the parts given as `storage=`, without `Disk`.
- `items`: the `structure` of an item; its `fields`, each with `values` for the stored slots in
  order; and `pools` of shared frames, which a frame field's values index.
- `markers`: `end_flags` as `named`, `check_gaps`, and what the stored steps have settled about
  episodes. Version 1 has only `end_flags` in its place.
- `view_streams`: how many random streams views have used.
- `key`: the field that holds each item's key. Null or absent in a buffer without one.
- `writers` and `recorder`: each one's `class` and `state`.
- `folder`: null, except in the index of a buffer on disk.

What JSON lacks is an object whose key `$` names its kind. `array`, `scalar` and `rows` point to a
`.npy` `file`; `texts`, `pickles` and `pickle` to a `.bin`; and `tuple`, `named_tuple`, `dict` and
`object_array` list their `values`.

A `Disk` folder holds such a file as `pertools-index.zip`. Its values are handles into
`pertools-cells-*.bin` (arrays) and `pertools-objects.sqlite` (text and objects).
"""

from pertools.checkpoint.archive import CheckpointError
