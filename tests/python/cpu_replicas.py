"""DataParallel's own splitting and joining, with the CPU for each device."""

import copy

import torch

from torchqrnn_cpp import parallel


class OnCpus(parallel.DataParallel):
    """As on GPUs, the first device has the module's own buffers. `runs` counts the shards."""

    def __init__(self, module, count=2, **options):
        # With one GPU, the constructor moves the module there.
        super().__init__(module, [0], **options)
        module.cpu()
        self.device_ids, self.output_device = list(range(count)), 0
        self.src_device_obj, self.runs = torch.device("cpu"), []

    def _device(self, index):
        # A move to "cpu:1" copies, and one to "cpu" does not.
        return torch.device("cpu", index) if index else self.src_device_obj

    def replicate(self, module, device_ids):
        shared = {id(parameter): parameter for parameter in module.parameters()}
        return [module, *(copy.deepcopy(module, dict(shared)) for _ in device_ids[1:])]

    def parallel_apply(self, replicas, inputs, kwargs):
        self.runs.append(len(replicas))
        return [call(*a, **k) for call, a, k in zip(replicas, inputs, kwargs, strict=True)]
