"""What the worker adds to vLLM's app once that is built. Importing these modules loads vLLM."""
