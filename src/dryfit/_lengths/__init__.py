"""The lengths of real samples, and the batches that a trainer makes of them."""
