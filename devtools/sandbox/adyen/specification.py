"""Checking requests against Adyen's published OpenAPI file, which is not part of this project."""

import os
from functools import cache
from pathlib import Path

import jsonschema_rs
import orjson

from devtools.sandbox.adyen.errors import invalid

_VARIABLE = "SANDBOX_ADYEN_OPENAPI"
# Beside the repository, where the tests look for it too.
_DEFAULT_PATH = Path(__file__).parents[4] / "shared/providers/adyen/CheckoutService-v72.json"


class Specification:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._document = orjson.loads(path.read_bytes())
        self._validator = cache(self._compile)

    @classmethod
    def find(cls) -> "Specification | None":
        """Loads the file named in the environment, which must exist, or else the default if any."""
        if named := os.environ.get(_VARIABLE):
            try:
                return cls(Path(named))
            except (OSError, ValueError) as error:
                raise SystemExit(f"{_VARIABLE} names no readable JSON file: {error}") from None
        return cls(_DEFAULT_PATH) if _DEFAULT_PATH.is_file() else None

    def check(self, route: list[str], body: bytes) -> None:
        """The caller must already have checked that the route exists and the body is an object."""
        if len(route) == 3:
            route = [route[0], "{paymentPspReference}", route[2]]
        request = orjson.loads(body)
        if "paymentMethod" in request:
            # This is the specification's default. Without a type, many payment methods would match.
            method = request["paymentMethod"]
            if method.setdefault("type", "scheme") == "sepadirectdebit":
                # It requires these even of a saved mandate, which the documentation does not.
                request["paymentMethod"] = {"iban": "", "ownerName": ""} | method
        for problem in self._validator("/" + "/".join(route)).iter_errors(request):
            field = ".".join(map(str, problem.instance_path)) or "request"
            rule = problem.schema_path[-1]
            # The validator's own message would quote the card.
            raise invalid("702", f"Field '{field}' breaks the OpenAPI file's rule '{rule}'", 400)

    def _compile(self, path: str) -> jsonschema_rs.Validator:
        content = self._document["paths"][path]["post"]["requestBody"]["content"]
        schemas = {"components": {"schemas": self._document["components"]["schemas"]}}
        return jsonschema_rs.Draft202012Validator(content["application/json"]["schema"] | schemas)
