"""Federated learning for PyTorch."""
