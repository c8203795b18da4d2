"""Makes the model call a function, then sends it the result and prints its answer.

Set RUNPOD_API_KEY, and set ENDPOINT_URL to https://api.runpod.ai/v2/<id>.
For `vllm-worker serve`, use http://127.0.0.1:8000/v2/local and any key.
"""

import json
import os
from typing import Any

import openai

client = openai.OpenAI(
    base_url=f"{os.environ['ENDPOINT_URL']}/openai/v1", api_key=os.environ["RUNPOD_API_KEY"]
)
model = client.models.list().data[0].id

TEMPERATURES = {"Paris": 14, "Oslo": -3}
city = {
    "type": "object",
    "properties": {"city": {"enum": list(TEMPERATURES)}},
    "required": ["city"],
    "additionalProperties": False,
}
tools: Any = [
    {"type": "function", "function": {"name": "temperature", "parameters": city, "strict": True}}
]
messages: Any = [{"role": "user", "content": "How warm is it in Paris?"}]

# tool_choice forces this call. Leave it out to let the model decide whether to call a tool.
reply = client.chat.completions.create(
    model=model,
    messages=messages,
    tools=tools,
    temperature=0,
    max_tokens=200,
    tool_choice={"type": "function", "function": {"name": "temperature"}},
)
message = reply.choices[0].message
messages.append({"content": "", **message.model_dump(exclude_none=True)})
for call in message.tool_calls or ():
    if call.type == "function":
        degrees = TEMPERATURES[json.loads(call.function.arguments)["city"]]
        print(f"{call.function.name}({call.function.arguments}) = {degrees}")
        messages.append({"role": "tool", "tool_call_id": call.id, "content": f"{degrees} C"})

reply = client.chat.completions.create(model=model, messages=messages, max_tokens=30)
print(reply.choices[0].message.content)
