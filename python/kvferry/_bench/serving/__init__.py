"""`kvferry bench serving`: kvferry beside its peers, inside real engines."""
