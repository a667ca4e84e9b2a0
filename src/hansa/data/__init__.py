"""What clients hold: collections, partitions and tables."""
