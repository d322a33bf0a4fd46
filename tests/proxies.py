"""A stand-in for a group, such as users hand to the conformance check."""


class Proxy:
    """No Group at all. On the last rank, `fault(method, *arguments)` stands in for one call."""

    def __init__(self, group, operation, fault, hidden=()):
        vars(self).update(group=group, operation=operation, fault=fault, hidden=hidden)

    def __getattr__(self, name):
        if name in self.hidden or name.startswith("_"):
            raise AttributeError(name)
        method = getattr(self.group, name)
        if name != self.operation or self.group.rank != self.group.size - 1:
            return method
        return lambda *arguments, **options: self.fault(method, *arguments, **options)

    def __setattr__(self, name, value):
        setattr(self.group, name, value)
