"""The operations of current models beyond a dense transformer, at sizes drawn from public models."""
