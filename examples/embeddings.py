"""Uses an embedding model to find the passage that is closest to a question.

Set RUNPOD_API_KEY, and set ENDPOINT_URL to https://api.runpod.ai/v2/<id>.
For `vllm-worker serve`, use http://127.0.0.1:8000/v2/local and any key.
"""

import math
import os

import openai

client = openai.OpenAI(
    base_url=f"{os.environ['ENDPOINT_URL']}/openai/v1", api_key=os.environ["RUNPOD_API_KEY"]
)
model = client.models.list().data[0].id

passages = ["Bread needs yeast to rise.", "Paris is the capital of France."]
reply = client.embeddings.create(model=model, input=["Which city is French?", *passages])
question, *vectors = (item.embedding for item in reply.data)
distances = [math.dist(question, vector) for vector in vectors]
print(passages[distances.index(min(distances))])
