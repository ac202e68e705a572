"""Closing providers' batches, and uploading their files: in parts, twice over, and two at once."""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Awaitable, Callable
from decimal import Decimal
from pathlib import Path
from typing import Any

from devtools.simulation.node import Node
from devtools.simulation.site import Site
from reconciliation.importing.importer import check_file, import_files
from reconciliation.readers.options import ReadOptions

Runner = Callable[[Callable[[Node], Awaitable[Any]], float], Awaitable[Any]]
"""Has work done by some process until it ends, giving each try so many seconds."""

_UPLOAD_SECONDS = 8
# In Stripe's itemized report.
_GROSS, _NET, _CATEGORY, _DEFAULT_COLUMNS = 4, 6, 7, 9


class Bookkeeper:
    def __init__(self, site: Site, folder: Path) -> None:
        self._site = site
        self._scene = site.scene
        self._folder = folder
        self._numbers = itertools.count(1)
        self._last: dict[str, list[str]] = {}
        self._issued: list[tuple[str, list[str]]] = []
        self._has_imported_again = False
        self.imported: dict[str, list[str]] = defaultdict(list)

    async def settle_now_and_then(self) -> None:
        random, plan = self._scene.random, self._scene.plan

        async def later() -> None:
            await asyncio.sleep(random.uniform(0.2, 1) * plan.seconds)
            await self.settle(random.choice(plan.providers))

        await asyncio.gather(*(later() for _ in range(plan.files)))

    async def settle_all(self, run: Runner | None = None) -> bool:
        return any(await asyncio.gather(*(self.settle(x, run) for x in self._scene.plan.providers)))

    async def import_again(self, run: Runner | None = None) -> None:
        """After a loss: every file that a provider has issued, imported to its end or not."""
        self._has_imported_again = True
        for name, lines in list(self._issued):
            await self._upload(name, lines, run)

    async def settle(self, name: str, run: Runner | None = None) -> bool:
        """Says whether the batch had any lines."""
        random, faults = self._scene.random, self._scene.plan.faults
        provider = self._site.providers.by_name[name]
        layout = random.choice(
            [f for f in provider.report_formats if f != "default"] or ["default"]
        )
        header, *rows = provider.settle(layout).splitlines()
        self._site.providers.wake()
        if not rows:
            return False
        self._issued.append((name, [header, *rows]))
        if run:
            await self._upload(name, [header, *rows], run)
            return True
        if "line_wrong" in faults and self._scene.stormy and layout == "itemized":
            await self._upload(name, [header, *self._with_a_mistake(rows)], is_wrong=True)
        files = [[header, *rows]]
        if "files_overlap" in faults and self._scene.stormy:
            files.insert(random.randint(0, 1), self._overlapping(name, header, rows))
        self._last[name] = [header, *rows]
        if "imports_at_once" in faults and self._scene.stormy:
            self._scene.tally.fault("imports_at_once", name)
            await asyncio.gather(*(self._upload(name, lines) for lines in (*files, files[0])))
        else:
            for lines in files:
                await self._upload(name, lines)
        return True

    def _with_a_mistake(self, rows: list[str]) -> list[str]:
        """One capture is a unit too large, until the true file corrects it."""
        cells = [row.split(",") for row in rows]
        if captures := [each for each in cells if each[_CATEGORY] == "charge"]:
            wrong = self._scene.random.choice(captures)
            for column in (_GROSS, _NET):
                wrong[column] = str(Decimal(wrong[column]) + 1)
            self._scene.tally.fault("line_wrong", wrong[0])
        return [",".join(each) for each in cells]

    def _overlapping(self, name: str, header: str, rows: list[str]) -> list[str]:
        random, last = self._scene.random, self._last.get(name, [""])
        cut = random.randrange(len(rows))
        parts = rows[: cut + 1], rows[cut:], rows[:cut] + rows[cut + 1 :], rows[::-1]
        others = [[header, *part] for part in parts]
        if last[0] == header:
            others.append([*last, *rows])
        if header.startswith("balance_transaction_id"):
            others.append([",".join(row.split(",")[:_DEFAULT_COLUMNS]) for row in (header, *rows)])
        self._scene.tally.fault("files_overlap", name)
        return random.choice(others)

    async def _upload(
        self, name: str, lines: list[str], run: Runner | None = None, *, is_wrong: bool = False
    ) -> None:
        text, tally = "\n".join(lines) + "\n", self._scene.tally
        path = self._folder / f"{name}-{next(self._numbers)}.csv"
        path.write_text(text, encoding="utf-8")
        file = check_file(path, self._site.settings.providers[name].protocol, ReadOptions())
        began = []

        async def import_it(node: Node) -> int | None:
            if is_wrong and self._has_imported_again:
                # A restore interrupted this upload, and the true file has been imported since.
                return None
            began.append(node)
            self._scene.on_work(node.process)
            return (await import_files(node.poster(name), [file])).already_seen

        seen = await (run or self._site.insist)(import_it, _UPLOAD_SECONDS)
        if seen is None:
            return
        self.imported[name].append(text)
        tally.note(f"imported {path.name}, of {len(lines) - 1} lines")
        if len(began) > 1:
            tally.path("import_cut_short", path.name)
        if seen:
            tally.path("line_seen_again", path.name)
