import pytest

from tests.vault.support import LocalVault, ScriptedProvider


@pytest.fixture
async def provider():
    scripted = ScriptedProvider()
    scripted.form_url = f"{scripted.url}/v1/payment_intents"
    scripted.json_url = f"{scripted.url}/v72/payments"
    await scripted.start()
    yield scripted
    await scripted.stop()


@pytest.fixture
async def vault(tmp_path, postgres, provider):
    destinations = {
        "alpha": {"protocol": "stripe", "url": provider.form_url},
        "gamma": {"protocol": "adyen", "url": provider.json_url},
    }
    local = LocalVault(tmp_path / "vault", postgres)
    local.configure(destinations=destinations, issuers="issuers.csv", grants_per_second=20)
    (local.folder / "issuers.csv").write_text("prefix,country\n4929,us\n492917,GB\n")
    async with local:
        yield local
