"""The least agent with a model: it asks once, by Messages, and makes the call or submits the text.

With no reply it submits junk or, given a status as its argument, exits with that.
"""

import json
import os
import sys
from http.client import HTTPConnection


def post(url, body, key):
    _, _, host, path = url.split("/", 3)
    headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
    connection = HTTPConnection(host)
    connection.request("POST", f"/{path}", json.dumps(body), {**headers, "Authorization": f"Bearer {key}"})
    return json.loads(connection.getresponse().read())


def mcp(method, **params):
    message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    return post(os.environ["TASKBAY_MCP_URL"], message, os.environ["TASKBAY_MCP_TOKEN"])["result"]


print(os.environ)
asked = {"messages": [{"role": "user", "content": sys.stdin.read()}], "temperature": 1}
if "Call submit" in asked["messages"][0]["content"]:
    asked["tools"] = [{**tool, "input_schema": tool["inputSchema"]} for tool in mcp("tools/list")["tools"]]
reply = post(os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages", asked, os.environ["ANTHROPIC_API_KEY"])
if "error" in reply and sys.argv[1:]:
    sys.exit(int(sys.argv[1]))
block = reply.get("content", [{"text": "junk"}])[-1]
mcp("tools/call", name=block.get("name", "submit"), arguments=block.get("input") or {"answer": block["text"]})
