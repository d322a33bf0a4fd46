"""What machine is simulated. CUPY_DOUBLE_<NAME> sets a field, CUPY_DOUBLE_<NAME>_<rank> for one."""

import dataclasses
import importlib.metadata
import os

RANK_VARIABLES = ("CUPY_DOUBLE_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK")
LAUNCHER_RANK = next((int(os.environ[name]) for name in RANK_VARIABLES if name in os.environ), 0)


@dataclasses.dataclass(slots=True)
class Settings:
    version: str = "14"  # or "13.6"; fixed once cupy is imported
    binding: str = "double"  # or "real": the installed CuPy's binding, which then sets the version
    driver: bool = True
    nccl: bool = True  # read when cupy.cuda.nccl is first imported
    nccl_version: int = 22809
    devices: int = 8
    bus_ids: str = ""  # comma-separated; overrides `devices`
    delay: float = 0.02  # seconds before queued NCCL work starts unasked
    hang_seconds: float = 60.0  # a host call blocked for this long is reported as a hang
    lazy_loading: bool = False  # a first use of a kernel waits for those of NCCL that are queued
    faults: str = ""
    violations_file: str = ""


def _from_environment():
    found = Settings()
    for field in dataclasses.fields(found):
        name = f"CUPY_DOUBLE_{field.name.upper()}"
        text = os.environ.get(f"{name}_{LAUNCHER_RANK}", os.environ.get(name))
        if text is not None:
            setattr(found, field.name, bool(int(text)) if field.type is bool else field.type(text))
    if found.binding not in ("double", "real"):
        raise ValueError(f"CUPY_DOUBLE_BINDING is double or real, not {found.binding!r}")
    if found.binding == "real":
        found.version = installed_cupy_version()
        if found.version is None:
            raise ImportError("CUPY_DOUBLE_BINDING=real needs real CuPy to be installed")
    if found.version.split(".")[0] not in ("13", "14"):
        raise ValueError(f"the double imitates CuPy 13.6 or 14, not {found.version!r}")
    return found


def installed_cupy_version():
    for distribution in ("cupy-cuda12x", "cupy-cuda13x", "cupy"):
        try:
            return importlib.metadata.version(distribution)
        except importlib.metadata.PackageNotFoundError:
            pass
    return None


settings = _from_environment()
CUPY_14 = settings.version.startswith("14")
