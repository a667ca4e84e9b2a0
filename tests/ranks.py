"""The process of one rank in tests/parallel, and the model and modes that those tests share."""

import multiprocessing
import os
import threading
import traceback
from datetime import timedelta

import cloudpickle
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from hansa.parallel import Parallel


def end_with_the_tests():
    """A rank that waits for another would outlive tests that were killed."""
    multiprocessing.parent_process().join()
    os._exit(1)


def serve(pipe, rank, size, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    threading.Thread(target=end_with_the_tests, daemon=True).start()
    dist.init_process_group("gloo", store.as_uri(), timedelta(seconds=120), size, rank)
    while True:
        function, arguments = cloudpickle.loads(pipe.recv_bytes())
        try:
            outcome = function(*arguments)
        except Exception as error:
            error.add_note(f"on rank {rank}:\n{traceback.format_exc()}")
            outcome = error
        pipe.send_bytes(cloudpickle.dumps(outcome))


def make_model():
    """Some sizes are odd, so that shards are uneven."""
    layers = [nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 7), nn.ReLU(inplace=True), nn.Linear(7, 6), nn.Linear(6, 3)]
    return nn.Sequential(*layers)


class Columns(nn.Module):
    """A linear layer that is split by hand: each rank finds some of its outputs."""

    def __init__(self, whole, mesh):
        from torch.distributed.tensor import Shard, distribute_tensor

        super().__init__()
        self.mesh = mesh
        self.weight, self.bias = (nn.Parameter(distribute_tensor(p.data, mesh, [Shard(0)])) for p in whole.parameters())

    def forward(self, x):
        from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

        x = DTensor.from_local(x, self.mesh, [Replicate()]).to_local(grad_placements=[Partial()])
        own = F.linear(x, self.weight.to_local(), self.bias.to_local())
        return DTensor.from_local(own, self.mesh, [Shard(1)]).full_tensor()


def split_by_hand(model, mesh):
    model[0] = Columns(model[0], mesh["tensor"])


def parallel(mode="data_parallel", **settings):
    return Parallel(mode=mode, **{"timeout": 60} | settings)


SHARDS = {"enable_parallel_optimizer": True, "parallel_optimizer_threshold": 0}
PLAN = {"0": "colwise", "2": "rowwise", "4": "colwise_whole", "5": "rowwise_whole"}
MODES = {
    "replicas": parallel(),
    "shards": parallel(**SHARDS),
    "plan": parallel("semi_auto_parallel", plan=PLAN),
    "by hand": parallel("hybrid_parallel", split="ranks:split_by_hand"),
    "1f1b": parallel(pipeline_stages=2, micro_batches=4),
    "gpipe": parallel("semi_auto_parallel", pipeline_stages=2, micro_batches=2, schedule="gpipe"),
    "auto": parallel("auto_parallel", memory_gb=2200 / 2**30, parallel_optimizer_threshold=0),
}
COMBINED = {
    "shards and plan": parallel("semi_auto_parallel", plan=PLAN, tensor_devices=2, **SHARDS),
    "shards and stages": parallel(pipeline_stages=2, micro_batches=2, **SHARDS),
    "plan and stages": parallel("semi_auto_parallel", plan=PLAN, pipeline_stages=2, micro_batches=2),
    "replicas and by hand": parallel("hybrid_parallel", split=split_by_hand, tensor_devices=2),
}
