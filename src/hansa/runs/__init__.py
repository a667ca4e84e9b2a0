"""What a run leaves behind: stored trees, versioned states and released values."""
