"""Protocols between parties, free of sockets and clocks."""
