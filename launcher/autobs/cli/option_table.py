"""How each option is typed and described. The command line, the variables and the settings files all use this."""

from dataclasses import dataclass
from typing import Any

from autobs.core import readers
from autobs.core.readers import Reader, one_of, real, whole
from autobs.core.scaling import LrScaling
from autobs.planning.goals import GOALS


@dataclass(frozen=True)
class Option:
    """One option of the launcher. Its value goes to the field of `Options` with the same name."""

    metavar: str  # The value's placeholder in --help, such as "N". Empty for a flag that takes no value.
    reader: Reader[Any]  # Converts and checks the typed text.
    help: str
    repeats: bool = False  # Whether the option may be given several times, as `--keep` may.
    choices: tuple[str, ...] = ()

    @property
    def is_path(self) -> bool:
        return self.reader is readers.path

    def read(self, text: str, source: str) -> Any:
        return readers.read(self.reader, text, source)


def _switch(help: str) -> Option:
    return Option("", readers.switch, help)


_SECONDS = real(0.1, 10**6, "seconds from 0.1 to 1,000,000")
_RULES = {rule.value: rule for rule in LrScaling}

# fmt: off
# The options, under their headings in --help.
GROUPS = {
    "What to search for": {
        "--goal": Option(
            "GOAL", one_of({name: name for name in GOALS}), f"One of {', '.join(GOALS)}. Default: balanced.",
            choices=tuple(GOALS)),
        "--lr-scaling": Option(
            "RULE", one_of(_RULES), "How the learning rate follows the size: sqrt (default), linear or none.",
            choices=tuple(_RULES)),
        "--scale-schedule": _switch("Move step budgets, warm-ups, intervals and per-step decays with the batch."),
        "--no-switches": _switch("Leave settings such as activation checkpointing and loader workers as they are."),
        "--fast-math": _switch("Also try TF32, mixed precision, channels_last and torch.compile. They alter rounding."),
        "--recipe-gpus": Option(
            "N", whole(1, 10**6), "The script's settings are meant for N GPUs. Train that recipe on the ones here."),
        "--max-batch-size": Option("N", whole(), "The largest batch size on one device."),
        "--min-batch-size": Option("N", whole(), "The smallest batch size on one device."),
        "--multiple-of": Option("N", whole(), "Choose only multiples of N."),
        "--global-batch-size": Option("N", whole(), "Hold N samples in each optimizer step, over all devices."),
    },
    "Ranks and memory": {
        "--nproc": Option("N", readers.ranks, "Ranks on each node. Default: the number of GPUs, or 1 without any."),
        "--memory-limit": Option("SIZE", readers.memory, "Memory for each rank, such as 2GiB. Default: what is free."),
        "--margin": Option(
            "F", real(0, 0.95, "a share from 0 to 0.95, such as 0.1"),
            "Share of that memory kept free. Default: 0.05 on a GPU, 0.15 on the CPU."),
        "--node-timeout": Option("S", _SECONDS, "Wait S seconds for the other nodes to come. Default: 300."),
    },
    "When a setting cannot be found": {
        "--batch-arg": Option("NAME", readers.name, "The script's setting for the batch size."),
        "--lr-arg": Option(
            "NAME", readers.name, "Its setting for a learning rate. Repeat it for several.", repeats=True),
        "--accum-arg": Option("NAME", readers.name, "Its setting for gradient accumulation."),
        "--default-batch-size": Option("N", whole(), "Its default batch size, if no trial shows it."),
        "--default-lr": Option(
            "X", real(1e-30, 1e6, "a positive number, such as 3e-4"),
            "Its default learning rate, if no trial shows it."),
        "--default-total-steps": Option(
            "N", whole(1, 10**15), "The optimizer steps of its whole run, if no trial shows them."),
        "--dataset-size": Option("N", whole(1, 10**15), "Samples in the whole training set."),
    },
    "Trials": {
        "--trial-steps": Option("N", whole(1, 10**6), "Optimizer steps in a trial, at least. Default: 3."),
        "--trial-timeout": Option("S", _SECONDS, "End a trial after S seconds without progress. Default: 300."),
        "--max-trials": Option("N", whole(1, 1000), "Take the best size found in N trials."),
        "--keep": Option(
            "PATH", readers.path, "Keep what trials write there before they start to train. Repeat it for several.",
            repeats=True),
        "--allow-host": Option(
            "HOST", readers.host, "Let trials send anything to this host. Repeat it for several.", repeats=True),
        "--no-overlayfs": _switch("Hold back the trials' writes without mounting overlayfs."),
        "--no-cache": _switch("Neither use nor store the last search."),
    },
    "Plans and output": {
        "--plan": Option(
            "FILE", readers.path, "Use the plan in FILE with no trial. If there is none, search and write it."),
        "--report": Option("FILE", readers.path, "Write an HTML page with charts of speed and memory."),
        "--settings": Option("FILE", readers.path, "Read options from FILE instead of autobs.toml."),
        "--retry-on-oom": Option(
            "N", whole(0, 100), "If the run dies of memory, restart it at half the size or less, up to N times."),
        "--explain": _switch("Also say why each size was tried and each setting chosen, and keep the trials' output."),
        "--dry-run": _switch("Search and print the plan, but launch nothing."),
        "--json": _switch("Print the plan as JSON on stdout, and launch nothing."),
    },
}
# fmt: on
OPTIONS = {name: option for group in GROUPS.values() for name, option in group.items()}


def own_name(flag: str) -> str:
    """Return our name for an option. torchrun's --nproc-per-node is our --nproc."""
    return "--nproc" if flag == "--nproc-per-node" else flag


def field_name(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")
