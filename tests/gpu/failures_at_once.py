"""A pytest plugin. A job that is aborted, or runs out of time, never gets to pytest's summary."""

import os


def pytest_runtest_logreport(report):
    if report.failed:
        rank = os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ.get("PMI_RANK")
        where = f" on rank {rank}" if rank else ""
        print(f"\n--- {report.nodeid} failed{where}\n{report.longreprtext}", flush=True)
