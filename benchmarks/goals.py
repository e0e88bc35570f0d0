"""What we aim for in each part. The benchmark prints it under that part's tables."""

GOALS = {
    "layer": ["On AVX-512, 3.5x, 2.5x and 1.3x at 1, 16 and 512 tokens."],
    "kt-kernel": [
        "In FP8, 1.3x, 1.9x and 1x at 1, 16 and 512 tokens.",
        "In bf16, 0.95x, 1.1x and 1.1x.",
        "In MXFP4, 1.3x, 1.5x and 2x.",
    ],
    "formats": ["NVFP4 and zero points take at most 1.2x the time of int4."],
    "bandwidth": ["80% for 4-bit weights by int8 rows."],
    "reference": ["3x."],
    "scaling": ["At most 11x."],
    "training": ["1.5x the best peer, and at most 3.3 forward passes."],
    "lora": [
        "A step takes at most 2.5 forward passes.",
        "Adapters make a forward pass at most 1.15x as long.",
    ],
    "decode": [
        "For one token, 1.35x in int8, and 1.25x in int4 at no worse perplexity.",
        "For a prompt in int4, 2x.",
    ],
    "hopper-layer": [
        "At a large batch, 1,100 TFLOPS for V4-Pro in FP8.",
        "With 1,024 or more rows for each expert, 900 TFLOPS for the other layers in FP8.",
        "At 8 to 128 tokens of DeepSeek's shapes, weights read at 85% of copy bandwidth.",
        "At few tokens, where a GPU reads 2 GB or more, 95% of copy bandwidth.",
        "20 microseconds for one token of Qwen3-30B.",
        "At any other size, 1.3x the best peer.",
    ],
    "hopper-formats": [
        "At a large batch, 560 TFLOPS in bf16.",
        "At 8 to 128 tokens, MXFP4 is 1.5x as fast as our FP8.",
    ],
    "hopper-ragged": ["550 TFLOPS for each product in bf16."],
    "hopper-gemm": [
        "1,450 TFLOPS in block FP8 at 4096 x 7168 x 16384.",
        "90% of cuBLAS in bf16 at 8192 cubed.",
    ],
}
