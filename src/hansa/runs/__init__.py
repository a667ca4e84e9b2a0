"""What a run leaves behind: stored trees, versioned states and released values. The modules here are internal."""

from hansa.runs.events import to_tensorboard
from hansa.runs.releases import ReleaseManager, ToMemory, delayed, filtered, periodic, to_all, to_files, to_log
from hansa.runs.rows import read_jsonl, to_csv, to_jsonl
from hansa.runs.states import StateExistsError, StateManager, StateNotFoundError
from hansa.runs.storage import load_tree, save_tree

__all__ = [
    "ReleaseManager", "StateExistsError", "StateManager", "StateNotFoundError", "ToMemory",
    "delayed", "filtered", "load_tree", "periodic", "read_jsonl", "save_tree",
    "to_all", "to_csv", "to_files", "to_jsonl", "to_log", "to_tensorboard",
]  # fmt: skip
