"""Records of what a trial (a short run of the user's script) observes, such as a step, a loader or a failure.

The probe, our code inside the script's process, writes them. `core/report.py` gathers them.
"""

import enum
import re
from dataclasses import dataclass, field

from autobs.core.oom import Cause, is_peer_failure
from autobs.core.phases import Phase
from autobs.core.search import Result


class Stage(enum.StrEnum):
    """What the script is doing at the moment."""

    STARTING = "starting"
    TRAINING = "training"
    EVALUATING = "evaluating"


class Resource(enum.StrEnum):
    """What a trial can run out of."""

    MEMORY = "memory"  # The memory of the device that trains.
    HOST_MEMORY = "host memory"
    SHARED_MEMORY = "/dev/shm"


@dataclass(frozen=True)
class Failure:
    """Why a rank of a trial failed."""

    cause: Cause
    summary: str
    traceback: str = ""
    hint: str = ""
    wanted_bytes: int = 0  # The bytes in use, plus the allocation that failed.
    resource: Resource = Resource.MEMORY  # What ran short, if the cause is a lack of memory.
    missed_write: bool = False  # The rank needs a file that the first node's trial wrote only inside its sandbox.
    is_ours: bool = False  # The error is in autobs's probe, and not in the script.
    # The script starts its own training processes, so it has to be launched as a command.
    starts_its_ranks: bool = False

    @staticmethod
    def summary_of_exit(status: int, last_line: str) -> str:
        """The summary for a process that has failed without a traceback."""
        return f"exit status {status}, and its last output was: {last_line[:400]}"

    @property
    def place(self) -> str:
        """The traceback's last file and line, in parentheses and after a space, or ""."""
        return "".join(f" ({frame})" for frame in re.findall(r'File ".*", line \d+', self.traceback)[-1:])

    @property
    def is_peer_failure(self) -> bool:
        return self.cause is Cause.OTHER and is_peer_failure(self.summary)


@dataclass(frozen=True)
class Memory:
    """A rank's memory use on one device, and what it is allowed."""

    device: str
    peak_bytes: int
    resting_bytes: int  # What stays between steps: weights, optimizer state, the interpreter.
    limit_bytes: int
    budget_bytes: int  # The limit minus the safety margin.
    # The peak including the allocator's cache, if the allocator never had to release any of that cache.
    reserved_bytes: int = 0
    block_bytes: int = 0  # The largest block that a step allocates and frees.

    def is_rise(self, earlier: int, peak: int) -> bool:
        """Whether `peak` exceeds `earlier` by more than noise. Host memory is noisy by a few percent."""
        return peak > earlier * (1.04 if self.device == "CPU" else 1.005)

    @property
    def load(self) -> float:
        """The peak as a share of the budget."""
        return self.peak_bytes / max(self.budget_bytes, 1)

    def as_result(self, size: int) -> Result:
        """This memory use as the search's result for a batch size that fits."""
        parts = (self.resting_bytes, self.reserved_bytes, self.block_bytes)
        resting, reserved, block = (part / max(self.budget_bytes, 1) for part in parts)
        return Result(size, True, self.load, resting, reserved_load=reserved, block_load=block)


@dataclass(frozen=True)
class Loader:
    """What a trial saw of the training DataLoader."""

    batch_size: int
    dataset_size: int | None
    epoch_samples: int | None  # The samples that this rank gets in one epoch.
    drop_last: bool
    batches: int | None = None  # The batches in an epoch, if the script has a custom batch sampler.
    # The mean size of the batches so far, if a custom batch sampler has no length and its batches differ.
    mean_batch_size: float | None = None
    workers: int = 0
    is_a_stream: bool = False  # The dataset is an IterableDataset.
    # The loader states no batch size, and its batches differ in size. `batch_size` is then the largest seen.
    is_uneven: bool = False


@dataclass(frozen=True)
class Shard:
    """One rank's part of any DataLoader."""

    name: str  # The file:line that creates the DataLoader.
    batches: int | None
    # `samples`, `batch_size` and `drop_last` are known only if torch's own BatchSampler makes the batches.
    samples: int | None = None
    batch_size: int | None = None
    drop_last: bool = False


@dataclass(frozen=True)
class ParamGroup:
    """A parameter group's learning rate, as it was set up."""

    built: float  # The learning rate with which the optimizer was constructed.
    is_default: bool = False  # `built` is 0 or the optimizer's own default, so the loop may set the real one.
    base: float | None = None  # The learning rate to which its scheduler warms up, if it has one.
    optimizer: str = ""  # The name of the optimizer's class.
    adds_weight_decay: bool = False  # The optimizer adds weight decay to the gradient, as Adam does and AdamW does not.
    numbers: tuple[str, ...] = ()  # The group's other initial hyperparameters, such as "weight_decay=0.01".


@dataclass(frozen=True)
class Step:
    """One optimizer step, with what happened since the one before it."""

    batches: int
    opens_epoch: bool = False
    closes_epoch: bool = False  # The step ends an epoch, so it may have fewer batches than the accumulation.
    spans_epochs: bool = False  # The step may include the leftover batches of the previous epoch.
    phase: Phase = Phase.FIRST_STEPS
    is_timed: bool = False
    has_intervals_due: bool = False  # The trial forced checks such as `if step % 500 == 0` to be true in this step.
    epoch: int = 1  # The epoch's number. An epoch that the trial ended early counts as a whole one.
    optimizer: int = 0  # The optimizer's index, which rises when another optimizer takes over.
    lrs: tuple[float, ...] = ()  # The learning rate of each parameter group, or 0 for a group that has not stepped.
    # The time that the step would take in the real run: with the whole of any evaluation, and without the probe's own
    # work.
    seconds: float = 0.0
    waited: float = 0.0  # The part of `seconds` spent waiting for the training loader.
    queued: float = 0.0  # The seconds of work still queued on the GPU when the step asked for its batches, if measured.
    updating: float = 0.0  # The part of `seconds` after the last backward pass, if measured.
    # The seconds that torch.compile took, which are not in `seconds`. The run spends them only once.
    compiling: float = 0.0
    # The sum of the losses of the step's batches, in the phases that record it. A NaN is stored as infinity.
    loss: float | None = None
    has_evaluated: bool = False
    peak_bytes: int = 0  # The peak memory of the trial so far.
    inputs: int = 0  # The largest number of tensor elements in the model's inputs.
    allocated_bytes: int = 0  # The most bytes that one batch allocated on a GPU, freed or not.
    # The batches that the step drew from the training loader. `batches` counts those that it trained on.
    drawn: int = 0
    evaluations: int = 0  # The number of different datasets that have been evaluated since the first step.


class Usage(enum.StrEnum):
    """How a script uses a number, such as `max_steps`, with a step or epoch counter.

    A `Usage` is recorded for a `Use`, mostly while the user's code or a library computes with a watched setting.
    `Meeting` is the counterpart for a `StepNumber`, which is found by reading the source of the user's training loop.
    """

    LOOP = "loop"  # range(number), or islice(batches, number).
    THRESHOLD = "threshold"  # counter >= number.
    INTERVAL = "interval"  # counter % number.
    SPAN = "span"  # counter / number, counter - number, or a length of one of torch's schedulers.
    CADENCE = "cadence"  # A period of the learning rate: a cycle, or a literal interval between a scheduler's steps.
    # STOP and FIXED_PERIOD are read from the source of the running loop.
    STOP = "stop"  # A threshold that leaves a loop, as in `if step >= max_steps: break`.
    # An interval that a trial cannot force, and whose work may need memory, as in `if step % 500 == 0: evaluate()`.
    FIXED_PERIOD = "fixed period"


@dataclass(frozen=True)
class CounterSample:
    """The values of a number and of the counter that it is compared with, at the end of one step."""

    batches: int  # The number of batches that the trial has trained on so far.
    epoch: int
    number: float
    counter: float


@dataclass(frozen=True)
class Use:
    """One line where the script compares a number with a counter, as in `step % eval_every`."""

    place: str  # The file:line of the comparison.
    usage: Usage
    names: tuple[str, ...]  # The settings, attributes or keys that the number comes from.
    counter_samples: tuple[CounterSample, ...] = ()  # The samples from the first few steps, and the latest one.
    # For a loop, the indices still ahead at which the script does something new, as in `if epoch == 30`. The loop's
    # last index is left out.
    trigger_epochs: tuple[int, ...] = ()

    @property
    def follows_the_epochs(self) -> bool:
        """Whether the counter rose by one with each epoch."""
        first, last = self.counter_samples[0], self.counter_samples[-1]
        return last.counter - first.counter == last.epoch - first.epoch > 0


@dataclass(frozen=True)
class Scan:
    """How much of a dataset of unequal samples was searched for its largest."""

    seen: int
    total: int | None
    # The samples were seen to differ in size. If False, only a collate function that pads suggests so.
    varies: bool = True
    unseen_growth: float = 1.0  # The factor by which an unscanned sample may exceed the largest scanned one.


@dataclass(frozen=True)
class Loading:
    """What it takes to load the training samples."""

    cpu_share: float = 1.0  # The share of the loading time spent on the CPU. The rest is waiting, as for a file system.
    is_cached: bool = False  # The dataset keeps what it has read, in the process that read it.
    # The seconds from one batch to the next while all workers are busy. It is 0 if no worker was timed.
    worker_seconds: float = 0.0


@dataclass(frozen=True)
class SizeTiming:
    """A few timed steps on typical batches of one size."""

    size: int
    seconds: float  # The time of one batch with its share of the optimizer step, and without data loading.
    loading_seconds: float = 0.0
    padding: float = 0.0  # The share of a batch that is padding, if each sample is padded to the batch's longest.

    def seconds_with(self, workers: int) -> float:
        """The seconds of a batch with its loading. With `workers`, loading overlaps with training."""
        return max(self.seconds, self.loading_seconds / workers) if workers else self.seconds + self.loading_seconds


@dataclass(frozen=True)
class Climb:
    """The memory and speed of other batch sizes, measured by feeding them to the script within one trial.

    The script still believes in its own size, so this is only a prediction.
    """

    # The memory use of each size on a batch of the largest samples, by rising size. The script's own size is first.
    measured_sizes: tuple[Result, ...] = ()
    # The timings in the order in which they were taken. Sizes take turns, so one may appear several times.
    turns: tuple[SizeTiming, ...] = ()
    # The batch size being fed now, or 0. If it is not 0 when the trial ends, the trial ended during the climb.
    feeding: int = 0
    # A failure that the fed batches may have caused, so it does not count against the trial's own batch size.
    failure: Failure | None = None
    samples: int = 0  # The total number of samples that the climb fed to the script.
    # No other timed size was faster than the script's own, or no larger size fits in memory.
    found_no_gain: bool = False

    @property
    def has_begun(self) -> bool:
        return bool(self.measured_sizes)


@dataclass(frozen=True)
class Reading:
    """The loss and the gradient of one optimizer step."""

    batches: int
    loss: float  # The sum of all losses that the script called `backward` on.
    gradient: tuple[float, ...]  # The gradient that the optimizer got, before any clipping, compressed into a few sums.
    untouched: int = 0  # The number of the optimizer's trainable parameters that got no gradient.


@dataclass(frozen=True)
class Objective:
    """The losses and gradients of a few steps taken with the weights held at their initial values."""

    weights: str = ""  # A fingerprint of the initial weights, equal for trials that began with the same ones.
    # Each batch was filled by repeating this many samples, which are the same in all trials. 0 means that the script's
    # ordinary batches were used.
    repeated_samples: int = 0
    readings: tuple[Reading, ...] = field(default=(), repr=False)
    clips: bool = False  # The script clips the gradient.
    is_fp32: bool = False  # The script uses neither autocast nor 16-bit weights.


class Meeting(enum.StrEnum):
    """How the user's code combines the step counter with a number.

    A `Meeting` describes a `StepNumber`, which is found by reading the source of the training loop and may be a
    literal. `Usage` is the counterpart for a `Use`, which is mostly recorded while code computes with a watched
    setting.
    """

    THRESHOLD = "threshold"  # step == 4000, or min(step, 4000).
    INTERVAL = "interval"  # step % 4000, or step // 4000.
    RAMP = "ramp"  # A value that rises or decays evenly, such as step / 4000.


class Guarded(enum.StrEnum):
    """What the user's code does when the step counter reaches a number."""

    LOGGING = "logging"
    EVALUATION_OR_CHECKPOINT = "evaluation or checkpoint"
    OTHER = "other"


@dataclass(frozen=True)
class StepNumber:
    """A number that the user's code compares with the step counter, or divides it by."""

    place: str  # The file:line of the expression.
    meeting: Meeting
    guarded: Guarded
    # The number, converted to optimizer steps. For a ramp, the steps in which the value changes by 1, or by a factor of
    # e.
    steps: float
    is_literal: bool = False  # The number is hard-coded, as in `step % 500`, so no option can change it.


@dataclass(frozen=True)
class MovingState:
    """Something other than the optimizer's weights that changes with each step."""

    name: str
    # The state is a container that grows or a NumPy array that changes, such as a replay buffer. If False, it is a
    # tensor, such as an average of the weights.
    is_data: bool = False
    rate: float | None = None  # For an average of the weights, the share of the new weights in each step.


@dataclass(frozen=True)
class StatedLength:
    """The run's length, as a framework's trainer states it. What it does not know is 0."""

    steps: int
    epochs: float
    stopped_by: str = ""  # A callback that may end the run sooner, such as EarlyStopping.


@dataclass(frozen=True)
class Inspection:
    """What the steps do besides training the weights."""

    is_complete: bool = False  # The inspection phase ran to its end.
    unknown_optimizer: str = ""  # The name of an optimizer for which no learning rate scaling rule is known.
    # The number of forward passes in training mode without gradients, as when an RL agent collects experience.
    calls_without_gradients: int = 0
    step_numbers: tuple[StepNumber, ...] = ()
    moving_state: tuple[MovingState, ...] = ()
    loops: tuple[str, ...] = ()  # The file and line of each of the user's loops around a step, the outer ones first.
    early_stop: str = ""  # The line or the callback that may end the run before its limit.
    stated_length: StatedLength | None = None
    edits_weights: bool = False  # The script changes the weights by hand between two optimizer steps.
    trains_other_weights: bool = False  # Two steps of one optimizer had gradients for different weights.
    # The file:line of a `backward` or `autograd.grad` call in a loop that the trial's steps did not run.
    other_gradient: str = ""
    norm_momentum: float = 1.0  # The lowest momentum of any normalisation layer that tracks running statistics.
    # A statistic over the batch in the loss that is neither a sum nor a mean, such as `x.std()`, with its file:line.
    batch_statistic: str = ""
    # A metric that the evaluation computes per batch and whose average depends on the batch size, such as F1, with its
    # line.
    batch_score: str = ""
    # A description of how the samples of a batch affect each other's gradient, or "" if none was found.
    dependence: str = ""


@dataclass(frozen=True)
class Recomputation:
    """What the first backward passes showed of activation checkpointing."""

    is_on: bool = False  # A module ran again in the backward pass, or would have if its inputs required gradients.
    changes_buffers: bool = False  # The second forward pass updated buffers, as BatchNorm does.
    # No input of a checkpointed block requires a gradient, so reentrant checkpointing gives that block none.
    has_frozen_inputs: bool = False


@dataclass(frozen=True)
class Arithmetic:
    """How the script computes. A format is the name of a dtype, such as "float32", or empty if it is unknown."""

    matmul_format: str = ""  # The dtype of most outputs of matrix products.
    convolution_format: str = ""
    weight_format: str = ""  # The dtype of most trainable weights.
    uses_tf32: bool = False
    scales_its_loss: bool = False
    is_channels_last: bool = False
    is_compiled: bool = False
    device_has_tf32: bool = False
    device_has_bf16: bool = True


@dataclass(frozen=True)
class Holdings:
    """The bytes that a rank needs for its model, including those that it failed before it could allocate."""

    weights: int = 0
    gradients: int = 0
    optimizer: int = 0
    resting_gradients: int = 0  # The bytes of the gradients that are still allocated when a step begins.
    activations: int = 0  # The most bytes that a forward pass saved for the backward pass, on a GPU.
    trained_numbers: int = 0  # The number of elements in the trainable parameters. It is not in bytes.
    # The optimizer's class, or "" if the rank failed before building one. `optimizer` then assumes AdamW.
    optimizer_name: str = ""
    # The model has run, so all its weights are counted. If False, the rank may have had more to build.
    is_whole: bool = False
