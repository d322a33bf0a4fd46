"""MPI ranks for a notebook: `start(4)`, then `%%px` cells or `cluster.run(function)`."""

from importlib.util import find_spec

if missing := [name for name in ("ipyparallel", "cloudpickle") if find_spec(name) is None]:
    raise ModuleNotFoundError(
        f'mpicoll.notebook needs {" and ".join(missing)}: pip install "mpicoll[notebook]"',
        name=missing[0],
    )

from mpicoll.notebook.cluster import Cluster, start, stop_all
from mpicoll.notebook.failures import CellError, ClusterClosedError

__all__ = ["CellError", "Cluster", "ClusterClosedError", "start", "stop_all"]
