"""The only code that imports vllm or torch. Importing the package itself loads neither."""
