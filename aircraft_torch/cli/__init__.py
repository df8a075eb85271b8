"""The `aircraft-torch` command. Nothing here imports torch before it has work to do."""
