"""Plain tensor mathematics. Nothing here draws random numbers or knows of clients and rounds."""
