"""Fake scripts whose habits, and the names and values of whose settings, are drawn at random."""

from autobs.core import variables
from autobs.core.oom import Cause
from autobs.core.scaling import LrScaling
from fake_script import FakeScript, Reads

# The real setting and its decoys draw from one list, so that no name can be trusted.
BATCH_NAMES = ["--batch-size", "--bs", "--micro_batch", "--replay-batch", "--global-batch-size", "--chunk", "--depth"]
LR_NAMES = ["--lr", "--learning-rate", "--max-lr", "--head-lr", "--critic-lr", "--eta", "--val-split", "--alpha"]
ACCUM_NAMES = ["--grad-accum", "--accum-steps", "--update-freq", "--every", "--layers"]
WORDS = ["data/train", "--out runs/lr={lr}", "--name lr={lr}", "--tag batch_size={size}", "--amp", "--seed 8"]
OWN_RULES = [
    lambda lr, size: lr * size / 256,
    lambda lr, size: lr * (size / 8) ** 0.5,
    lambda lr, size: lr * max(1, size / 32),
]
WARM_UPS = [lambda steps: 10, lambda steps: 2000, lambda steps: steps, lambda steps: 0.1 * 3 * steps]


def random_case(random):
    """A script and the launcher's options for it."""
    size, lr = random.choice([1, 2, 4, 8, 12, 32, 96]), random.choice([0.1, 0.01, 0.001, 3e-4])
    script = FakeScript({}, world=random.choice([1, 1, 2, 8]))
    script.samples = random.choice([4097, 50_000, 10**6]) * script.world
    script.room = random.choice([3, 5, 40, 333, 333, 10**4])
    script.resting, script.saturates_at = random.uniform(0.05, 0.8), random.choice([4, 64, 512])
    script.cause = random.choice([Cause.MEMORY, Cause.MEMORY, Cause.AMBIGUOUS])
    script.epochs_in_time = random.choice([0, 5, 500])
    script.model_parallel = random.choice([1, 1, 1, min(2, script.world), script.world])

    def sometimes(share):
        return random.random() < share

    def setting(names, value):
        """Adds a setting. Earlier names are likelier."""
        free = [name for name in names if name not in script.settings]
        script.settings[name := free[min(random.randrange(len(free)), random.randrange(len(free)))]] = value
        return name

    script.batch = Reads(variables.BATCH_SIZE, size) if sometimes(0.1) else setting(BATCH_NAMES, size)
    script.lr = random.choices(
        [setting, lambda *_: Reads(variables.LR_SCALE, lr), lambda *_: Reads(variables.LR, lr), lambda *_: lr],
        [16, 1, 1, 1],
    )[0](LR_NAMES, lr)
    _draw_batch_habits(script, size, random, sometimes, setting)
    _draw_lr_habits(script, lr, random, sometimes, setting)
    accum = _draw_accumulation(script, size, random, sometimes, setting)

    for names, values in ((BATCH_NAMES, [size]), (LR_NAMES, [lr, lr, 10 * lr]), (ACCUM_NAMES, [accum])):
        for _ in range(random.choice([0, 0, 1, 2])):
            name = setting(names, random.choice(values))
            script.fragile += (name,) if name in ("--depth", "--layers", "--val-split") and sometimes(0.5) else ()
    others = {"--epochs": accum, "--workers": size, "--weight-decay": lr, "--max-steps": 900}
    script.settings |= dict(random.sample(sorted(others.items()), random.randrange(5)))
    script.settings = dict(random.sample(sorted(script.settings.items()), len(script.settings)))

    words = " ".join(random.sample(WORDS, random.randrange(4))).format(lr=lr, size=size)
    script.typed = tuple(words.split())
    for name, value in script.settings.items():
        script.typed += random.choice([(), (), (name, str(value)), (f"{name}={value}",)])
    script.unset = tuple(name for name in ("--batch-size", "--lr") if name in script.settings and sometimes(0.1))
    options = _draw_options(script, random, sometimes)
    script.climb = random.choice(["impossible", "works", "works", "fails", "misleads"])
    return script, options


def _draw_batch_habits(script, size, random, sometimes, setting):
    replicas = script.world // script.model_parallel
    if script.batch in BATCH_NAMES[:3] and sometimes(0.2):
        script.samples_per_unit = random.choice([4, 1 / replicas if size % replicas == 0 else 1])
    size = script.training(None).size
    if sometimes(0.08):
        script.must_divide = size * 16
    elif sometimes(0.08):
        script.token_budget = size * 2
    elif sometimes(0.1):
        is_derived = sometimes(0.5)
        script.second_batch = (lambda first: 3 * first) if is_derived else setting(["--unlabeled-batch"], size * 2)
    if sometimes(0.1):
        script.eval_batch, script.eval_room = setting(["--eval-batch-size", "--test-batch-size"], 64), 20
        if sometimes(0.5):
            setting(["--eval-batch-size", "--test-batch-size"], 64)


def _draw_lr_habits(script, lr, random, sometimes, setting):
    if sometimes(0.12):
        script.lr_rule = random.choice(OWN_RULES)
    elif sometimes(0.1):
        script.lr_in_loop = random.choice(OWN_RULES)
    script.builds_with_lr = not sometimes(0.15)
    script.has_scheduler = script.builds_with_lr and sometimes(0.4)
    script.warm_up = random.choice(WARM_UPS) if sometimes(0.5) else None
    if sometimes(0.3):
        kinds = [lambda: lambda first: 10 * first, lambda: setting(LR_NAMES, random.choice([lr, 10 * lr])), lambda: 0.1]
        script.head_lr = random.choice(kinds)()


def _draw_accumulation(script, size, random, sometimes, setting):
    accum = random.choice([1, 1, 2, 4, 6])
    if sometimes(0.1) and not script.token_budget:
        script.fixed_total = script.training(None).size * accum
    else:
        kinds = [lambda: setting(ACCUM_NAMES[: 3 if accum == 1 else 5], accum), lambda: Reads(variables.ACCUM, accum)]
        script.accum = random.choices([*kinds, lambda: accum], [5, 1, 4])[0]()
    script.leftovers = random.choice(["flushed", "carried", "index % n == 0"])
    script.skipped_steps = random.choice([0, 0, 0, 1, 5])
    return accum


def _draw_options(script, random, sometimes):
    options = {"goal": random.choice(["largest", "largest", "largest", "fit", "fastest", "same-global"])}
    options["lr_scaling"] = LrScaling.LINEAR if sometimes(0.2) else LrScaling.SQRT
    extras = [("max_batch_size", 200), ("multiple_of", 2), ("max_trials", 6), ("retry_on_oom", 1), ("pinned", 16)]
    return options | dict(random.sample(extras, 1) if sometimes(0.3) else ())
