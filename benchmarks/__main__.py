"""`python -m benchmarks [NAME [OPTIONS]]`. Without a name, it measures the goals of scale."""

import os
import platform
import sys
from importlib import import_module
from pkgutil import iter_modules

import benchmarks
from benchmarks.figures import reported

SCALE = ("payments", "regions", "shards", "reconcile")


def main(argv: list[str]) -> None:
    names = [each.name for each in iter_modules(benchmarks.__path__) if each.name != "__main__"]
    modules = {name: import_module(f"benchmarks.{name}") for name in names}
    runnable = {name: module for name, module in modules.items() if hasattr(module, "main")}
    if argv and argv[0] not in runnable:
        for name, module in runnable.items():
            print(f"{name:12} {module.__doc__.splitlines()[0]}", file=sys.stderr)
        sys.exit(0 if argv[0] in ("-h", "--help") else 2)
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
    for name in argv[:1] or SCALE:
        print(f"\n{name}: {runnable[name].__doc__.splitlines()[0]}", flush=True)
        runnable[name].main(argv[1:])
    if not argv:
        print("", *reported, sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:])
