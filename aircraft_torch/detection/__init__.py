"""Detection mAP by object size. docs/architecture.md follows the data through these modules."""
