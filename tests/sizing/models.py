"""The shapes of well-known models."""


def _dense(model_type, width, inner, layers, heads, kv_heads, vocabulary, context):
    return {
        "model_type": model_type,
        "architectures": [f"{model_type.capitalize()}ForCausalLM"],
        "torch_dtype": "bfloat16",
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": context,
    }


LLAMA_8B = _dense("llama", 4096, 14336, 32, 32, 8, 128256, 131072)
QWEN_7B = _dense("qwen2", 3584, 18944, 28, 28, 4, 152064, 32768)
QWEN_14B = _dense("qwen3", 5120, 17408, 40, 40, 8, 151936, 40960)


def header_of(config, dtype="BF16"):
    """That of a dense model's one safetensors file."""
    width, inner = config["hidden_size"], config["intermediate_size"]
    narrow = width // config["num_attention_heads"] * config["num_key_value_heads"]
    shapes = dict.fromkeys(("model.embed_tokens", "lm_head"), (config["vocab_size"], width))
    layer = {"self_attn.q_proj": (width, width), "self_attn.o_proj": (width, width)}
    layer |= {"self_attn.k_proj": (narrow, width), "self_attn.v_proj": (narrow, width)}
    layer |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width)}
    layer |= {"mlp.down_proj": (width, inner)}
    for number in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
    header, end = {}, 0
    for name, (rows, columns) in shapes.items():
        start, end = end, end + rows * columns * (4 if dtype == "F32" else 2)
        header[f"{name}.weight"] = {
            "dtype": dtype,
            "shape": [rows, columns],
            "data_offsets": [start, end],
        }
    return header
