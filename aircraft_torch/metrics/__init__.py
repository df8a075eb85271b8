"""torchmetrics classes over `functional`: input checks, state, and sync between ranks."""
