"""Which variables a stored plan rests on."""

import pytest

from autobs.core.variables import may_hold_a_setting


@pytest.mark.parametrize(
    "name", ["MAX_TOKENS", "TOKENIZER_PATH", "TOKEN_BUDGET", "NUM_PASSES", "NUM_KEY_HEADS", "LANG_PAIR", "COLOR_JITTER"]
)
def test_a_name_that_only_resembles_a_secret_or_a_terminal_counts(name):
    assert may_hold_a_setting(name)


@pytest.mark.parametrize(
    "name",
    [
        "HF_TOKEN",
        "AWS_ACCESS_KEY_ID",
        "AWS_SECRET_ACCESS_KEY",
        "PGPASSWORD",
        "DB_PASS",
        "DB_PASS_PROD",
        "DB_PASS2",
        "LANG",
        "NO_COLOR",
    ],
)
def test_a_secret_or_a_terminal_does_not(name):
    assert not may_hold_a_setting(name)
