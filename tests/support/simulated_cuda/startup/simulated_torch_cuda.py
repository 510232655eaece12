"""Points `torch.cuda`, whose bindings a CPU build lacks, at torch's device-neutral ones."""

import contextlib
import ctypes
import os

import torch

CARD_BYTES = 8 << 30


class Controls:
    """What a test may ask of the cards, as `torch.cuda.simulated`."""

    def __init__(self, library):
        self._library, self._limit = library, CARD_BYTES
        library.simulated_used_bytes.restype = ctypes.c_int64
        library.simulated_pinned_bytes.restype = ctypes.c_int64

    def used_bytes(self):
        return self._library.simulated_used_bytes()

    def limit_bytes(self, nbytes=2**62):
        """Beyond this much in use, an allocation raises OutOfMemoryError. By default, never."""
        self._library.simulated_limit_bytes(ctypes.c_int64(nbytes))
        self._limit = min(nbytes, CARD_BYTES)

    def free_bytes(self):
        return self._limit - self.used_bytes()

    def pinned_bytes(self):
        """All that torch would have pinned, in use or kept."""
        return self._library.simulated_pinned_bytes()

    def touched_cards(self):
        """The cards on which a driver would have made this process a context."""
        bits = self._library.simulated_touched_cards()
        return [card for card in range(device_count()) if bits >> card & 1]

    def break_context(self):
        """As a device-side assert does: every later use of CUDA in this process fails."""
        self._library.simulated_break_context()


def device_count():
    return int(os.environ["SIMULATED_CUDA_CARDS"])


def card_of(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return torch.cuda.current_device() if index is None else index


class Event(torch.Event):
    def __new__(cls, *_, **__):
        return super().__new__(cls, "cuda")


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0):
        return super().__new__(cls, torch.device("cuda", card_of(device)), priority=priority)


@contextlib.contextmanager
def stream(chosen):
    if chosen is None:
        yield
        return
    here, there = torch.cuda.current_stream(), torch.cuda.current_stream(chosen.device)
    torch.cuda.set_stream(chosen)
    try:
        yield
    finally:
        torch.cuda.set_stream(there)
        torch.cuda.set_stream(here)


def teach_storages(library):
    """A CPU build cannot resize, clone or load a CUDA storage, as FSDP2, deepcopy and load do."""
    cpu_resize, cpu_clone = torch.UntypedStorage.resize_, torch.UntypedStorage.clone
    library.simulated_resize.restype = ctypes.c_bool

    def resize_(storage, nbytes):
        if storage.device.type != "cuda":
            return cpu_resize(storage, nbytes)
        if not library.simulated_resize(ctypes.c_void_p(storage._cdata), ctypes.c_int64(nbytes)):
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {nbytes} bytes")
        return storage

    def clone(storage):
        if storage.device.type != "cuda":
            return cpu_clone(storage)
        return copy_to(storage, storage.device)

    def load(storage, location):
        return copy_to(storage, location) if location.startswith("cuda") else None

    def copy_to(storage, device):
        fresh = torch.empty(storage.nbytes(), dtype=torch.uint8, device=device)
        return fresh.untyped_storage().copy_(storage)

    torch.UntypedStorage.resize_, torch.UntypedStorage.clone = resize_, clone
    torch.serialization.register_package(1, lambda storage: None, load)


def install(library):
    bindings, controls = torch._C, Controls(library)
    vars(torch.cuda).update(
        simulated=controls,
        Event=Event,
        Stream=Stream,
        stream=stream,
        device_count=device_count,
        current_device=bindings._accelerator_getDeviceIndex,
        set_device=lambda device: bindings._accelerator_setDeviceIndex(card_of(device)),
        current_stream=lambda device=None: bindings._accelerator_getStream(card_of(device)),
        set_stream=bindings._accelerator_setStream,
        synchronize=lambda device=None: bindings._accelerator_synchronizeDevice(card_of(device)),
        memory_allocated=lambda device=None: controls.used_bytes(),
        memory_reserved=lambda device=None: controls.used_bytes(),
        mem_get_info=lambda device=None: (controls.free_bytes(), CARD_BYTES),
        empty_cache=lambda: None,
        is_available=lambda: True,
        get_device_name=lambda device=None: "Simulated 2080",
        get_device_capability=lambda device=None: (7, 5),
        is_bf16_supported=lambda including_emulation=True: including_emulation,
        is_current_stream_capturing=lambda: False,
        manual_seed_all=lambda seed: None,  # The kernels draw from the CPU's generator.
        manual_seed=lambda seed: None,
        get_rng_state=lambda device=None: torch.zeros(16, dtype=torch.uint8, device="cpu"),
        set_rng_state=lambda state, device=None: None,
        _exchange_device=bindings._accelerator_exchangeDevice,
        _maybe_exchange_device=bindings._accelerator_maybeExchangeDevice,
        _initialized=True,
        _lazy_init=lambda: None,
        _sleep=lambda cycles: None,  # Every stream is as late as it can be already.
    )
    for name in "get_rng_state", "set_rng_state":  # Where Trainer's checkpoints look for them.
        setattr(torch.cuda.random, name, getattr(torch.cuda, name))
    torch.cuda.graphs.is_current_stream_capturing = lambda: False
    bindings._cuda_getCurrentRawStream = None  # bitsandbytes looks it up when peft imports that.
    teach_storages(library)
