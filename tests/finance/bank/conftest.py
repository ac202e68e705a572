import pytest

from tests.finance.bank.support import SETTINGS, Treasury


@pytest.fixture
def settings():
    return SETTINGS


@pytest.fixture
def treasury(firm, tmp_path):
    return Treasury(firm, tmp_path)
