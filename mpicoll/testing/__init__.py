"""Tools for users' tests. The pytest plugin is `mpicoll.testing.plugin`."""

from mpicoll.testing.conformance import check_group
from mpicoll.testing.faults import FaultInjector, InjectedFault
from mpicoll.testing.report import ConformanceError, Outcome, Report

__all__ = [
    "ConformanceError",
    "FaultInjector",
    "InjectedFault",
    "Outcome",
    "Report",
    "check_group",
]
