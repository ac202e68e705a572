"""Reading a statement of 100,000 and of a million entries, in each format."""

import argparse
import multiprocessing
import tempfile
import time
from pathlib import Path

from reconciliation.readers.bank.summary import inspect_bank_file
from tests.limits.caps import peak_memory
from tests.reconciliation.readers.bank import samples

_PAYMENT = samples.details(
    "<Refs><EndToEndId>E0000000001</EndToEndId></Refs>"
    "<RltdPties><Dbtr><Nm>Example Trading</Nm></Dbtr>"
    "<DbtrAcct><Id><IBAN>NL91ABNA0417164300</IBAN></Id></DbtrAcct></RltdPties>"
    "<RmtInf><Ustrd>Invoice 4711</Ustrd></RmtInf>"
)
_WRITERS = {"camt.053": samples.camt_of, "mt940": samples.mt940_of, "bai2": samples.bai2_of}


def _read(path: Path) -> tuple[bool | None, float, int]:
    started = time.process_time()
    adds_up = inspect_bank_file(path).adds_up
    return adds_up, time.process_time() - started, peak_memory("self")


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, nargs="+", default=[100_000, 1_000_000])
    sizes = parser.parse_args(argv).entries
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "statement")
        for name, write in _WRITERS.items():
            for size in sizes:
                path.write_text(write(0, range(size)).replace("</Ntry>", f"{_PAYMENT}</Ntry>"))
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    adds_up, seconds, peak = pool.apply(_read, (path,))
                if not adds_up:
                    raise SystemExit(f"The {name} statement did not add up.")
                print(f"{name:9} {size:>9,} entries {seconds:6.1f} CPU s {peak / 2**20:5.0f} MiB")
