"""Prints the names, parameters and constants of whichever CuPy is importable, as JSON.

Given names on standard input it describes those; given none, all that are public.
"""

import inspect
import json
import re
import sys

import cupy
import cupyx
from cupy.cuda import nccl

ROOTS = {"cupy": cupy, "cupyx": cupyx, "nccl": nccl}


def public_names(path, subject):
    for name in dir(subject):
        if not name.startswith("_") and not hasattr(Exception, name) and name != "nccl":
            yield f"{path}.{name}"
            member = getattr(subject, name)
            if inspect.ismodule(member) or inspect.isclass(member):
                yield from public_names(f"{path}.{name}", member)


def parameters_in_docstring(subject):
    """Compiled functions state their signature, with C types, on the docstring's first line."""
    found = re.match(r"[\w.]+\((.*?)\)( ->.*)?$", (subject.__doc__ or "").strip().split("\n")[0])
    if not found:
        return None
    untyped = re.sub(r"(^|, )(?:\w+ )+(?=\w)", r"\1", found[1].replace("\\", ""))
    scope = {}
    exec(f"def function({untyped}): pass", scope)
    return inspect.signature(scope["function"]).parameters


def describe(path):
    root, *names = path.split(".")
    subject = ROOTS[root]
    for name in names:
        if not hasattr(subject, name):
            return "absent"
        subject = getattr(subject, name)
    if isinstance(subject, int):
        return subject
    if not callable(subject):
        return "present"
    parameters = parameters_in_docstring(subject)
    if parameters is None:
        parameters = inspect.signature(subject).parameters
    return [
        str(parameter.replace(annotation=parameter.empty))
        for parameter in parameters.values()
        if parameter.name not in ("self", "cls")
    ]


if __name__ == "__main__":
    paths = sys.stdin.read().split()
    paths = paths or [path for root in ROOTS.items() for path in public_names(*root)]
    json.dump({path: describe(path) for path in paths}, sys.stdout)
