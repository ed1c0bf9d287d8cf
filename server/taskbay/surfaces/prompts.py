"""The operator's MCP prompt, which IDEs offer as a command, and completion of task refs."""

from typing import Any

import mcp_types as types
from mcp.shared.exceptions import MCPError

from taskbay.bay import Bay
from taskbay.model import TaskbayError
from taskbay.surfaces.toolbox import Context

SOLVE = types.Prompt(
    name="solve",
    description="Work on a task and report its reward.",
    arguments=[types.PromptArgument(name="task", description="A ref. With none, a random task.")],
)


def handlers(bay: Bay) -> dict[str, Any]:
    async def list_prompts(context: Context, params: object) -> types.ListPromptsResult:
        return types.ListPromptsResult(prompts=[SOLVE])

    async def get_prompt(context: Context, params: types.GetPromptRequestParams) -> types.GetPromptResult:
        if params.name != SOLVE.name:
            raise MCPError(code=types.INVALID_PARAMS, message=f"the one prompt is {SOLVE.name!r}")
        try:
            wanted = (params.arguments or {}).get("task")
            ref = await bay.task_ref(wanted) if wanted else (await bay.random_task()).ref
        except TaskbayError as error:
            raise MCPError(code=types.INVALID_PARAMS, message=str(error)) from None
        text = (
            f"Call start_episode with the task {ref!r}. Follow the prompt that it gives, using only that "
            "episode's tools. Then call submit, and tell me the reward and its reason."
        )
        message = types.PromptMessage(role="user", content=types.TextContent(text=text))
        return types.GetPromptResult(messages=[message])

    async def complete(context: Context, params: types.CompleteRequestParams) -> types.CompleteResult:
        refs: list[str] = []
        if params.argument.name == "task":
            prefix, _, rest = params.argument.value[:200].partition("/")
            taskset, query = (prefix, rest) if prefix in bay.taskset_names else (None, f"{prefix} {rest}")
            refs = [card.ref for card in (await bay.search_tasks(query, taskset)).tasks]
        return types.CompleteResult(completion=types.Completion(values=refs))

    return {"on_list_prompts": list_prompts, "on_get_prompt": get_prompt, "on_completion": complete}
