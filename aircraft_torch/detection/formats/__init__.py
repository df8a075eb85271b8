"""From files to a `DetectionSet`: `read` (by the `registry` of `readers`), `align`, `splits`, `assemble`."""
