"""From files and models to reports: what the commands do, as functions."""
