"""Fine-tunes DistilBERT on the server, to tell questions from statements in padded batches.

Run it with `./dev install torch && ./dev exec python examples/finetune.py`.
"""

import argparse
import contextlib
import random
from collections.abc import Sequence

import torch
from tqdm import tqdm
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import opwire.torch
from local_server import LocalServer

SUBJECTS = ("the cat", "my neighbour", "a tired driver", "the new server", "her oldest friend")
VERBS = ("sleep", "wait", "fail", "sing", "run", "stop")
PLACES = ("", "at night", "in the garden", "behind the old station", "on most rainy days")
AUXILIARIES = ("can", "will", "should", "might")
BATCH_SIZE = 16


def make_batch(rng: random.Random) -> tuple[list[str], torch.Tensor]:
    """Sentences without punctuation, so that only the order of their words tells them apart."""
    labels = [rng.randrange(2) for _ in range(BATCH_SIZE)]
    sentences = []
    for is_question in labels:
        opening = [rng.choice(SUBJECTS), rng.choice(AUXILIARIES)][:: -1 if is_question else 1]
        sentences.append(" ".join([*opening, rng.choice(VERBS), rng.choice(PLACES)]))
    return sentences, torch.tensor(labels)


def finetune(name: str, step_count: int) -> float:
    """Returns the accuracy on new sentences."""
    torch.manual_seed(0)
    rng = random.Random(0)
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForSequenceClassification.from_pretrained(name).to("opwire").train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)

    def load_batch() -> dict[str, torch.Tensor]:
        sentences, labels = make_batch(rng)
        batch = {**tokenizer(sentences, padding=True, return_tensors="pt"), "labels": labels}
        return {key: tensor.to("opwire") for key, tensor in batch.items()}

    for _ in (progress := tqdm(range(step_count), desc="training")):
        loss = model(**load_batch()).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        progress.set_postfix(loss=f"{loss.item():.3f}")

    model.eval()
    with torch.no_grad():
        batches = [load_batch() for _ in range(4)]
        hits = [
            model(**each).logits.argmax(1) == each["labels"] for each in tqdm(batches, "testing")
        ]
    return torch.cat(hits).float().mean().item()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model",
        default="distilbert/distilbert-base-uncased",
        help="a name on the hub, or a directory",
    )
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--server", metavar="HOST:PORT", help="default: start one")
    arguments = parser.parse_args(argv)
    with contextlib.ExitStack() as cleanup:
        opwire.torch.connect(arguments.server or cleanup.enter_context(LocalServer()).address)
        print(f"accuracy: {finetune(arguments.model, arguments.steps):.0%}")


if __name__ == "__main__":
    main()
