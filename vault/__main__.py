from vault.cli import build_app

build_app()(prog_name="vault")
