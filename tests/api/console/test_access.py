"""Who gets in, and what each role may do."""

import re
from concurrent.futures import ThreadPoolExecutor
from typing import get_args

import pytest

from api.console.dispatch import ROUTES
from domain.operations.actions import REFUSALS_PER_HOUR
from domain.operations.operators import OperatorRole
from infra.security.credentials import TRIES_PER_NAME
from tests.api.console.support import WHY, Person, hidden, secret_in, text_of

PASSWORD = "correct horse battery"
DOORS = {"/console/sign-in", "/console/welcome", "/console/sign-out"}
WRITES = [route for route in ROUTES if route.method == "POST" and route.path not in DOORS]
# Stated apart from the routes' own declarations, so that a wrong one shows.
AREAS = {
    "viewer": {"account"},
    "operator": {"account", "unknowns", "dead-letters", "reviews", "providers", "incidents"},
    "finance": {
        "account",
        "reconciliation",
        "cases",
        "payouts",
        "close",
        "audit",
        "journal",
        "reserves",
    },
}
# Only an admin moves a merchant's money or redacts evidence, so these areas are shared.
ALSO = {
    "finance": {"transfer.approve", "transfer.reject"},
    "operator": {"dispute.submit_evidence", "dispute.accept"},
}


def path_of(route):
    return re.sub(r"\{\w+\}", "nothing", route.path).removeprefix("/console")


def post(person, route, **fields):
    return person.post(
        path_of(route), {"file": ("a.csv", b"")} if route.takes_file else None, **fields
    )


def actions(site):
    return site.sql("SELECT count(*) FROM events WHERE topic = 'action.begun.v1'")[0][0]


def test_only_the_doors_are_open_to_a_stranger(site, root):
    stranger = Person(site.server.url)
    stranger.csrf = hidden(stranger.http.get("/console/sign-in"), "csrf")
    assert {route.path for route in ROUTES if route.is_public} == DOORS
    for route in ROUTES:
        if route.method == "GET" and route.path not in DOORS:
            answer = stranger.http.get(f"/console{path_of(route)}")
            assert answer.headers["location"].startswith("/console/sign-in"), route.path
    assert {post(stranger, route).status_code for route in WRITES} == {403}


@pytest.mark.parametrize("role", get_args(OperatorRole))
def test_a_role_reaches_its_own_writes_and_no_others(site, root, role):
    # An audit needs no input, so only one that is under way can refuse it.
    site.sql("INSERT INTO console_audit VALUES (true, 1, 4e15, 0, true, '') ON CONFLICT DO NOTHING")
    # The trail takes only so many refusals from one person.
    people = [root.colleague(role) for _ in WRITES[::REFUSALS_PER_HOUR]]
    before = actions(site)
    allowed = [r for r in WRITES if role == "admin" or path_of(r).split("/")[1] in AREAS[role]]
    allowed += [r for r in WRITES if r.action.name in ALSO.get(role, ())]
    for number, route in enumerate(WRITES):
        answer = post(people[number // REFUSALS_PER_HOUR], route)
        assert answer.status_code in ((404, 409, 422) if route in allowed else (403,)), route.path
    # Each is in the trail once, whether its role or its content was refused.
    assert actions(site) == before + len(WRITES)
    people[0].get("/operators", 200 if role == "admin" else 403)


def test_no_write_runs_without_its_token_its_reason_or_its_own_origin(site, root):
    others = root.colleague("admin").csrf
    root = root.colleague("admin")
    elsewhere = root.at(site.server)
    elsewhere.http.headers["Sec-Fetch-Site"] = "same-site"
    for route in [*WRITES, *(r for r in ROUTES if r.method == "POST" and r.path in DOORS)]:
        assert post(root, route, csrf="").status_code == 403
        assert post(root, route, csrf=others).status_code == 403
        assert post(elsewhere, route).status_code == 403
    for route in WRITES:
        assert "Say why" in text_of(post(root, route, why=" "))
    assert "card number" in text_of(post(root, WRITES[0], why="card 4242 4242 4242 4242"))
    begun = "SELECT action FROM operator_actions WHERE actor = %s AND why <> ''"
    assert "came from another site" in root.read(
        "/activity", actor=f"operator:{root.name}", outcome="refused"
    )
    assert site.sql(begun, f"operator:{root.name}") == [("operator.use_link",)]
    assert root.is_signed_in


def test_a_link_outlives_previews_and_signs_in_one_of_those_who_race_for_it(site, root, second):
    _, link = root.invite("viewer")
    path = link[link.index("/console") :]
    people = [Person(server.url) for server in site.servers * 2]
    forms = [
        {name: hidden(person.http.get(path), name) for name in ("csrf", "token")}
        for person in people
    ]
    short = people[0].http.post("/console/welcome", data=forms[0] | {"password": "short"})
    assert "12 to 256 characters" in text_of(short)

    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda p, form: p.http.post("/console/welcome", data=form), people, forms))
    assert sorted(person.is_signed_in for person in people) == [False, False, False, True]
    assert "has been used" in text_of(Person(second.url).http.get(path))


def test_a_link_ends_when_it_is_replaced_or_old_and_a_session_when_it_is_old(site, root):
    name, replaced = root.invite("viewer")
    link = secret_in(root.do(f"/operators/{name}/link"))
    person = Person(site.server.url)
    assert [person.http.get(each).status_code for each in (replaced, link)] == [403, 200]
    site.sql("UPDATE console_links SET expires_at = 1 WHERE name = %s", name)
    assert person.http.get(link).status_code == 403

    person = root.colleague("viewer")
    site.sql("UPDATE console_sessions SET expires_at = 1 WHERE name = %s", person.name)
    assert not person.is_signed_in


def test_a_change_of_account_counts_at_once_at_every_process(site, root, second):
    person = root.colleague("operator", PASSWORD)
    there, name = person.at(second), person.name
    assert there.post("/providers/nothing/mode", mode="auto").status_code == 404
    assert site.json("operators", "role", name, "viewer")["role"] == "viewer"
    assert there.post("/providers/nothing/mode", mode="auto").status_code == 403

    link = secret_in(root.do(f"/operators/{name}/link"))
    root.do(f"/operators/{name}/disable")
    assert not there.is_signed_in
    assert {"name": name, "role": "viewer", "enabled": False} in site.json("operators", "list")[
        "data"
    ]
    # Whatever got them in before stays dead.
    root.do(f"/operators/{name}/enable")
    assert not there.is_signed_in
    assert Person(second.url).sign_in(name, PASSWORD).status_code == 403
    assert Person(second.url).http.get(link).status_code == 403


def test_nobody_changes_their_own_role_or_takes_a_name_that_is_in_use(site, root):
    assert "Somebody else" in text_of(root.post("/operators/root/role", role="viewer"))
    assert "already" in site.run("operators", "add", "root", "--role", "admin", status=2).stderr
    assert "A name is" in text_of(root.post("/operators", name="Ada L", role="viewer"))


def test_guessing_is_limited_over_all_processes_and_a_link_still_gets_in(site, root, second):
    name = root.colleague("viewer", PASSWORD).name
    servers = site.servers * TRIES_PER_NAME
    with ThreadPoolExecutor() as threads:
        guesses = threads.map(
            lambda server: Person(server.url).sign_in(name, "a guess").status_code,
            servers[: TRIES_PER_NAME + 2],
        )
        assert sorted(guesses) == [403] * TRIES_PER_NAME + [429] * 2
    person = Person(second.url)
    assert person.sign_in(name, PASSWORD).status_code == 429
    person.enter(secret_in(root.do(f"/operators/{name}/link")))
    assert person.is_signed_in

    site.sql("UPDATE console_tries SET tries = 1000")
    assert Person(second.url).sign_in("another.name", PASSWORD).status_code == 429
    site.sql("UPDATE console_tries SET expires_at = 1")
    assert Person(second.url).sign_in(name.upper(), PASSWORD).status_code == 303


def test_a_new_password_needs_the_old_ends_other_sessions_and_is_kept_nowhere(site, root):
    person, other = root.colleague("viewer", PASSWORD), Person(site.server.url)
    other.sign_in(person.name, PASSWORD)
    new = {"password": "a new pässword too", "again": "a new pässword too"}
    assert person.post("/account/password", current="wrong", **new).status_code == 403
    person.do("/account/password", current=PASSWORD, **new)
    assert (person.is_signed_in, other.is_signed_in) == (True, False)

    (cookie,) = person.http.cookies.values()
    tables = ("console_passwords", "console_sessions", "console_tries", "operator_actions")
    kept = repr([site.sql(f"SELECT * FROM {table}") for table in tables])
    events = repr(site.sql("SELECT state FROM events"))
    logs = "".join(server.log.read_text() for server in site.servers)
    assert "$argon2id$" in kept
    assert "argon2" not in events
    assert not any(secret in kept + events + logs for secret in (PASSWORD, "a new p", cookie))

    stolen = Person(site.server.url, Cookie="=".join(*person.http.cookies.items()))
    assert stolen.is_signed_in
    person.post("/sign-out")
    assert not stolen.is_signed_in


@pytest.mark.parametrize(
    ("back", "lands"),
    [
        ("/console/payments?q=a+b%2Fc", "/console/payments?q=a+b%2Fc"),
        *((each, "/console") for each in ("//example.com", "https://example.com/console")),
        *((each, "/console") for each in ("/console/../v1", "/console/\\x", "/console\r\nA: b")),
    ],
)
def test_a_form_leads_only_to_the_console(root, back, lands):
    assert root.post("/providers/alpha/mode", mode="auto", back=back).headers["location"] == lands
    assert root.http.get("/console/sign-in", params={"back": back}).headers["location"] == lands


@pytest.mark.parametrize(
    ("headers", "is_secure"),
    [
        ({}, False),
        ({"Host": "console.example.com"}, True),
        ({"X-Forwarded-Proto": "https"}, True),
        ({"Origin": "https://console.example.com"}, True),
    ],
)
def test_the_cookie_needs_tls_except_over_plain_loopback(site, headers, is_secure):
    cookie = Person(site.server.url, **headers).http.get("/console/sign-in").headers["set-cookie"]
    assert "HttpOnly" in cookie
    assert "SameSite=lax" in cookie
    assert ("Secure" in cookie, cookie.startswith("__Host-")) == (is_secure, is_secure)


def test_a_form_sent_twice_at_once_to_two_processes_is_done_once(site, root, second):
    shop = site.merchant(shard=1)
    with ThreadPoolExecutor() as threads:
        answers = list(
            threads.map(
                lambda server: root.at(server).post(f"/merchants/{shop.id}/keys", nonce="one"),
                site.servers * 2,
            )
        )
    (key,) = (secret_in(answer) for answer in answers if answer.status_code == 200)
    assert site.client(key).get("/v1/balances")["data"] == []
    assert len(site.admin.get("/v1/keys", merchant_id=shop.id)["data"]) == 2
    trail = root.read("/activity", subject=shop.id)
    assert trail.count(f"root Issue an API key {WHY} {shop.id} Shop Done") == 1


def test_answers_are_bound_by_their_headers_and_stay_out_of_the_api(site, root):
    for answer in (root.get(""), root.get("/nothing", 404), Person(site.server.url).get("")):
        assert answer.headers["cache-control"] == "no-store"
        assert "default-src 'none'" in answer.headers["content-security-policy"]
        assert "unsafe" not in answer.headers["content-security-policy"]
    assert not any("console" in path for path in site.admin.get("/openapi.json")["paths"])
    assert site.admin.http.get("/console").status_code == 303
    assert root.http.get("/v1/merchants").status_code == 401


def test_a_restored_copy_keeps_passwords_but_no_session_or_link(site, root):
    """It is the last, because the installation stays held."""
    name = root.colleague("viewer", PASSWORD).name
    root.do(f"/operators/{name}/link")
    for server in site.servers:
        server.stop()
    site.run("restored", "hold", "--since", site.sql("SELECT now()::text")[0][0])
    assert site.sql("SELECT name FROM console_sessions UNION SELECT name FROM console_links") == []
    assert (name,) in site.sql("SELECT name FROM console_passwords")
    assert not site.json("operators", "disable", name)["enabled"]
