"""A stand-in for a GPU: a second torch device, with its own generator and with record-and-replay graphs.

Its tensors hold real values, in hidden CPU tensors. Like CUDA, it refuses to mix devices, and to wait for the
host during a capture. A replay repeats the captured operations on the same memory, and runs no other Python.
It knows nothing of streams, of timing, or of CUDA's own kernels.

`install` cannot be undone, so conftest.py calls it in a process of its own.
"""

import os
import pickle
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.fx.experimental import proxy_tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

DEVICE = "gpu"
TRANSFERS = {torch.ops.aten.copy_.default, torch.ops.aten._to_copy.default}
generator = torch.Generator()


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, memory):
        layout = memory.shape, memory.stride(), memory.storage_offset()
        tensor = cls._make_wrapper_subclass(cls, *layout, dtype=memory.dtype, device=f"{DEVICE}:0")
        tensor.memory = memory
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return dispatch(operation, args, kwargs or {})

    def __reduce_ex__(self, protocol):
        return self.memory.__reduce_ex__(protocol)

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError("a tensor on the device must go through .cpu() first")
        return self.detach().cpu().numpy()


def each_tensor(function, value):
    """As torch's tree_map_only, at a fraction of its cost, which every emulated operation pays."""
    if isinstance(value, list | tuple):
        return type(value)([each_tensor(function, item) for item in value])
    if isinstance(value, dict):
        return {key: each_tensor(function, item) for key, item in value.items()}
    return function(value) if isinstance(value, torch.Tensor) else value


def tensors_in(value):
    each_tensor((found := []).append, value)
    return found


def hidden(values):
    return each_tensor(lambda tensor: getattr(tensor, "memory", tensor), values)


def launch(operation, args, kwargs):
    """Run one operation on the hidden tensors, drawing from the device's generator."""
    if torch.Tag.nondeterministic_seeded not in operation.tags:
        return operation(*args, **kwargs)
    hosts = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    result = operation(*args, **kwargs)
    generator.set_state(torch.get_rng_state())
    torch.set_rng_state(hosts)
    return result


class Graph:
    capturing = None

    def __init__(self):
        self.launches = []

    @contextmanager
    def capture(self, stream):
        Graph.capturing, state = self, generator.get_state()
        try:
            yield
        finally:
            Graph.capturing = None
            generator.set_state(state)  # a capture draws nothing

    def note(self, operation, args, kwargs):
        """Changes no existing tensor. A new one is only a place for the replays to write to."""
        result = None if operation._schema.is_mutable else launch(operation, args, kwargs)
        if not operation.is_view:
            self.launches.append((operation, args, kwargs, result))
        return result

    @torch.no_grad()
    def replay(self):
        for operation, args, kwargs, places in self.launches:
            results = launch(operation, args, kwargs)
            for place, result in zip(tensors_in(places), tensors_in(results), strict=False):
                place.copy_(result)


def dispatch(operation, args, kwargs):
    tensors = tensors_in((args, kwargs))
    on_host = [tensor for tensor in tensors if not isinstance(tensor, DeviceTensor)]
    reads_device = len(on_host) < len(tensors)
    writes_device = kwargs["device"].type == DEVICE if kwargs.get("device") else reads_device
    if not (reads_device or writes_device):
        return operation(*args, **kwargs)
    scalars_mix = operation is not torch.ops.aten.stack.default and not any(t.dim() for t in on_host)
    if on_host and operation not in TRANSFERS and not scalars_mix:
        raise RuntimeError(f"{operation} mixes devices")
    waits = not writes_device or operation is torch.ops.aten._local_scalar_dense.default
    if Graph.capturing and (waits or on_host):
        raise RuntimeError(f"{operation} needs the host during a capture")

    inner = hidden(args), hidden(kwargs) | ({"device": torch.device("cpu")} if "device" in kwargs else {})
    result = Graph.capturing.note(operation, *inner) if Graph.capturing else launch(operation, *inner)
    if operation._schema.is_mutable:
        return args[0] if operation._schema.returns else None
    return each_tensor(DeviceTensor, result) if writes_device else result


class Factories(TorchDispatchMode):
    """Catches the operations, such as torch.zeros, that name the device and have no tensor on it."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return dispatch(operation, args, kwargs or {})


def no_shapes(*_, **__):
    """Most of a trace's time goes on noting each value's shape, which only a compiler reads."""


def install():
    _setup_privateuseone_for_python_backend(DEVICE)
    torch.gpu.manual_seed_all = generator.manual_seed
    torch.gpu.get_rng_state = lambda device=None: generator.get_state()
    torch.gpu.set_rng_state = lambda state, device=None: generator.set_state(state)
    stream = SimpleNamespace(wait_stream=lambda other: None)
    vars(torch.cuda).update(
        CUDAGraph=Graph,
        graph=Graph.capture,
        Stream=lambda: stream,
        current_stream=lambda: stream,
        stream=nullcontext,
        synchronize=lambda device=None: None,
        set_device=lambda device: None,
        current_device=lambda: 0,
        is_initialized=lambda: True,
        get_rng_state=torch.gpu.get_rng_state,
        set_rng_state=torch.gpu.set_rng_state,
    )
    # torch.tensor bypasses dispatch, and a trace sees only the hidden tensors.
    tensor, make_fx = torch.tensor, proxy_tensor.make_fx
    torch.tensor = lambda data, device="cpu", **options: tensor(data, **options).to(device)
    proxy_tensor.make_fx = lambda function, *rest: make_fx(lambda: hidden(function()), *rest)
    proxy_tensor.extract_val = no_shapes


def run(pickled_test, folder):
    os.chdir(folder)
    with Factories(), torch.autograd.set_multithreading_enabled(False):
        try:
            pickle.loads(pickled_test)()
        except BaseException as error:  # as text, since pytest's own exceptions cannot be pickled
            raise AssertionError(repr(error)) from error
