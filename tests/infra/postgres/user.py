"""A process that uses a cluster: prints its connection string, then obeys lines on stdin."""

import os
import pwd
import sys
from pathlib import Path

from infra.postgres.cluster.errors import ClusterError
from infra.postgres.cluster.users import ensure_running, private_cluster

folder, account = Path(sys.argv[1]), pwd.getpwnam(sys.argv[2])
if account.pw_uid != os.geteuid():
    # Only after the imports: the account may be unable to read this Python or this checkout.
    os.setgroups([])
    os.setgid(account.pw_gid)
    os.setuid(account.pw_uid)

try:
    with private_cluster(folder) as conninfo:
        print(conninfo, flush=True)
        for _ in sys.stdin:
            ensure_running(folder)
            print("running", flush=True)
except ClusterError as error:
    sys.exit(str(error))
