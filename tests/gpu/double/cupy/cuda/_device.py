"""cupy.cuda.Device."""

import threading

from simulated_gpu import devices, streams


class _Entered(threading.local):
    def __init__(self):
        self.previous = []


_entered = _Entered()


class Device:
    def __init__(self, device=None):
        self.id = devices.current() if device is None else int(device)

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    def __repr__(self):
        return f"<CUDA Device {self.id}>"

    def __enter__(self):
        previous = devices.current()
        self.use()
        _entered.previous.append(previous)
        return self

    def __exit__(self, *args):
        devices.select(_entered.previous.pop())

    def use(self):
        devices.select(self.id)
        return self

    def synchronize(self):
        streams.synchronize_device(self.id)

    @property
    def pci_bus_id(self):
        return devices.bus_id(self.id)
