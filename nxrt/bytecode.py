"""The bytecode, and the layout of each table of int64 words that Python shares with the executor.

The enums from `State` to `Job` are struct layouts: a member is a field's offset, in words.
"""

from enum import IntEnum, auto

INSTRUCTION_WORDS = 5
"""An operation, a destination register, and three operands."""
RUN_SLOTS = 1024
"""How many runs of one session may be under way at once. Further ones wait their turn."""
MAX_NESTING = 16
"""How many bodies of If, Loop and Scan nodes may lie inside one another."""
STRINGS_DEPTH = MAX_NESTING + 1
"""The workspace that holds the outputs of strings, as offsets, until the run hands them to ORT."""
STATUS_DEPTH = STRINGS_DEPTH + 1
"""The workspace that holds a GPU's status word."""


class Op(IntEnum):
    """Operands `a`, `b` and `c` are registers, except where they are said to be numbers."""

    ADD = 0
    MULTIPLY = auto()
    FLOOR_DIVIDE = auto()
    MIN = auto()
    MAX = auto()
    LESS = auto()
    EQUAL = auto()
    SELECT = auto()
    RANK = auto()
    """The rank of input number `a`."""
    SIZE = auto()
    """The size of axis number `b` of input number `a`."""
    ELEMENT = auto()
    """Element number `b` of input number `a`, as a signed integer of `c` bytes."""
    INPUT = auto()
    """The address of input number `a`."""
    REGISTER = auto()
    """The address of register `a`."""
    BYTE = auto()
    """The byte at address `a`."""
    CALL = auto()
    """Call the function in word number `a` of the state, with three registers from `b` on."""
    JUMP_UNLESS = auto()
    """Go to instruction number `b` unless `a` is set."""
    CHECK = auto()
    """Unless `a` is set, fail as if launch number `b` had given error code number `c`."""
    GUARD = auto()
    """Go on to the next variant unless `a` is set. No guard follows an OUTPUT or a LAUNCH."""
    WORKSPACE = auto()
    """The address of `a` bytes, for the graph or body at nesting depth number `b`."""
    OUTPUT = auto()
    """The address of output number `a`, whose shape is the number `c` of registers from `b` on."""
    STRINGS = auto()
    """Fill output number `a`, of rank number `c`, with strings.

    From register `b` on are the address of a text, that of each string's offset in it, their
    count, and the shape. The offsets are overwritten.
    """
    DETACH = auto()
    """Move each input that overlaps an output to a copy, and fail if two outputs overlap.

    From register `a` on are the `Extent`s of all inputs, then those of number `b` of outputs.
    """
    LAUNCH = auto()
    """Run wave number `b`, which is described in the registers from `a` on."""
    POLL = auto()
    """Fail if `RunOptions.terminate` is set. LAUNCH does so too."""
    END = auto()
    FLOAT_ADD = auto()
    """From here on, a register may hold the bits of a float64."""
    FLOAT_MULTIPLY = auto()
    FLOAT_DIVIDE = auto()
    FLOAT_LESS = auto()
    FLOAT_ROUND = auto()
    """`a`, rounded to the nearest float32."""
    FLOAT_WIDEN = auto()
    """The float32 whose bits are the low half of `a`."""
    TO_FLOAT = auto()
    TO_INTEGER = auto()
    """The whole part of `a`, or the least int64 if that does not fit."""
    STATUS = auto()
    """From here on, for a GPU only. The address of a zeroed word, for a kernel's error code."""
    CHECK_STATUS = auto()
    """Wait for the kernels. If the word at `a` is set, fail as if launch number `b` gave it."""


OPERANDS = dict.fromkeys(Op, "rr") | {
    Op.SELECT: "rrr", Op.RANK: "n", Op.SIZE: "nn", Op.ELEMENT: "nnn", Op.INPUT: "n",
    Op.REGISTER: "t", Op.BYTE: "r", Op.CALL: "nt", Op.JUMP_UNLESS: "rn", Op.CHECK: "rnn",
    Op.GUARD: "r", Op.WORKSPACE: "rn", Op.OUTPUT: "ntn", Op.DETACH: "tn", Op.LAUNCH: "tn",
    Op.STRINGS: "ntn",
    Op.POLL: "", Op.END: "", Op.FLOAT_ROUND: "r", Op.FLOAT_WIDEN: "r", Op.TO_FLOAT: "r",
    Op.TO_INTEGER: "r", Op.STATUS: "", Op.CHECK_STATUS: "rn",
}  # fmt: skip
"""Whether each operand is a register, a number, or the first register of a table."""


class State(IntEnum):
    """The executor's state for one partition. From REPORT on, the words are function pointers."""

    FIRST_VARIANT = 0
    INPUT_COUNT = auto()
    SLOTS = auto()
    CORES = auto()
    INPUT_ORDER = auto()
    """If set, a table with ORT's number for each input."""
    OUTPUT_ORDER = auto()
    WATCH = auto()
    """The process's table of `Watch` words."""
    MEMORY_INFO = auto()
    """If set, the `OrtMemoryInfo` of the allocator that lends each run its workspace."""
    GPU = auto()
    """For a partition on a GPU, its table of `Gpu` words."""
    REPORT = auto()
    RUN_TASK = auto()
    AllocatorAlloc = auto()
    AllocatorFree = auto()
    ReleaseAllocator = auto()
    ReleaseStatus = auto()
    KernelContext_GetAllocator = auto()
    KernelContext_GetInput = auto()
    KernelContext_GetOutput = auto()
    KernelContext_ParallelFor = auto()
    FillStringTensor = auto()
    GetTensorElementTypeAndShapeDataReference = auto()
    GetTensorData = auto()
    GetTensorMutableData = auto()
    mmap = auto()
    munmap = auto()
    madvise = auto()
    mprotect = auto()
    memmove = auto()
    memset = auto()
    sched_yield = auto()
    clock_gettime = auto()


class Gpu(IntEnum):
    """What the executor needs of a GPU. After THREADS, the words are function pointers."""

    CONTEXT = 0
    STREAM = auto()
    """The one that stands behind all the streams that ORT gets from nxrt."""
    THREADS = auto()
    """In each block."""
    KernelContext_GetGPUComputeStream = auto()
    cuCtxPushCurrent_v2 = auto()
    cuCtxPopCurrent_v2 = auto()
    cuLaunchKernel = auto()
    cuMemAlloc_v2 = auto()
    cuMemFree_v2 = auto()
    cuMemcpyDtoDAsync_v2 = auto()
    cuMemcpyDtoHAsync_v2 = auto()
    cuMemsetD8Async = auto()
    cuStreamSynchronize = auto()


class Watch(IntEnum):
    """How runs find `RunOptions.terminate`."""

    LATEST_FLAG = 0
    """The address of that flag for the run that began last. It may be gone: only compare it."""
    CONTEXT_WORD = auto()
    """Which word of a kernel context points to its run's flag, or 0 until a run has found out."""


class Variant(IntEnum):
    """One compiled program, in a linked list. A run takes the first whose guards hold."""

    NEXT = 0
    CODE = auto()
    REGISTERS = auto()
    """The address of the registers' initial values."""
    REGISTER_COUNT = auto()
    TIMINGS = auto()
    """If set, where to add up each wave's nanoseconds."""


class Slot(IntEnum):
    """The memory of one concurrent run. Each area is two words: its address and its capacity."""

    BUSY = 0
    INPUTS = 1
    REGISTERS = 3
    COPIES = 5
    WORKSPACE = 7
    """One area for each nesting depth. For a GPU, these and COPIES are in its memory."""
    DOWNLOAD = 47
    """No area, but one word, to which a number is copied from a GPU."""
    WORDS = 48


class Fed(IntEnum):
    """One input of a run."""

    DATA = 0
    RANK = auto()
    SHAPE = auto()
    WORDS = auto()


class Extent(IntEnum):
    """The memory of an input or an output."""

    ADDRESS = 0
    BYTES = auto()
    TWIN = auto()
    """For an input, the one output address that it may alias without being copied."""
    ELEMENT_BYTES = auto()
    """On a GPU, the address must be a multiple of this."""
    WORDS = auto()


class Job(IntEnum):
    """One launch. A wave is stored as the number of its jobs, followed by the jobs."""

    FUNCTION = 0
    FRAME = auto()
    ITEMS = auto()
    CYCLES = auto()
    NUMBER = auto()
    TASKS = auto()
    ERROR = auto()
    WORDS = auto()
    ARGUMENTS = CYCLES
    """For a GPU, how many words the frame has. As many follow it, for their addresses."""


class Event(IntEnum):
    """Why the executor calls Python, as `report(event, a, b, c)`."""

    NO_VARIANT = 0
    """`a` is the table of inputs. The executor tries once more if Python raises nothing."""
    STILL_NO_VARIANT = auto()
    OVERFLOW = auto()
    """`a` is the table of inputs."""
    OUT_OF_MEMORY = auto()
    """For `b` bytes in the slot's area `c`. For a workspace, `a` is the table of inputs."""
    KERNEL_FAILED = auto()
    """In the variant at `a`, launch number `b` gave error code `c`."""
    NO_OUTPUT = auto()
    """ORT answered the request for output number `a` with the status `b`, which Python frees."""
    OUTPUTS_OVERLAP = auto()
    """Outputs number `a` and `b` share memory."""
    TERMINATED = auto()
    DRIVER_FAILED = auto()
    """From here on, for a GPU only. The function in word `a` of `Gpu` gave the error code `b`."""
    MEMORY_IS_SHORT = auto()
    """Python gives idle memory back to the driver, and the executor asks once more."""
    TOO_MANY_BLOCKS = auto()
    NO_OUTPUT_MEMORY = auto()
    """ORT's allocator had no `b` bytes for output number `a`."""
    UNALIGNED_OUTPUT = auto()
    """Output number `a` is bound to an address that is no multiple of its element's size."""
