"""An OpenEnv server for the tasks of a `taskbay serve --http`. Install taskbay-client beside OpenEnv.

TASKBAY_TOKEN=... python openenv_server.py http://HOST:PORT/mcp 8000
"""

import sys

import uvicorn

from taskbay.integrations.openenv import create_app
from taskbay.training import Gym

url, port = sys.argv[1:]
uvicorn.run(create_app(Gym.connect(url)), port=int(port))
