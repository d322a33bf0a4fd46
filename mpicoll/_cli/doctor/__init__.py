"""`mpicoll doctor`: what this set-up would do, what is wrong with it, and how to mend that."""

from __future__ import annotations

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path
from typing import Any

import mpicoll
from mpicoll._cli.doctor import findings, installation
from mpicoll._cli.doctor.findings import OK, PROBLEM, WARNING, Finding
from mpicoll._cli.run import own_module
from mpicoll._launch import keeper, mpiexec
from mpicoll._launch.startup import is_under_launcher
from mpicoll.errors import shorten

JSON_VERSION = 1
_WIDTH = 100
# A launcher ends the job when one of its processes leaves MPI unfinished.
_RANK_0_FIRST_SECONDS = 2


def add_parser(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "doctor",
        help="check MPI, the launcher, shared memory and GPUs",
        description="Check this set-up, and give the fix for each problem. Run it alone for this "
        "machine, or under your launcher (srun mpicoll doctor) for the job's nodes. The exit "
        "status is 1 if there is a problem; warnings do not count.",
        allow_abbrev=False,
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--timeout",
        type=_seconds,
        default=60.0,
        metavar="SECONDS",
        help="how long to wait for MPI and NCCL to start (default: %(default)g)",
    )
    parser.set_defaults(handler=_doctor)


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number of seconds above 0, got {text!r}")


def _doctor(arguments: argparse.Namespace) -> int:
    is_first = not is_under_launcher(os.environ) or keeper.own_rank() == 0
    facts, failure = _probe(arguments.timeout)
    if not is_first:
        if failure:
            if "ranks" not in facts and "refusal" not in facts:  # Rank 0 may see only a delay.
                sys.stderr.write(f"mpicoll doctor: rank {keeper.own_rank()}: {failure.detail}\n")
            time.sleep(_RANK_0_FIRST_SECONDS)
        return 0  # Any other status could have the launcher kill rank 0 before it has spoken.

    found = _examine(facts, failure)
    is_well = all(finding.status != PROBLEM for finding in found)
    if arguments.json:
        report = {
            "format": "mpicoll-doctor",
            "version": JSON_VERSION,
            "mpicoll": mpicoll.__version__,
            "ok": is_well,
            "findings": [finding._asdict() for finding in found],
            "transports": {
                kind: facts.get(f"{kind}_transport", {}).get("name") for kind in ("host", "gpu")
            },
            "placement": facts.get("placement"),
            "ranks": facts.get("ranks", []),
            "gpus": facts.get("gpus", []),
        }
        print(json.dumps(report, indent=2), flush=True)
    else:
        print(_as_text(found), flush=True)
    return 0 if is_well else 1


def _examine(facts: dict[str, Any], failure: Finding | None) -> list[Finding]:
    found = []
    if "library" in facts:
        library = mpiexec.MpiLibrary(*facts["library"])
        found.append(installation.library(library, os.environ))
        if not is_under_launcher(os.environ):
            found += installation.launchers(library, os.environ)
        elif "ranks" in facts:
            found.append(Finding("launcher", OK, "matches the library"))
    if "ranks" in facts:
        found += findings.of_hosts(facts["ranks"], facts["host_transport"])
        found.append(findings.of_blas_threads(facts["ranks"]))
        found.append(findings.of_placement(facts["placement"]))
    if "gpus" in facts:
        found += findings.of_gpus(facts["gpus"], facts.get("gpu_transport"))
    return [*found, failure] if failure else found


def _probe(timeout: float) -> tuple[dict[str, Any], Finding | None]:
    """Have a child take this process's place in the job, since MPI or CUDA may crash or hang."""
    with tempfile.TemporaryDirectory(prefix="mpicoll-doctor-") as folder:
        facts_file, log = Path(folder, "facts"), Path(folder, "log")
        facts_file.touch()
        with log.open("wb") as output:
            try:
                status: int | None = subprocess.run(
                    [sys.executable, *own_module("mpicoll._cli.doctor.probe"), facts_file],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    close_fds=False,  # One of them may lead to the launcher.
                    timeout=timeout,
                ).returncode
            except subprocess.TimeoutExpired:
                status = None
        facts: dict[str, Any] = {}
        for line in facts_file.read_text().splitlines(keepends=True):
            if line.endswith("\n"):
                facts |= json.loads(line)
        said = facts.get("error") or shorten(" ".join(log.read_text(errors="replace").split()))

    if "refusal" in facts:
        return facts, Finding(facts["stage"], PROBLEM, *findings.split_fix(facts["refusal"]))
    if status == 0:
        return facts, None
    if status is None:
        outcome = f"no answer within {timeout:g} s (--timeout)"
    else:
        outcome = f"crashed with signal {-status}" if status < 0 else f"ended with status {status}"
    stage = facts.get("stage", "library")
    detail = f"{outcome}. It said: {said}" if said else outcome
    return facts, Finding(stage, PROBLEM, detail, findings.FIX_AFTER_CRASH[stage])


def _as_text(found: list[Finding]) -> str:
    lines = []
    for finding in found:
        lead = f"{finding.status.upper() if finding.status == PROBLEM else finding.status:<9}"
        lead += f"{finding.topic:<15}"
        for text in filter(None, (finding.detail, finding.fix and f"Fix: {finding.fix}")):
            lines += textwrap.wrap(
                text,
                _WIDTH,
                initial_indent=lead,
                subsequent_indent=" " * len(lead),
                break_long_words=False,
                break_on_hyphens=False,
            )
            lead = " " * len(lead)
    statuses = [finding.status for finding in found]
    totals = [findings.count(statuses.count(status), status) for status in (PROBLEM, WARNING)]
    return "\n".join([*lines, "", ", ".join(totals)])
