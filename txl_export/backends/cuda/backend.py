"""The backend, from a bundle or from folded weights in memory."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from txl_export.backends.backend import Backend
from txl_export.backends.cuda import torch_device as devices
from txl_export.backends.cuda import weights as stored
from txl_export.backends.cuda.head import DeviceHead
from txl_export.backends.cuda.interface import Span
from txl_export.backends.cuda.layers import Layers
from txl_export.backends.cuda.pool import DevicePool
from txl_export.bundle import Bundle, Contract
from txl_export.bundle.operator import obstacle
from txl_export.errors import InputError, UnavailableError
from txl_export.tensorrt.manifest import StoredTensor


class FusedCudaBackend(Backend):
    name = "fused-cuda"
    on_gpu = True

    def __init__(self, bundle: Bundle) -> None:
        device = _device_for(bundle.contract)
        tensors = stored.stored_tensors(bundle)
        self._start(
            bundle.contract, device, tensors, stored.upload(device, tensors, stored.mapped(bundle))
        )

    @classmethod
    def of(cls, contract: Contract, weights: Mapping[str, Tensor]) -> FusedCudaBackend:
        """With no bundle, and so with no onnx. The weights are as weights.bin would have them."""
        backend, device = cls.__new__(cls), _device_for(contract)
        tensors, spans = {}, {}
        with device.turn():
            for name, weight in weights.items():
                tensors[name] = StoredTensor(
                    str(weight.dtype).removeprefix("torch."), tuple(weight.shape), 0
                )
                raw = weight.detach().contiguous().view(-1).view(torch.uint8).to(device.where)
                spans[name] = Span(raw, 0, len(raw))
        backend._start(contract, device, tensors, spans)
        return backend

    @property
    def gives_hidden(self) -> bool:
        return True

    def _start(
        self, contract: Contract, device: devices.TorchDevice,
        tensors: Mapping[str, StoredTensor], spans: Mapping[str, Span],
    ) -> None:  # fmt: skip
        self.contract, self.device = contract, f"{device.name}, PyTorch {torch.__version__}"
        with device.turn():
            weights = {
                name: devices.view(spans[name], t.dtype).view(t.shape)
                for name, t in tensors.items()
            }
            head = DeviceHead(
                device,
                contract,
                tensors,
                {k: spans[k] for k in spans if k.startswith(("head_", "tails_"))},
            )
            layers = Layers(contract, head, weights, device.multiprocessors)
        self.pool = DevicePool(contract, device, layers)


def _device_for(contract: Contract) -> devices.TorchDevice:
    if contract.precision in ("int8", "int4"):
        raise InputError(
            f"fused-cuda has no {contract.precision} products; export with --precision fp16, or build an engine"
        )
    if reason := obstacle(contract, None):
        raise InputError(f"fused-cuda can't run this bundle: {reason}; build an engine instead")
    device = devices.TorchDevice()
    if reason := obstacle(contract, device.sm):
        raise UnavailableError(f"fused-cuda can't run here: {reason}; build an engine instead")
    return device
