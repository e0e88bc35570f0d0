"""Prints `true` or `false`: whether the Hub serves the examples' model. Other faults raise."""

import sys

import huggingface_hub

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"

try:
    huggingface_hub.hf_hub_download(NAME, "config.json")
except OSError as error:
    print(f"SKIPPED: what needs {NAME}, which the Hub does not serve: {error}", file=sys.stderr)
    print("false")
else:
    print("true")
