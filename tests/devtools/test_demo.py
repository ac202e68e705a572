import json
import os
import re
import signal
import subprocess

from tests.api.console.support import Person
from tests.site import COUNTERFOIL, eventually


def test_the_demo_tells_its_story_serves_its_curl_line_and_leaves_nothing_behind(tmp_path):
    (tmp_path / "api").mkdir()
    (tmp_path / "api/__init__.py").write_text("raise SystemExit('the wrong api was imported')")
    (scratch := tmp_path / "scratch").mkdir()
    environment = os.environ | {"TMPDIR": str(scratch), "no_proxy": "127.0.0.1"}

    with subprocess.Popen(
        [*COUNTERFOIL, "demo"], stdout=subprocess.PIPE, text=True, cwd=tmp_path, env=environment
    ) as demo:
        try:
            story = ""
            for line in demo.stdout:
                story += line
                if line.startswith("Ctrl-C"):
                    break
            (curl,) = (line for line in story.splitlines() if line.startswith("curl "))
            payment = json.loads(subprocess.check_output(curl, shell=True, env=environment))
            (link,) = (line for line in story.splitlines() if "/console/welcome" in line)
            visitor = Person(link.partition("/console")[0])
            visitor.enter(link)
            waiting = "Unknown outcomes [1-9] .* Dead letters 1 .* Fraud reviews 1 .* Open cases 1 "
            eventually(lambda: re.search(waiting, visitor.read("")))
        finally:
            demo.send_signal(signal.SIGTERM)

    for claim in (
        "12,500 JPY",
        "exactly one charge",
        "fail over",
        "amount_mismatch",
        "In the pay run",
        "Paid once each",
        "no problems",
        "Every currency is covered",
    ):
        assert claim in story
    assert (payment["status"], payment["amount"]) == ("captured", 1999)
    assert demo.returncode == 0
    assert list(scratch.iterdir()) == []
