"""The GPU architectures that code is compiled for. 80 stands for sm_80, whose PTX runs on later ones too."""

from __future__ import annotations

# From the oldest that CUDA 13 supports.
ARCHITECTURES = (75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121)
# Tensor-core kernels are made for sm_80, and have a slower form for sm_75.
DEFAULT = (75, 80)
