"""One module for each file format. `registry.Format` says what such a module must define."""
