from array import array
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias, TypeVar

from numpy.typing import NDArray
from typing_extensions import Self

from mpicoll._engine.call import Kind

_T = TypeVar("_T")

# A communicator's handle, the members' ranks in it, this rank's place among them, the first tag.
Address: TypeAlias = tuple[int, tuple[int, ...], int, int]
# Its serial, its number, kind, (dtype, shape, op, root, dst, src, tag, axes), label, monotonic
# time, whether it has ended, and the error's text. A tensor's dtype is an index in REDUCIBLE.
Entry: TypeAlias = tuple[int, int, Kind, tuple[Any, ...], str, float, bool, str | None]

FAULTY: int
UNSIZED: int
HOST: int
DEVICE: int
IN_PLACE: int
IN_PYTHON: int
EXACT: int
QUESTION: int
BARE_ANSWER: int
ENGINE_TAGS: int
LAST_TAG: int
ANY_TAG: int  # in a transfer
LONGEST_NOTE: int
JOURNAL_LENGTH: int
ALONE_BYTES: int
BUCKET_BYTES: int
MAIN_THREAD_ONLY: str

class Task(Protocol):
    """Python's part of one operation."""

    works: list[Any]
    plan: Any
    def conclude(self, result: Any) -> Any:
        """What the caller gets, from what the engine or the program gave."""
    def discard(self) -> None:
        """The operation has failed, or was never queued."""

class Adapter(Protocol):
    def adapt(
        self, operation: Operation, fields: tuple[Any, ...], fault: BaseException | None, /
    ) -> tuple[tuple[Any, ...] | None, int, tuple[Any, ...]]:
        """For a call that the engine cannot read. Sets the task, and returns the call on plain
        arrays or None for a program; its input's origin; and its details for the history."""
    def fail(self, error: BaseException, /) -> None:
        """A launch, or the wait for it, has raised. The caller holds the supervisor's lock."""
    def advance(self, operation: Operation, /) -> bool:
        """Polls a held operation. True if it got further."""
    def misfit(
        self, kind: Kind, src: int, is_object: int, dtype: Any, shape: tuple[int, ...], out: Any, /
    ) -> Exception | None: ...

class Supervisor(Protocol):
    def tend(self) -> None:
        """The engine has news, has halted, or has had work pending for a while."""
    def vet(self, operation: Operation, /) -> None:
        """For one that ended after a goodbye. Raises if it has to fail after all."""
    def refuse(self, kind: Kind, /) -> None:
        """Raises for a call on a halted engine."""
    def break_for_threads(self) -> None:
        """A collective is being issued while another thread is inside one."""

class Launch:
    """One call's dealings with a GPU: what it waits for, what it holds, and when it is over."""

    call: str  # for the watchdog's message
    connection: Any
    stream: int | None  # where its work went
    held: list[object]  # until the device has finished
    # From the GPU's index to each stream that `wait_stream` makes wait, or its handle.
    stream_finders: tuple[Callable[[int], Any], ...]
    found_stream: Any  # what the first gave, if the engine has described the call
    is_captured: bool  # by a CUDA graph
    is_blocking: bool
    def bind(self, gpu: Any, /) -> None: ...
    def hold_storage(self, storage: Any, /) -> None:
        """The call fails if it is resized too early."""
    def mark_ready(self, stream: int, /) -> None:
        """`begin` is to wait for what is now queued there."""
    def join_if_empty(self) -> bool:
        """The launch order, for a message."""
    def leave(self) -> None: ...
    def begin(self, stream: int, /) -> None: ...
    def collective(
        self, kind: int, element: int, op: int, root: int, source: int, target: int, block: int, /
    ) -> None:
        """Launches one of NCCL's own, even a min or max that drops NaN. 0 stands for no buffer."""
    def group(self, post: Callable[[], object], /) -> None:
        """Calls it inside one NCCL group."""
    def seal(self) -> bool:
        """All is launched. True if the device has some of it to do."""
    def is_complete(self) -> bool: ...
    def run(self, function: Callable[..., _T], /, *arguments: Any) -> _T:
        """Under the watchdog, with the call's deadline."""

def bind_cuda(exchange_capture_mode: int, launches_in_program_order: bool, /) -> None: ...
def watched(deed: str, seconds: float, function: Callable[[], _T], /) -> _T: ...
def await_stuck(rank: int, /) -> None:
    """Returns once a thread is stuck, having said so. The process then has seconds to live."""

def set_launches(operation: Operation, launches: tuple[Launch, ...], /) -> None:
    """Once. A collective's is in the launch order from when it is queued until it has launched."""

def is_first_to_launch(launch: Launch | None, /) -> bool: ...
def waiting_to_launch() -> tuple[int, int]:
    """The collectives and the messages that are in the launch order."""

def is_nccls_own(kind: int, element: int, op: int, /) -> bool:
    """Whether one of NCCL's collectives gives the host's values."""

def land(operation: Operation, result: Any, refusal: BaseException | None, /) -> None:
    """Ends it once the device has. Without a refusal, later collectives may start now."""

class Tracer(Protocol):
    def begin(self, entry: Entry, /) -> int: ...
    def end(self, call: int, monotonic_ns: int, error: str | None, /) -> None: ...

class Operation:
    """One call's work. The engine keeps it, and so its buffers, alive while it is pending."""

    engine: Engine
    kind: Kind
    number: int  # of a collective, counted from 1 in its group; else 0
    label: str
    label_key: int
    started: float
    timeout: float | None
    thread: int
    is_blocking: bool
    is_inner: bool
    # The rest of this paragraph is of nonblocking messages.
    is_blocked: bool  # some thread waits for it with no limit of its own
    is_followed: bool  # by a callback of the program's
    has_lapsed: bool  # a receive's wait has timed out, and the program has not seen it end
    asks: int  # waits and polls
    waits: tuple[float, float]  # seconds of the waits that are over; and when one began, or 0
    receive: Operation | None  # the inner operation by which its task receives

    has_limit: bool  # a probe with a timeout of its own, which it has in place of `timeout`
    callbacks: list[Callable[[], object]] | None  # until it ends
    task: Any
    met: int  # the flags of all ranks, at its last meeting
    lacks_memory: bool
    envelope: tuple[int, bytes] | None  # the sender, and what it says of its GPU array
    launches: tuple[Launch, ...] | None
    launched: bool
    done: bool
    result: Any
    error: BaseException | None
    warned: bool
    is_dropped: bool  # its handle, with the outcome unseen
    excused: type[BaseException] | None  # a failure that is not logged if nobody sees it
    @property
    def call(self) -> tuple[Any, ...]:
        """The fields of its Call, but for a message's peers and tag."""
    @property
    def transfers(self) -> list[tuple[int, int, int, int, int]]:
        """Of a message: peer (-1 for any), tag, a send's index or -1, matched, finished."""
    def wait(self, timeout: float | None, /) -> bool: ...
    def poll(self) -> bool: ...
    def insist(self, claims: bool, /) -> None:
        """Starts a receive that was deferred. If it `claims`, one that lapsed is wanted again."""
    def add_callback(self, callback: Callable[[], object], /) -> bool:
        """False if it is done already."""
    def end(self, result: Any, error: BaseException | None, /) -> bool:
        """Ends one that is held, or any on a halted engine. Else False."""
    def withdraw(self, error: BaseException, /) -> bool:
        """Ends a receive that nothing has matched. Else False."""

class Handle:
    _operation: Operation
    _reports: bool  # a failure is logged if this is dropped
    def __new__(cls, inner: Handle, /, *arguments: Any) -> Self:
        """A second handle on the operation, which takes the reporting over."""
    def _settle(self, timeout: float | None, /) -> BaseException | None: ...
    def _take(self, timeout: float | None, /) -> Any: ...
    def _order_stream(self) -> None:
        """Waits for the launch, and makes the program's current streams wait for the device."""
    def _take_for_stream(self) -> Any: ...

class Engine:
    """One rank's end of a group. It starts on MPI; with one rank it needs none."""

    rank: int
    size: int
    label: str
    timeout: float  # 0 for none
    connection: Any  # to NCCL. With one, it describes and launches plain GPU calls itself
    spins: int  # polls before a wait gives up the processor
    issued: int
    completed: int  # collectives that ended before it halted
    failure: int  # MPI's code, or below 0 for a lack of memory
    is_halted: bool
    is_forked: bool
    is_dropped: bool
    interruption: BaseException | None  # that halted it, by cutting a wait short
    adapter: Adapter
    supervisor: Supervisor | None
    def __new__(cls, address: Address, control: Address | None, control_tag: int, /) -> Self: ...
    def run(self, *call: Any) -> Any:
        """Takes the fields of a Call; the last ones may be left away."""
    def start(self, *call: Any) -> Any: ...
    def step(self, shown: Kind, origin: int, /, *call: Any) -> Operation: ...
    def meet(self, *signature: int) -> Operation:
        """Takes the label's key, kind, op, root, data key and flags."""
    def trade(
        self, shown: Kind, transfers: tuple[tuple[bool, int, Any], ...], tag: int, /
    ) -> Operation:
        """Each transfer is whether it sends, the peer, and a buffer."""
    def inside(self, action: Callable[..., _T], /, *arguments: Any) -> _T:
        """Runs it as a wait: handlers may make no calls, and an exception breaks the group."""
    def attach(self, descriptor: int, local_rank: int, local_size: int, /) -> None:
        """Maps the node's segment, in place of any other. A rank that is alone passes -1."""
    def tries_reading(self) -> bool:
        """Once all have attached: whether this rank may read the memory of its node's others."""
    def share_memory(self, nodes: array[int], can_read: bool, /) -> None:
        """Starts to use the segment. Takes each rank's node, numbered by their lowest ranks."""
    def unshare_memory(self) -> None: ...
    def halt(self) -> None:
        """Moves nothing more, and tells the node. Operations stay pending until each is ended."""
    def halt_if_idle(self) -> bool: ...
    def drop(self, reference: object, /) -> None:
        """The callback of a weak reference to its group."""
    def close(self) -> None:
        """Lets go of MPI, and of all memory but the history."""
    def pending(self) -> list[Operation]:
        """The collectives in order, then all others."""
    def ledger(self) -> list[tuple[int, int, int, int]]:
        """Peer, tag, and the messages sent there and received from there."""
    def unreceived(self) -> list[tuple[int, int, int]]:
        """Peer, tag, and the messages that have come from there and wait."""
    def counts(self, peer: int, tag: int, /) -> tuple[int, int]: ...
    def packets(self, peer: int | None, /) -> tuple[int, int]:
        """Those that were sent and received by MPI; with None, in all."""
    def is_behind(self, peer: int, /) -> bool:
        """Whether shared memory shows that the running collective waits for it."""
    def dissenters(self) -> tuple[list[int], int]:
        """Of the last halo exchange: the neighbours that differed; and how many exchanges had
        failed here before it, since the last collective of another kind."""
    def stray_face(self) -> tuple[int, int] | None:
        """A neighbour whose face shows that it made another call than this rank, and its number."""
    def become_wary(self) -> None:
        """From now on the supervisor vets what ends."""
    def trace_to(self, tracer: Tracer, /) -> None: ...
    def journal(self) -> list[Entry]: ...
    # The control port.
    def send(self, peer: int, record: bytes, /) -> None: ...
    def read_into(self, inbox: list[tuple[int, bytes]], /) -> None: ...
    def unreached(self) -> set[int]: ...

class Frameless:
    def __new__(
        cls,
        function: Callable[..., Any],
        callee: str,
        names: tuple[str, ...],
        fields: tuple[Any, ...],
        places: bytes,
        positional: int,
        required: int,
        /,
    ) -> Self:
        """frameless.c has the meanings."""
    def __call__(self, *arguments: Any, **keywords: Any) -> Any: ...

class Port:
    def __new__(cls, address: Address, tag: int, /) -> Self: ...
    def send(self, peer: int, record: bytes, /) -> None: ...
    def read_into(self, inbox: list[tuple[int, bytes]], /) -> None: ...
    def unreached(self) -> set[int]: ...

def install(**hooks: Any) -> None:
    """Gives the engine what it needs of Python. binding.h lists the names."""

def bind_mpi(
    functions: tuple[int, ...],
    byte: int,
    any_source: int,
    source_offset: int,
    comm: int,
    restriction: int,
    /,
) -> bool:
    """False unless a message to self works on `comm`.

    `restriction` is 1 if threads have to take turns in MPI, and 2 if only this one may call it.
    """

def install_mpi4py(
    name_type: type,
    in_place: object,
    datatypes: tuple[tuple[object, int, int, int, int, str], ...],
    ops: tuple[tuple[object, int], ...],
    /,
) -> None:
    """What the engine may take of mpi4py's calls.

    A datatype comes with its key, its size, its index in REDUCIBLE, a bit for each op that it
    takes, and the buffer formats that stand for it. An op comes with its index in OPS.
    """

def mpi4py_runner(engine: Engine, finish: Callable[..., None], /) -> Callable[..., None]:
    """As `engine.run`. Unless that returns None, `finish` gets its result or error, and the fields.

    From now on the engine's waits never sleep.
    """

def mpi4py_receiver(
    post: Callable[..., object],
    go_on: Callable[..., None],
    proc_null: int,
    status_type: type,
    handle_at: int,
    status_at: int,
    /,
) -> Callable[..., None]:
    """As Recv. The offsets are those of MPI's own request and status in mpi4py's objects.

    Unless it ends at once, `go_on` gets the request or None, MPI's error code, and the arguments.
    """

def unbind_mpi() -> None: ...
def die_within(seconds: float, /) -> None:
    """Ends this process by SIGALRM. Time in which it is stopped does not count."""

def stage_receives() -> None:
    """From now on MPI writes to no `out`, so a failed call's is the program's again at once."""

def start_progress() -> None: ...
def stop_progress() -> None: ...
def serve_when_summoned() -> bool:
    """One turn of Python's background thread. False once it is to stop."""

def poll_until(finished: Callable[[], object], timeout: float | None, /) -> bool:
    """Advances every group until `finished()`. False if the timeout passed first."""

def poll_once() -> None:
    """Advances every group a little, unless this thread may not."""

def catch_up() -> None:
    """Concludes the operations that have ended while no thread looked."""

def check_entry(engine: Engine | None, /) -> None:
    """Raises, with nothing harmed, if this thread may not make a call now."""

def is_inside() -> bool:
    """Whether this thread is in a wait, so that the caller is a signal handler."""

def is_in_callback() -> bool: ...
def is_waiting() -> bool:
    """Whether any thread of the program waits for a call."""

def release_abandoned() -> None:
    """Lets go of the failed calls' buffers that MPI has done with."""

def ended_work(kind: Kind, result: Any, error: BaseException | None, /) -> Any: ...
def array_key(element_key: int, shape: tuple[int, ...], /) -> int: ...
def entries_key(keys: tuple[Any, ...] | None, array_keys: tuple[int, ...], /) -> int: ...
def segment_offset(rank: int, size: int, /) -> int:
    """Where a rank's part of the segment starts. With `rank == size`, the segment's length."""

def map_bytes(descriptor: int, length: int, /) -> NDArray[Any]:
    """A file's bytes, mapped while any view lives; with -1, zeros that are in no file."""

def seal_bytes(mapped: NDArray[Any], /) -> None:
    """Makes what `map_bytes` gave read-only for good, also to libraries that ignore the flag."""

def traffic() -> tuple[int, int, int]:
    """The sends and receives that this process's engines have given MPI, and the bytes sent."""

def fold_key(array_key: int, initial: NDArray[Any], /) -> int:
    """Of an exscan with these bytes for its initial; with none, of "argmin" or "argmax"."""

def find_window(values: NDArray[Any], element: int, /) -> tuple[int, int]:
    """The lowest and highest digit of any sum of a contiguous array's values: core/exact_sum.h.

    `element` is an index in REDUCIBLE, or -1 for long double.
    """

def add_columns(sums: NDArray[Any], low: int, values: NDArray[Any], element: int, /) -> None:
    """Each row of `sums` takes a column. Its first digit is `low`, and it covers the window."""

def round_sums(sums: NDArray[Any], low: int, results: NDArray[Any], /) -> None: ...
def in_ieee_mode(function: Callable[..., _T], /, *arguments: Any) -> _T:
    """Calls it in the default floating-point mode, whatever the thread has set."""

def view_tensor(tensor: object, /) -> NDArray[Any] | None:
    """The memory of a contiguous CPU tensor that holds its values as they read; else None."""

def claim_storage(storage: object, /) -> object:
    """While the result lives, so does the CPU storage's present memory, even past a `resize_`."""

def use_exchange_api(wanted: bool, /) -> bool:
    """For tests: whether to read tensors by DLPack's C table, or as on older torch. True if so."""

def select_kernels(name: str | None, /) -> str | None:
    """Picks "avx512", "avx2" or "portable", or with None the best. None if the CPU lacks them."""
