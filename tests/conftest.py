import os

import torch

# The tests' tensors are small, and on a busy machine threads that wait for each other cost far more than they give.
os.environ["OMP_NUM_THREADS"] = "1"  # for the processes that tests start
torch.set_num_threads(1)
