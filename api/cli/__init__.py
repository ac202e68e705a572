"""The `counterfoil` command. Each module here adds its own commands with `register(app)`."""

import typer

from domain.modules import modules_of


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="An event-sourced payment and ledger service.",
        no_args_is_help=True,
        add_completion=False,
        # The decorated kind prints local variables, and those can be keys.
        pretty_exceptions_enable=False,
    )
    for module in modules_of(__name__):
        if register := getattr(module, "register", None):
            register(app)
    return app


def main() -> None:
    build_app()(prog_name="counterfoil")
