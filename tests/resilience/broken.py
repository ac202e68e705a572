"""`counterfoil` with one guard broken: each resend to a provider has a fresh key."""

import uuid

from api.cli import main
from infra.providers.transport import Transport

_post = Transport.post


async def _post_under_a_fresh_key(self, *args, key, **options):
    return await _post(self, *args, key=uuid.uuid4().hex, **options)


if __name__ == "__main__":
    Transport.post = _post_under_a_fresh_key
    main()
