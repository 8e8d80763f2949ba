"""Streams SmolLM2's answer to a prompt. The model and its key-value cache stay on the server.

Run it with `./dev install torch && ./dev exec python examples/chat.py "Why is the sky blue?"`.
"""

import argparse
import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import opwire.torch
from local_server import LocalServer


def answer(name: str, prompt: str, max_token_count: int) -> None:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to("opwire")
    messages = [{"role": "user", "content": prompt}]
    inputs: Any = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    model.generate(**inputs.to("opwire"), max_new_tokens=max_token_count, streamer=streamer)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="What is the capital of France?")
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a name on the hub, or a directory",
    )
    parser.add_argument("--tokens", type=int, default=100, help="the most to generate")
    parser.add_argument("--server", metavar="HOST:PORT", help="default: start one")
    arguments = parser.parse_args(argv)
    with contextlib.ExitStack() as cleanup:
        opwire.torch.connect(arguments.server or cleanup.enter_context(LocalServer()).address)
        answer(arguments.model, arguments.prompt, arguments.tokens)


if __name__ == "__main__":
    main()
