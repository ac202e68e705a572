import os
import pwd
import shutil
import tempfile
from pathlib import Path

import pytest

from infra.postgres.cluster.users import private_cluster
from tests.infra.postgres.support import ME, Site, User


@pytest.fixture(scope="session")
def stopped_cluster(tmp_path_factory):
    """Copied by most tests, which is quicker than initdb."""
    folder = tmp_path_factory.mktemp("cluster") / "postgres"
    with private_cluster(folder):
        pass
    return folder


@pytest.fixture(params=["ordinary user", "root"])
def account(request):
    if request.param == "ordinary user":
        return "nobody" if ME == "root" else ME
    if ME != "root":
        pytest.skip("the tests do not run as root")
    return "root"


@pytest.fixture
def empty_site(account):
    """A closed home folder. It is not below tmp_path, which only we can enter."""
    home = Path(tempfile.mkdtemp(dir="/tmp")).resolve()
    os.chown(home, pwd.getpwnam(account).pw_uid, -1)
    site = Site(home, account)
    yield site
    for user in site.users:
        if user.process.returncode is None:
            user.process.communicate()
    # A test that failed may have left a server without users.
    for pid_file in home.rglob("server/data/postmaster.pid"):
        User(pid_file.parents[2], account).process.communicate()
    shutil.rmtree(home)


@pytest.fixture
def site(empty_site, stopped_cluster):
    shutil.copytree(stopped_cluster, empty_site.folder)
    empty_site.own(empty_site.folder)
    return empty_site
