"""A plugin that pytest loads before torch: tests run on the CPU on any machine, and test_gpu.py takes the GPUs back."""

import os

from gtr_turbo.cli import has_gpu

os.environ.setdefault("TEST_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", "0") if has_gpu() else "")
os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
