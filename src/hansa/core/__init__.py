"""The language of federated computations, and its compilation to exchanges."""
