"""Sharded batch inference, with one process for each GPU.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/sharded_inference.py

Without GPUs, set DEVIR_EMULATE_CUDA=2 or pass --device cpu.
"""

import argparse
import os

import torch
import torch.distributed as dist

import devir

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("--device", default="cuda", help="a bare cuda is this rank's own GPU")
parser.add_argument("--rows", type=int, default=101)
options = parser.parse_args()

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
devir.set_default_device_ordinal(int(os.environ["LOCAL_RANK"]))

torch.manual_seed(0)  # Every rank makes the same model and data.
model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.GELU(), torch.nn.Linear(64, 10)).eval()
data = torch.randn(options.rows, 32)

program = devir.compile(
    model,
    (torch.zeros(2, 32),),
    dynamic_shapes=({0: torch.export.Dim("batch")},),
    device=options.device,
    threads=1,  # The ranks share this machine's cores.
)
shard = data.tensor_split(ranks)[rank]
report = program(shard), list(program.profile(shard).peak_bytes)[-1]

reports = [None] * ranks if rank == 0 else None
dist.gather_object(report, reports)
if rank == 0:
    for number, (scores, device) in enumerate(reports):
        print(f"rank {number}: {len(scores)} rows on {device}")
    with torch.no_grad():
        torch.testing.assert_close(torch.cat([scores for scores, _ in reports]), model(data))
    print(f"all {len(data)} rows agree with PyTorch")
dist.destroy_process_group()
