"""The names of FGVC-Aircraft's splits. The command's `--help` reads them, so this module imports no torch."""

SPLITS = ("train", "val", "trainval", "test")
