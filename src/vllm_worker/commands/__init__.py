"""One module per `vllm-worker` subcommand, each with `main(argv) -> int`."""
