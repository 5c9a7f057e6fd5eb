"""Run a script so that it takes every `if GPU` branch, on the CPU build of vLLM.

    python tests/as_gpu.py train.py --task ...

That build ignores sleep, so it is given one that destroys what a GPU's would. With a real GPU, nothing is replaced.
Each condition on GPU that is evaluated is appended to the file GPU_CONDITIONS, if that is set.
"""

import itertools
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import torch

from gtr_turbo import parallel


class Yes:
    def __init__(self):
        self.askers = set()

    def __bool__(self):
        caller = sys._getframe(1)
        self.askers.add(f"{Path(caller.f_code.co_filename).name}:{caller.f_lineno}")
        return True


def resident(worker):
    """What a GPU keeps in its pool of weights: parameters, buffers, adapters' slots and Qwen3-VL's workspace."""
    for module in worker.model_runner.get_model().modules():
        names = ("lora_a_stacked", "lora_b_stacked", "deepstack_input_embeds")
        slots = [slot for name in names for slot in getattr(module, name, ())]
        for tensor in [*module.parameters(recurse=False), *module.buffers(recurse=False), *slots]:
            if tensor.is_floating_point():
                yield tensor.data


@torch.inference_mode()
def sleep(worker, level=1):
    worker.asleep = True
    assert level == 2  # which keeps only the buffers
    worker.backup = [(tensor, tensor.clone()) for tensor in worker.model_runner.get_model().buffers()]
    for tensor in resident(worker):
        tensor.fill_(torch.nan)
    for cache in worker.model_runner.kv_caches:
        cache.uniform_(-9, 9)


@torch.inference_mode()
def wake_up(worker, tags=None):
    worker.asleep = False
    for tensor, values in worker.backup:
        tensor.copy_(values)


def pretend():
    import vllm
    from vllm.v1.worker.cpu_worker import CPUWorker

    engine, join, shutdown = vllm.LLM, torch.distributed.init_process_group, CPUWorker.shutdown

    def engine_on_cpu(*args, enable_sleep_mode, gpu_memory_utilization, **options):
        assert enable_sleep_mode and 0 < gpu_memory_utilization <= 1
        return engine(*args, enforce_eager=True, kv_cache_memory_bytes=2**25, enable_chunked_prefill=False, **options)

    def shutdown_awake(worker):
        assert not worker.asleep, "on a GPU, an engine that is destroyed while asleep crashes"
        print("the engine was shut down awake", file=sys.stderr)
        shutdown(worker)

    vllm.LLM = engine_on_cpu
    CPUWorker.sleep, CPUWorker.wake_up, CPUWorker.shutdown = sleep, wake_up, shutdown_awake
    torch.distributed.init_process_group = lambda backend, **options: join("gloo", **options)
    torch.cuda.set_device, torch.cuda.synchronize = mock.Mock(), mock.Mock()
    torch.cuda.get_device_name, torch.cuda.max_memory_reserved = lambda: "a pretended GPU", lambda: 0
    readings = itertools.cycle([(2**36, 2**36), (0, 2**36), (0, 2**36)])  # free and total bytes: room, and none
    torch.cuda.mem_get_info = lambda: next(readings)
    parallel.GPU = Yes()


if __name__ == "__main__":
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_LOGGING_LEVEL": "ERROR"}
    if not parallel.GPU:
        pretend()
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
    if "GPU_CONDITIONS" in os.environ:
        with open(os.environ["GPU_CONDITIONS"], "a") as file:
            print(*parallel.GPU.askers, file=file)
