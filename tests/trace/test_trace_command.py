import json
import random
import re
import shutil
from collections import defaultdict
from pathlib import Path

import pytest
from faults import check
from jobs import run_python

from mpicoll._cli import main

# Made-up files of version 1. Rank 2 is on a host whose wall clock is two seconds ahead.
STORED = Path(__file__).with_name("traces")


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(STORED, tmp_path / "traces"))


def trace(folder, capsys, *options, status=0):
    assert main(["trace", str(folder), *options]) == status
    captured = capsys.readouterr()
    return re.sub(" +", " ", captured.out), captured.err


def slices(folder):
    events = json.loads((folder / "perfetto.json").read_text())["traceEvents"]
    return [event for event in events if event["ph"] == "X"]


def test_a_stored_trace(folder, capsys):
    text, warnings = trace(folder, capsys)
    for line in (
        "allreduce 3 0 33.0 ms 11.0 ms 21.0 ms",
        "barrier 3 0 13.0 ms 1.0 ms 11.0 ms",
        "rank 2 1 30.0 ms 75%",
        "rank 0 1 10.0 ms 25%",
        "#3 allreduce on group 'world': rank 2 never entered it; ranks 0-1 ended inside it",
        "recv(src=0, tag=0) on group 'world': rank 2 ended inside it",
    ):
        assert f"\n {line}\n" in text
    assert not warnings
    first_calls = [(e["ts"], e["dur"]) for e in slices(folder) if e["name"] == "allreduce"]
    assert first_calls == [(0, 21_000), (10_000, 11_000), (20_000, 1000)]


def test_files_cut_off_at_any_byte(folder, capsys):
    (file,) = folder.glob("rank-1.*")
    whole = file.read_bytes()
    for length in range(len(whole)):
        file.write_bytes(whole[:length])
        _, warnings = trace(folder, capsys)
        lines = whole[: length + 1].split(b"\n")[:-1]
        assert len(slices(folder)) == 6 + sum(line.startswith(b'["begin') for line in lines)
        is_between_lines = length and b"\n" in whole[length - 1 : length + 1]
        assert bool(warnings) != bool(is_between_lines)


def test_damage_in_the_middle_is_named(folder, capsys):
    (file,) = folder.glob("rank-1.*")
    lines = file.read_bytes().splitlines(keepends=True)
    file.write_bytes(b"".join([*lines[:3], b"\0\xff\0\n", b"[1]\n", *lines[3:]]))
    text, warnings = trace(folder, capsys)
    assert "2 damaged lines are left out, from line 4" in warnings and "allreduce 3 0" in text


def test_a_call_that_ends_before_it_begins_is_damage(folder, capsys):
    (file,) = folder.glob("rank-1.*")
    file.write_text(file.read_text().replace('"end", 0, 5031000000', '"end", 0, 503100000'))
    text, warnings = trace(folder, capsys)
    assert "a damaged line is left out, from line 4" in warnings and "allreduce 2 0" in text


ODD_VALUES = [
    *(b"0", b"-1", b"7", b"-9000000000000000000", b"9000000000000000000", b"9" * 400, b"9" * 5000),
    *(b"1.5", b"1e999", b"NaN", b"true", b"null", b"[]", b"[[0]]", b"{}", b"[" * 5000),
    *(b'""', b'"\\ud800"', b'"\\u0000"', b'"\xff"', b'"end"', b'"begin"'),
]


def damaged(data, draw):
    lines = data.splitlines(keepends=True)
    kind = draw.randrange(6)
    if kind == 0:
        lines.insert(draw.randrange(len(lines)), draw.choice(lines))
    elif kind == 1:
        del lines[draw.randrange(len(lines))]
    elif kind == 2:
        at = draw.randrange(len(data))
        return data[:at] + draw.randbytes(draw.randrange(2)) + data[at + 1 :]
    else:
        value = draw.choice(list(re.finditer(rb'\d+|"[^"]*"|null', data)))
        return data[: value.start()] + draw.choice(ODD_VALUES) + data[value.end() :]
    return b"".join(lines)


def test_any_damage_gives_a_report_or_an_error_and_no_traceback(folder, capsys):
    originals = {file: file.read_bytes() for file in sorted(folder.iterdir())}
    for seed in range(300):
        draw, files = random.Random(seed), dict(originals)
        for file in draw.choices(list(files), k=draw.randint(1, 3)):
            files[file] = damaged(files[file], draw)
        for file, data in files.items():
            file.write_bytes(data)
        status = main(["trace", str(folder)])
        if status == 0:
            assert all(event["dur"] >= 0 for event in slices(folder)), seed
        assert ("mpicoll: error:" in capsys.readouterr().err) == (status == 1), seed


def test_a_reader_that_has_gone_costs_only_the_summary(folder):
    source = "import os, sys; r, w = os.pipe(); os.close(r); os.dup2(w, 1); import mpicoll._cli; "
    job = run_python(["-c", f"{source}sys.exit(mpicoll._cli.main())", "trace", folder])
    assert (job.returncode, job.stderr) == (0, "") and slices(folder), job


def test_an_earlier_run_in_the_same_folder_is_left_out(folder, capsys):
    for file in list(folder.iterdir()):
        earlier = file.read_text().replace('"epoch_ns": 1796', '"epoch_ns": 1795')
        file.with_suffix(".0.jsonl").write_text(earlier.replace("barrier", "scan"))
    text, warnings = trace(folder, capsys)
    assert "3 files of earlier runs" in warnings and "scan" not in text


def test_errors_have_a_remedy_and_overwrite_nothing(folder, tmp_path, capsys):
    (file,) = folder.glob("rank-0.*")
    before = file.read_text()
    assert "not a folder" in trace(tmp_path / "missing", capsys, status=1)[1]
    assert "MPICOLL_TRACE" in trace(tmp_path, capsys, status=1)[1]
    assert "-o" in trace(folder, capsys, "-o", str(tmp_path / "no/such.json"), status=1)[1]
    assert "own file" in trace(folder, capsys, "-o", str(file), status=1)[1]
    assert file.read_text() == before
    file.write_text(before.replace('"version": 1', '"version": 2'))
    assert "Upgrade" in trace(folder, capsys, status=1)[1]


@pytest.mark.parametrize("ranks", [3, (2, 1)], ids=str)
def test_a_job_that_loses_a_rank_leaves_every_call(ranks, tmp_path, capsys):
    check(
        """
        world = mpicoll.init()
        half = world.split(world.rank % 2, name="half")
        for _ in range(5):
            world.allreduce(np.ones(4))
            half.barrier()
        mpicoll.wait_all([world.iallgather(np.ones(LARGE)) for _ in range(3)])
        world.sendrecv(1, (world.rank + 1) % 3, (world.rank - 1) % 3)
        announce("ready", world.rank)
        wait_for("ready", ranks=range(3))
        if world.rank == 1:
            once_waiting(die)
            world.recv(0)
        world.label = 'a "label"'
        with raises(CollectiveError):
            world.broadcast(np.ones(2))
        assert [call.call for call in world.history()][:2] == ["split", "allreduce"]
        world.shrink()
        """,
        ranks=ranks,
        lost=1,
        env={"MPICOLL_TRACE": tmp_path / "new/folder"},
    )
    text, warnings = trace(tmp_path / "new/folder", capsys)
    for line in (
        "allreduce 15 0",
        "barrier 15 0",
        "allgather 9 0",
        "sendrecv 3 0",
        "broadcast 2 2",
    ):
        assert f"\n {line} " in text
    assert "#10 broadcast on group 'world': rank 1 never entered it\n" in text and not warnings
    tracks = defaultdict(list)
    for event in slices(tmp_path / "new/folder"):
        tracks[event["tid"]] += [event["ts"], round(event["ts"] + event["dur"], 3)]
    assert all(times == sorted(times) for times in tracks.values())


def test_a_folder_that_cannot_be_written_costs_only_the_trace(tmp_path):
    (tmp_path / "file").touch()
    env = {"MPICOLL_TRACE": tmp_path / "file/folder"}
    job = check("assert mpicoll.init().allreduce(1) == 1", ranks=None, env=env)
    assert job.stderr.count("goes on with no trace") == 1, job
