"""Which changes of the settings a serving process takes, and how they are named."""

import pytest

from infra.settings import Settings
from infra.settings.changes import changes, refusal_of

ALPHA = {"protocol": "stripe", "api_key": {"env": "KEY"}}
ELSEWHERE = {"url": {"env": "OTHER"}}


def settings(alpha=(), shards=({},), **more):
    document = {
        "installation": "ours",
        "secret": {"env": "SECRET"},
        "providers": {"alpha": ALPHA | dict(alpha)},
        "routing": {"max_cascades": 1},
        "database": {"more_shards": shards},
    }
    return Settings(**document | more)


@pytest.mark.parametrize(
    ("changed", "shown"),
    [
        ({"alpha": {"calls_per_second": 25}}, []),
        ({"alpha": {"calls_per_second": 50}}, ["providers.alpha.calls_per_second: 25 to 50"]),
        (
            {"alpha": {"api_key": {"file": "new"}, "currencies": ["USD", "EUR"]}},
            [
                'providers.alpha.api_key: {"env": "KEY"} to {"file": "new"}',
                'providers.alpha.currencies: unset to ["EUR", "USD"]',
            ],
        ),
        ({"providers": {"live": ALPHA}}, ["providers.alpha: removed", "providers.live: added"]),
        ({"routing": {"max_cascades": 7}}, ["routing.max_cascades: 1 to 7"]),
        ({"shards": [{}, ELSEWHERE]}, ["database.more_shards.2: added"]),
    ],
)
def test_providers_routing_and_appended_shards_are_taken(changed, shown):
    found = changes(settings(), settings(**changed))
    assert (list(map(str, found)), refusal_of(found)) == (shown, None)


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        ({"shards": []}, "database.more_shards.1 is removed"),
        ({"shards": [ELSEWHERE, {}]}, "database.more_shards.1 is changed"),
        ({"alpha": {"protocol": "adyen"}}, "providers.alpha.protocol cannot change"),
        ({"alpha": {"live": True}}, "providers.alpha.live cannot change"),
        ({"secret": {"env": "OTHER"}}, "secret cannot change while serving"),
        ({"region": {"domain": "us"}}, "region.domain cannot change while serving"),
    ],
)
def test_anything_else_is_refused_by_name(changed, cause):
    assert cause in refusal_of(changes(settings(), settings(**changed)))
