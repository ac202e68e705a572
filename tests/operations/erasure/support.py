"""What somebody with an installation's database and its secret could still read."""

import re
from base64 import b64decode
from contextlib import suppress

from cryptography.exceptions import InvalidTag

from infra.inbox.payloads import unpack
from infra.security.keyring import KeyringSealer
from infra.security.sealing import AesSealer
from infra.settings.installation import Installation

_SEALED_TABLES = {"checkout_details": "checkout details", "dispute_evidence": "dispute evidence"}


def readable(site):
    """Every row of every table and view as text, with all that the keys which are left can open."""
    tables = site.sql(
        "SELECT table_schema, table_name FROM information_schema.tables WHERE table_schema ^@ %s",
        site.schema,
    )
    rows = [
        row
        for each in map(".".join, tables)
        for (row,) in site.sql(f"SELECT to_json(t)::text FROM {each} t")
    ]
    text = "\n".join(rows)
    text += "".join(
        bytes.fromhex(each).decode(errors="replace") for each in re.findall(r"\\x([0-9a-f]+)", text)
    )
    keyring = Installation.load(site.folder).keyring
    for schema, table in tables:
        if table == "inbox_payloads":
            stored = f"{schema}.inbox_events JOIN {schema}.{table} USING (number)"
            for row in site.sql(f"SELECT id, type, subject, payload, format FROM {stored}"):
                text += unpack(*row).payload.decode(errors="replace")
        if purpose := _SEALED_TABLES.get(table):
            for (sealed,) in site.sql(f"SELECT sealed FROM {schema}.{table}"):
                text += (opened := KeyringSealer(keyring, purpose).unseal(sealed))
                with suppress(ValueError):
                    text += b64decode(opened).decode(errors="replace")
    keys = {
        subject: AesSealer(bytes.fromhex(KeyringSealer(keyring, "text keys").unseal(sealed)))
        for schema, table in tables
        if table == "text_keys"
        for subject, sealed in site.sql(f"SELECT subject, sealed FROM {schema}.text_keys")
    }
    values = r'"subject": ?"(\w+)", ?"digest": ?"[^"]+", ?"ciphertext": ?"([^"]+)"'
    for subject, ciphertext in set(re.findall(values, text)):
        with suppress(KeyError, InvalidTag):
            text += keys[subject].unseal(ciphertext)
    return text


def found_in(text, words):
    return [word for word in words if word in text]
