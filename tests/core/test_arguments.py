import pytest

from autobs.core.arguments import Setting, rewrite, typed_settings
from autobs.core.units import format_number, parse_bytes


@pytest.mark.parametrize(
    ("typed", "rewritten"),
    [
        ("--batch-size 8 x", "--batch-size 64 x"),
        ("--batch_size=8", "--batch_size=64"),
        ("-b8", "-b64"),
        ("-b 8", "-b 64"),
        ("--bs 4 --flag --bs=8", "--bs 64 --flag --bs=64"),
        ("fit --data.batch_size 8", "fit --data.batch_size 64"),
        ("data.batch_size=8", "data.batch_size=64"),
        ("++data.batch_size=8", "++data.batch_size=64"),
        ("--opts SOLVER.IMS_PER_BATCH 8", "--opts SOLVER.IMS_PER_BATCH 64"),
    ],
)
def test_a_setting_is_rewritten_in_the_style_it_was_typed(typed, rewritten):
    (setting,) = typed_settings(typed.split())
    assert setting.value == 8
    assert rewrite(typed.split(), setting, 64) == tuple(rewritten.split())


@pytest.mark.parametrize("name", ["--x; rm", "--a=1", "", "$(x)", "a b"])
def test_a_name_carries_nothing_but_a_name(name):
    with pytest.raises(ValueError, match="not the name"):
        Setting(name)


@pytest.mark.parametrize(("value", "text"), [(64, "64"), (2.0, "2.0"), (1e-5, "1.0e-05"), (0.1 + 0.2, "0.3")])
def test_a_float_stays_a_float_in_yaml(value, text):
    assert format_number(value) == text


@pytest.mark.parametrize(("text", "size"), [("2GiB", 2**31), ("2 g", 2**31), ("2GB", 2 * 10**9), (".5Gi", 2**29)])
def test_memory_sizes(text, size):
    assert parse_bytes(text) == size
