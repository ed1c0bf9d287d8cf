"""Usage: mortal_worker.py DEATHS_FILE PATTERN TIMES SIGNAL PACKAGES FILE MEMORY_MB PARENT

A SQL worker that is killed at each job whose verb or query matches, until the file counts so many deaths.
"""

import os
import re
import sys

deaths, pattern, times, signal, packages = sys.argv[1:6]
sys.path.append(packages)

from taskbay_tools import sql_worker  # noqa: E402

do = sql_worker._Worker._do


def do_or_die(worker, verb, path, version, seconds, sql, *arguments):
    if re.search(pattern, f"{verb} {sql} {sys.argv[-2]} MB") and os.path.getsize(deaths) < int(times):
        with open(deaths, "a") as file:
            file.write("x")
        os.kill(os.getpid(), int(signal))
    return do(worker, verb, path, version, seconds, sql, *arguments)


sql_worker._Worker._do = do_or_die
sql_worker.main()
