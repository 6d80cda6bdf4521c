"""The cluster tier's adapters to storage systems."""
